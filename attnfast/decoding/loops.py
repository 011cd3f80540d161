"""Loops that make a search's tokens with its step's Program, for as long as no shape changes."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from attnfast import backends
from attnfast.backends.base import Backend
from attnfast.capture.cache import Match
from attnfast.core.operands import DTYPES, Tensors
from attnfast.decoding import bookkeeping, nests
from attnfast.decoding.search import Search
from attnfast.program.ir import Program, View, product
from attnfast.program.kernel_calls import KernelCall, calls_for
from attnfast.runtime.native import NativeProgram, NativeRunner
from attnfast.runtime.refusal import StepFailed

_TRAIL_BYTES = 1 << 20  # for one native call, so that memory follows the tokens really made
# Another thread may change what a step reads, as to cancel a search. So a long loop looks again.
_GUARD_INTERVAL = 32


class Loop(ABC):
    """The search is aligned, and the match is for its next step."""

    follows_the_batch = True  # whether it ends when a sentence leaves or the beams narrow
    may_draw = False  # if it does, it makes one token at a time

    def __init__(self, search: Search, match: Match) -> None:
        self.search, self._beams = search, search.beams
        self._match, self._checked_at = match, search.steps
        self.program = match.capture.program
        self.structure = nests.structure_of(search.state)
        self.structure_of_outputs = match.capture.description
        self.shared = frozenset([at - 1 for at in match.capture.invariant])
        self.output_shapes = match.result_shapes[len(self.program.given) :]
        self.vocabulary = match.result_shapes[0][-1]
        search.check_vocabulary(self.vocabulary)
        # Whether each step is given tensors like those of the last.
        self.repeats = search.stepped == search.beams.tokens.shape and match.keeps_its_state()

    def goes_on(self) -> bool:
        if not self.repeats or self.search.beams is not self._beams:
            return False
        if self.search.steps < self._checked_at + _GUARD_INTERVAL:
            return True
        self._checked_at = self.search.steps
        return self._match.still_holds()

    @abstractmethod
    def advance(self, most: int) -> None:
        """By up to this many tokens. After a StepFailed, the step that failed is the next."""

    def close(self, is_last: bool) -> None:  # noqa: B027
        """Leave the search as it must be to go on without this loop, or to end."""


def start(search: Search, match: Match) -> Loop:
    backend = backends.for_decoding(search.device.type) if search.is_native else None
    program = match.capture.program
    logits = program.results[0]
    has_kernels = logits.dtype in DTYPES and all(x.device == search.device for x in program.results)
    if backend and has_kernels and not match.has_empty_tensors:
        return NativeLoop(search, match, backend)
    return TorchLoop(search, match)


class TorchLoop(Loop):
    """One token at a time, on any device."""

    def __init__(self, search: Search, match: Match) -> None:
        super().__init__(search, match)
        self._interpreter, self.may_draw = match.capture.interpreter, self.program.may_draw
        self._frame = self._interpreter.start(match.inputs, match.symbols)

    def advance(self, most: int) -> None:
        search = self.search
        search.align()
        given = [search.tokens.contiguous(), *nests.tensors_in(search.state)]
        logits, *rest = self._interpreter.step(self._frame, given)
        new = nests.filled(self.structure, rest)
        outputs = nests.filled(self.structure_of_outputs, rest[len(given) - 1 :])
        search.conclude(search.choose_from_logits(logits), new, self.shared, outputs)


class _SearchKey(NamedTuple):
    """What the calls of a native search depend on, besides the Program."""

    repeats: bool
    totals: str  # as the ranking names them
    constraints: tuple[str, ...]  # the names of those that it has
    samples: bool


class NativeLoop(Loop):
    """The step, the ranking, the bookkeeping and the moving of states, in one native call."""

    def __init__(self, search: Search, match: Match, backend: Backend) -> None:
        super().__init__(search, match)
        totals = search.chooser.name_of_totals(search.beams.tokens.shape[1])
        constraints = tuple(search.constraints.operands())
        form = _SearchKey(self.repeats, totals, constraints, search.rules.samples)
        derived, key = match.capture.derived, (form, backend.operations)
        if key not in derived:
            derived[key] = _with_search(self.program, backend, form)
        self._trails, self.may_draw = self._new_trails(), self.program.may_draw
        self._arrays = self._arrays_of_search(form)
        self._runner = NativeRunner(
            derived[key], backend, match.inputs, match.symbols, self._arrays
        )

    def goes_on(self) -> bool:
        return super().goes_on() and self._room_in_paths > 0

    @property
    def _room_in_paths(self) -> int:
        paths = self._arrays.get("paths")
        return self.search.steps_left if paths is None else paths.shape[-1] + 1 - self.search.steps

    def advance(self, most: int) -> None:
        search = self.search
        steps = min(len(self._trails[0]), search.steps_left, self._room_in_paths, most)
        options = search.rules.kernel_options(search.steps)
        try:
            made = self._runner.run(options, steps, search.least_width)
        except StepFailed as failure:
            self._note(failure.steps, self.program.given)
            search.paths, search.is_aligned = self._arrays.get("paths"), True
            raise
        self._note(made, self.program.results)
        search.paths = self._arrays.get("new_paths")

    def _note(self, steps: int, views: tuple[View, ...]) -> None:
        search = self.search
        if steps:
            moves, totals, *outputs = [x if len(x) == steps else x[:steps] for x in self._trails]
            nest = nests.filled(self.structure_of_outputs, outputs)
            search.trail.note_steps(moves, totals, search.stepped, nest)
        state = self._runner.tensors(views[1 : len(self.program.given)])
        search.move_on(steps, nests.filled(self.structure, state), self.shared)

    def _new_trails(self) -> list[Tensor]:
        """Room for the moves, the totals and each output of the steps of one call."""
        beams, dtypes = self.search.beams, [view.dtype for view in self.program.outputs]
        kinds: list[tuple[tuple[int, ...], torch.dtype]] = [
            (x.shape, x.dtype) for x in (beams.moves, beams.totals)
        ]
        kinds += zip(self.output_shapes, dtypes, strict=True)
        size = sum([math.prod(shape) * dtype.itemsize for shape, dtype in kinds])
        steps = min(self.search.steps_left, max(_TRAIL_BYTES // size, 1)) if self.repeats else 1
        return [beams.moves.new_empty((steps, *shape), dtype=dtype) for shape, dtype in kinds]

    def _arrays_of_search(self, form: _SearchKey) -> Tensors:
        """By the names that `_with_search` gives them."""
        search, totals = self.search, self.search.beams.totals
        arrays = (
            search.beams.operands() | search.constraints.operands() | {"ends": search.chooser.ends}
        )
        choices = search.chooser.room_for(search.stepped[1], totals)
        arrays["choice_scores"], arrays["choice_tokens"] = choices
        arrays["moves trail"], arrays["totals trail"], *outputs = self._trails
        for at, trail in enumerate(outputs):
            arrays[f"trail {at}"] = trail[..., None].flatten(3).flatten(1, 2)
        if not form.repeats:
            arrays["stepped_totals"] = totals[:, : search.stepped[1]]
        shape = *search.stepped, self.vocabulary
        if search.constraints.differ_by_beam:
            arrays["allowed"] = totals.new_empty(shape, dtype=torch.bool)
        elif search.permitted is not None:
            arrays["allowed"] = search.permitted.expand(shape)
        if search.paths is not None:
            arrays["new_paths"] = torch.zeros_like(search.paths)
        return arrays


def _with_search(program: Program, backend: Backend, form: _SearchKey) -> NativeProgram:
    """Each step ends with the calls that `Search` would make after it."""
    program, ranking = without_ranking(program)
    has_paths, calls = "paths" in form.constraints, []
    if has_paths or "prefixes" in form.constraints:
        names = _named("allowed", *form.constraints, *["new_paths"] * has_paths)
        calls.append(KernelCall("allow_tokens", {"tokens": program.given[0], **names}))
    operands = _named("ends", *["allowed"] * bool(form.constraints), *["seeds"] * form.samples)
    operands |= {"top_scores": "choice_scores", "top_tokens": "choice_tokens"}
    operands[form.totals] = "totals" if form.repeats else "stepped_totals"
    calls.append(ranking._replace(operands={**ranking.operands, **operands}))
    calls.append(KernelCall("advance", _named(*bookkeeping.OPERANDS)))
    calls += [
        KernelCall("record", {"table": x, "trail": f"{x} trail"}) for x in ("moves", "totals")
    ]
    for at, view in enumerate(program.outputs):
        if view.extent != 0:
            calls.append(KernelCall("record", {"table": _as_table(view), "trail": f"trail {at}"}))
    if form.repeats:
        calls.append(KernelCall("strided", {"first": "tokens", "output": program.given[0]}, "copy"))
        pairs = list(zip(program.results, program.given, strict=False))[1:]
        moved: list[tuple[View | str, View | str]] = [
            (_as_table(new), _as_table(old)) for new, old in pairs if new != old and new.extent != 0
        ]
        for new, old in moved + [("new_paths", "paths")] * has_paths:
            calls.append(KernelCall("gather", {"table": new, "picks": "origins", "picked": old}))
    return NativeProgram(program, backend, calls)


def _named(*names: str) -> dict[str, View | str]:
    return {name: name for name in names}


def _as_table(view: View) -> View:
    assert view.is_contiguous
    return view.laid_out((product(view.shape[:2]), product(view.shape[2:])))


def without_ranking(program: Program) -> tuple[Program, KernelCall]:
    """The step without what the ranking does itself, and the call that does that."""
    logits, step, epilogue = program.results[0], list(program.step), ""
    states = {view.buffer for view in program.results[1:]}

    def last_gives_only_logits(kind: str) -> bool:
        if not step or step[-1].kind != kind or logits.buffer in states:
            return False
        return [x.as_rows() for x in step[-1].results] == [logits.as_rows()]

    if last_gives_only_logits("_log_softmax"):
        source, dim, _ = step[-1].arguments.values()
        if dim in (-1, len(source.shape) - 1) and source.as_rows():
            logits, epilogue, _ = source, "log_softmax", step.pop()
    operands: dict[str, View | str] = {"logits": logits.as_rows() or logits}
    if last_gives_only_logits("linear") and "activation" not in step[-1].arguments["layers"][0]:
        for call in calls_for(step[-1]) or ():
            operands = {name: x for name, x in call.operands.items() if name != "output"}
            step.pop()
    return program._replace(step=tuple(step)), KernelCall("top_tokens", operands, epilogue)
