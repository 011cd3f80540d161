"""Loops that make a search's tokens with its step's Program."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from attnfast.capture import cache
from attnfast.core import events
from attnfast.decoding import nests
from attnfast.decoding.search import Search
from attnfast.runtime.interpreter import dtype_of
from attnfast.runtime.state import Local

if TYPE_CHECKING:
    from attnfast.capture.steps import StepCapture

# Another thread may change what a step reads, as to cancel a search. So a long loop looks again.
_GUARD_INTERVAL = 32


class Match:
    """A capture whose guards hold for a call, and what its Program reads in that call."""

    def __init__(self, capture: "StepCapture", local: Local) -> None:
        self.capture, self.local, program = capture, local, capture.program
        self.inputs, self.symbols = capture.read_inputs(local), capture.read_symbols(local)
        sizes, given = capture.executable.frame(self.symbols), len(program.given)
        self.shapes = shapes = list(map(sizes.shape, program.results))
        self.vocabulary = shapes[0][-1]
        self.has_empty_tensors = capture.executable.has_empty_tensors(sizes)
        kinds = list(zip(shapes, map(dtype_of, program.results), strict=True))
        self.keeps_its_state = kinds[1:given] == [(x.shape, x.dtype) for x in self.inputs[1:given]]
        self.outputs = kinds[given:]  # the shape and the dtype of each
        if events.is_profiling():
            events.current.note_step(capture, local)

    def still_holds(self) -> bool:
        return not cache.watcher() and self.capture.serves(self.local)


class Loop(ABC):
    """Makes tokens with a capture, from an aligned search and a match for its next step."""

    follows_the_batch = True  # whether it ends when a sentence leaves or the beams narrow

    def __init__(self, search: Search, match: Match) -> None:
        self.search = search
        self._match, self._checked_at = match, search.steps
        self.program = match.capture.program
        self.structure = nests.structure_of(search.state)
        self.structure_of_outputs = match.capture.description
        self.shared = frozenset([at - 1 for at in match.capture.invariant])
        search.check_vocabulary(match.vocabulary)

    @property
    def steps_before_guards(self) -> int:
        return self._checked_at + _GUARD_INTERVAL - self.search.steps

    def guards_hold(self) -> bool:
        if self.steps_before_guards > 0:
            return True
        self._checked_at = self.search.steps
        return self._match.still_holds()

    @abstractmethod
    def goes_on(self) -> bool:
        """Whether it can make the search's next token."""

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

    def goes_on(self) -> bool:
        self.search.align()
        is_alike = (
            self.search.stepped == self._match.inputs[0].shape and self._match.keeps_its_state
        )
        return is_alike and self.guards_hold()

    def advance(self, most: int) -> None:
        search, frame = self.search, self._frame
        given = [search.tokens, *search.given]
        frame.buffers.update(enumerate(given))
        self._match.capture.executable.run_step(frame)
        logits, *rest = map(frame.tensor, self.program.results)
        new = nests.filled(self.structure, rest)
        outputs = nests.filled(self.structure_of_outputs, rest[len(given) - 1 :])
        search.conclude(search.choose_from(logits), new, self.shared, outputs)
