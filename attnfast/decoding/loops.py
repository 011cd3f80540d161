"""Loops that make a search's tokens with its step's Program, for as long as no shape changes."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from attnfast import backends
from attnfast.backends.base import Backend
from attnfast.core.operands import DTYPES, Tensors
from attnfast.decoding import beams, state
from attnfast.decoding.choices import name_of_totals
from attnfast.decoding.search import Search
from attnfast.engine.cache import Match
from attnfast.engine.kernel_calls import Call, calls_for
from attnfast.engine.native import NativeProgram, NativeRunner
from attnfast.engine.program import Program, View, product
from attnfast.engine.refusal import StepFailed

_MOST_MOVES = 1 << 16  # in one native call, so that memory follows the tokens really made
# Another thread may change what a step reads, as to cancel a search. So a long loop looks again.
_GUARD_INTERVAL = 32


class Loop(ABC):
    """The search is aligned, and the match is for its next step."""

    def __init__(self, search: Search, match: Match) -> None:
        self.search, self._beams = search, search.beams
        self._match, self._checked_at = match, search.steps
        self.program = match.capture.program
        self.outline = state.outline_of(search.state)
        self.shared = frozenset([at - 1 for at in match.capture.invariant])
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
    def advance(self) -> None:
        """If it raises StepFailed, the search is aligned for the step that failed."""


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
        self._interpreter = match.capture.interpreter
        self._frame = self._interpreter.start(match.inputs, match.symbols)

    def advance(self) -> None:
        search = self.search
        search.align()
        given = [search.tokens.contiguous(), *state.tensors_in(search.state)]
        logits, *new = self._interpreter.step(self._frame, given)
        search.conclude(
            search.choose_from_logits(logits), state.filled(self.outline, new), self.shared
        )


class _Form(NamedTuple):
    """What the calls of a native search depend on, besides the Program."""

    repeats: bool
    totals: str  # as the ranking names them
    has_forbidden: bool
    has_paths: bool


class NativeLoop(Loop):
    """The step, the ranking, the bookkeeping and the moving of states, in one native call."""

    def __init__(self, search: Search, match: Match, backend: Backend) -> None:
        super().__init__(search, match)
        totals = name_of_totals(search.beams.tokens.shape[1])
        form = _Form(self.repeats, totals, search.permitted is not None, search.paths is not None)
        derived, key = match.capture.derived, (form, backend.operations)
        if key not in derived:
            derived[key] = _with_search(self.program, backend, form)
        self._arrays = self._arrays_of_search(form)
        self._runner = NativeRunner(
            derived[key], backend, match.inputs, match.symbols, self._arrays
        )

    def goes_on(self) -> bool:
        return super().goes_on() and self._room_in_paths > 0

    @property
    def _room_in_paths(self) -> int:
        paths = self._arrays.get("paths")
        return _MOST_MOVES if paths is None else paths.shape[-1] + 1 - self.search.steps

    def advance(self) -> None:
        search, trail = self.search, self._arrays["trail"]
        steps = min(trail.shape[0], search.steps_left, self._room_in_paths)
        options = beams.options_of(search.rules, search.steps)
        try:
            made = self._runner.run(options, steps, search.least_width)
        except StepFailed as failure:
            search.note(
                trail[: failure.steps].tolist(), self._state(self.program.given), self.shared
            )
            search.paths, search.is_aligned = self._arrays.get("paths"), True
            raise
        moves = trail if made == trail.shape[0] else trail[:made]
        search.note(moves.tolist(), self._state(self.program.results), self.shared)
        search.paths = self._arrays.get("new_paths")

    def _state(self, views: tuple[View, ...]) -> object:
        return state.filled(self.outline, self._runner.tensors(views[1:]))

    def _arrays_of_search(self, form: _Form) -> Tensors:
        """By the names that `_with_search` gives them."""
        search, totals = self.search, self.search.beams.totals
        choices = search.chooser.room_for(search.stepped[1], totals)
        arrays = dict(zip(beams.OPERANDS, (*search.beams, *choices), strict=True))
        steps = min(search.steps_left, max(_MOST_MOVES // totals.numel(), 1)) if form.repeats else 1
        arrays["trail"] = search.beams.moves.new_empty(steps, *totals.shape)
        if not form.repeats:
            arrays["stepped_totals"] = totals[:, : search.stepped[1]]
        shape = *search.stepped, self.vocabulary
        if search.permitted is not None:
            arrays |= {"permitted": search.permitted, "allowed": search.permitted.expand(shape)}
        if search.paths is not None:
            arrays |= {"paths": search.paths, "new_paths": torch.zeros_like(search.paths)}
            arrays["allowed"] = totals.new_empty(shape, dtype=torch.bool)
        return arrays


def _with_search(program: Program, backend: Backend, form: _Form) -> NativeProgram:
    """Each step ends with the calls that `Search` would make after it."""
    program, ranking = _ranked(program)
    ranking |= {"top_scores": "choice_scores", "top_tokens": "choice_tokens"}
    calls = []
    if form.has_paths:
        names = ["paths", "new_paths", "allowed", *["permitted"] * form.has_forbidden]
        calls.append(Call("unrepeated", {"tokens": program.given[0], **{x: x for x in names}}))
    if form.has_paths or form.has_forbidden:
        ranking["allowed"] = "allowed"
    ranking[form.totals] = "totals" if form.repeats else "stepped_totals"
    calls.append(Call("top_tokens", ranking))
    calls.append(Call("advance", {name: name for name in (*beams.OPERANDS, "trail")}))
    if form.repeats:
        calls.append(Call("strided", {"first": "tokens", "output": program.given[0]}, "copy"))
        pairs = list(zip(program.results, program.given, strict=True))[1:]
        moved: list[tuple[View | str, View | str]] = [
            (_as_table(new), _as_table(old)) for new, old in pairs if new != old and new.extent != 0
        ]
        for new, old in moved + [("new_paths", "paths")] * form.has_paths:
            calls.append(Call("gather", {"table": new, "picks": "origins", "picked": old}))
    return NativeProgram(program, backend, calls)


def _as_table(view: View) -> View:
    assert view.is_contiguous
    return view.laid_out((product(view.shape[:2]), product(view.shape[2:])))


def _ranked(program: Program) -> tuple[Program, dict[str, View | str]]:
    """The step without what the ranking does itself, and the operands from which that starts."""
    logits, step = program.results[0], list(program.step)
    states = {view.buffer for view in program.results[1:]}

    def last_gives_only_logits(kind: str) -> bool:
        if not step or step[-1].kind != kind or logits.buffer in states:
            return False
        return [x.as_rows() for x in step[-1].results] == [logits.as_rows()]

    if last_gives_only_logits("_log_softmax"):
        source, dim, _ = step[-1].arguments.values()
        if dim in (-1, len(source.shape) - 1) and source.as_rows():
            logits, _ = source, step.pop()
    operands: dict[str, View | str] = {"logits": logits.as_rows() or logits}
    if last_gives_only_logits("linear") and "activation" not in step[-1].arguments["layers"][0]:
        for call in calls_for(step[-1]) or ():
            operands = {name: x for name, x in call.operands.items() if name != "output"}
            step.pop()
    return program._replace(step=tuple(step)), operands
