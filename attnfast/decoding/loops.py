"""Loops that make a search's tokens with its step's Program, for as long as no shape changes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.capture import cache
from attnfast.core.operands import Tensors
from attnfast.decoding import bookkeeping, nests
from attnfast.decoding.search import Search
from attnfast.program.ir import Program, View, product
from attnfast.program.kernel_calls import FLOATS, KernelCall, calls_for
from attnfast.runtime.interpreter import dtype_of
from attnfast.runtime.native import NativeExecutable
from attnfast.runtime.refusal import StepFailed
from attnfast.runtime.state import Local

if TYPE_CHECKING:
    from attnfast.capture.steps import StepCapture

_TRAIL_BYTES = 1 << 20  # for one native call, so that memory follows the tokens really made
# Another thread may change what a step reads, as to cancel a search. So a long loop looks again.
_GUARD_INTERVAL = 32


class Match:
    """A capture whose guards hold for a call, and what its Program reads in that call."""

    def __init__(self, capture: "StepCapture", local: Local) -> None:
        self.capture, self.local, program = capture, local, capture.program
        self.inputs, self.symbols = capture.read_inputs(local), capture.read_symbols(local)
        sizes, given = capture.executable.frame(self.symbols), len(program.given)
        shapes = list(map(sizes.shape, program.results))
        self.vocabulary = shapes[0][-1]
        self.has_empty_tensors = capture.executable.has_empty_tensors(sizes)
        kinds = list(zip(shapes, map(dtype_of, program.results), strict=True))
        self.keeps_its_state = kinds[1:given] == [(x.shape, x.dtype) for x in self.inputs[1:given]]
        self.outputs = kinds[given:]  # the shape and the dtype of each

    def still_holds(self) -> bool:
        return not cache.watcher() and self.capture.serves(self.local)

    def start(self, search: Search) -> "Loop":
        results = self.capture.program.results
        has_kernels = results[0].dtype in FLOATS and {x.device for x in results} == {"cpu"}
        is_native = search.is_native and backends.for_decoding("cpu") and not self.has_empty_tensors
        return (NativeLoop if has_kernels and is_native else TorchLoop)(search, self)


class Loop(ABC):
    """Makes tokens with a capture, from an aligned search and a match for its next step."""

    follows_the_batch = True  # whether it ends when a sentence leaves or the beams narrow

    def __init__(self, search: Search, match: Match) -> None:
        self.search, self._beams = search, search.beams
        self._match, self._checked_at = match, search.steps
        self.program = match.capture.program
        self.structure = nests.structure_of(search.state)
        self.structure_of_outputs = match.capture.description
        self.shared = frozenset([at - 1 for at in match.capture.invariant])
        search.check_vocabulary(match.vocabulary)
        # Whether each step is given tensors like those of the last.
        self.repeats = search.stepped == search.beams.tokens.shape and match.keeps_its_state

    def goes_on(self) -> bool:
        if not self.repeats or self.search.beams is not self._beams:
            return False
        if self.search.steps < self._checked_at + _GUARD_INTERVAL:
            return True
        self._checked_at = self.search.steps
        return self._match.still_holds()

    @abstractmethod
    def advance(self, most: int) -> None:
        """Make up to this many tokens. After a `StepFailed`, the step that failed is the next."""

    def close(self, is_last: bool) -> None:  # noqa: B027
        """Leave the search as it must be to go on without this loop, or to end."""


class TorchLoop(Loop):
    """One token at a time, on any device."""

    def __init__(self, search: Search, match: Match) -> None:
        super().__init__(search, match)
        self._frame = match.capture.executable.frame(match.symbols, match.inputs)
        match.capture.executable.run_once(self._frame)

    def advance(self, most: int) -> None:
        search, frame = self.search, self._frame
        search.align()
        given = [search.tokens.contiguous(), *nests.tensors_in(search.state)]
        frame.buffers.update(enumerate(given))
        self._match.capture.executable.run_step(frame)
        logits, *rest = map(frame.tensor, self.program.results)
        new = nests.filled(self.structure, rest)
        outputs = nests.filled(self.structure_of_outputs, rest[len(given) - 1 :])
        choices = search.chooser.from_logits(logits, search.beams, search.allowed, search.steps)
        search.conclude(choices, new, self.shared, outputs)


class NativeLoop(Loop):
    """The step, the ranking, the bookkeeping and the moving of states, in one native call."""

    def __init__(self, search: Search, match: Match) -> None:
        super().__init__(search, match)
        self._trails, derived = self._new_trails(), match.capture.derived
        self._arrays = self._arrays_of_search()
        totals = search.chooser.name_of_totals(search.beams.tokens.shape[1])
        if (key := (totals, *self._arrays, backends.loaded["cpu"].operations)) not in derived:
            derived[key] = _with_search(self.program, self._arrays, totals)
        self._executable: NativeExecutable = derived[key]
        self._frame = self._executable.frame(match.symbols, match.inputs)
        self._frame.buffers |= self._arrays
        self._executable.run_once(self._frame)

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
            made = self._executable.repeat(self._frame, options, steps, search.least_width)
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
        state = list(map(self._frame.tensor, views[1 : len(self.program.given)]))
        search.move_on(steps, nests.filled(self.structure, state), self.shared)

    def _new_trails(self) -> list[Tensor]:
        """Room for the moves, the totals and each output of the steps of one call."""
        beams = self.search.beams
        kinds = [(x.shape[:], x.dtype) for x in (beams.moves, beams.totals)] + self._match.outputs
        size = sum([math.prod(shape) * dtype.itemsize for shape, dtype in kinds])
        steps = min(self.search.steps_left, max(_TRAIL_BYTES // size, 1)) if self.repeats else 1
        return [beams.moves.new_empty((steps, *shape), dtype=dtype) for shape, dtype in kinds]

    def _arrays_of_search(self) -> Tensors:
        """The search's tensors, by the names that `_with_search` gives them."""
        search, totals = self.search, self.search.beams.totals
        arrays = search.beams._replace(prefixes=None).operands() | search.constraints.operands()
        arrays["ends"] = search.chooser.ends
        choices = search.chooser.room_for(search.stepped[1], totals)
        arrays["choice_scores"], arrays["choice_tokens"] = choices
        arrays["moves trail"], arrays["totals trail"], *outputs = self._trails
        for at, trail in enumerate(outputs):
            arrays[f"trail {at}"] = trail[..., None].flatten(3).flatten(1, 2)
        if not self.repeats:
            arrays["stepped_totals"] = totals[:, : search.stepped[1]]
        shape = *search.stepped, self._match.vocabulary
        if search.constraints.differ_by_beam:
            arrays["allowed"] = totals.new_empty(shape, dtype=torch.bool)
        elif search.permitted is not None:
            arrays["allowed"] = search.permitted.expand(shape)
        if search.paths is not None:
            arrays["new_paths"] = torch.zeros_like(search.paths)
        return arrays


def _with_search(whole: Program, names: Container[str], totals: str) -> NativeExecutable:
    """Each step ends with the calls that `Search` would make, on the arrays of these names."""

    def named(*wanted: str) -> dict[str, View | str]:
        return {name: name for name in wanted if name in names}

    (program, ranking), calls = without_ranking(whole), []
    if named("paths", "prefixes"):
        operands = named("allowed", "permitted", "paths", "prefixes", "new_paths")
        calls.append(KernelCall("allow_tokens", {"tokens": program.given[0], **operands}))
    operands = ranking.operands | named("ends", "allowed", "seeds")
    operands |= {"top_scores": "choice_scores", "top_tokens": "choice_tokens"}
    operands[totals] = "stepped_totals" if "stepped_totals" in names else "totals"
    calls.append(ranking._replace(operands=operands))
    calls.append(KernelCall("advance", named(*bookkeeping.OPERANDS)))
    for name in ("moves", "totals"):
        calls.append(KernelCall("record", {"table": name, "trail": f"{name} trail"}))
    for at, view in enumerate(program.outputs):
        if view.extent != 0:
            calls.append(KernelCall("record", {"table": _as_table(view), "trail": f"trail {at}"}))
    if "stepped_totals" not in names:  # the next step is like this one
        calls.append(KernelCall("strided", {"first": "tokens", "output": program.given[0]}, "copy"))
        tables: list[Any] = [(_as_table(new), _as_table(old)) for new, old in moved_state(whole)]
        for new, old in tables + [("new_paths", "paths")] * ("paths" in names):
            calls.append(KernelCall("gather", {"table": new, "picks": "origins", "picked": old}))
    return NativeExecutable(program, calls)


def moved_state(program: Program) -> list[tuple[View, View]]:
    """For each part of the state that moves with its beam: its new rows, and where they go."""
    places = sorted(set(range(1, len(program.given))) - program.invariant)
    return [(program.results[x], program.given[x]) for x in places if program.given[x].extent != 0]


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
