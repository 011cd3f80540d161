"""A running beam search, one token at a time."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.core import events
from attnfast.decoding import nests
from attnfast.decoding.choices import Output
from attnfast.decoding.hypothesis import Hypothesis
from attnfast.decoding.outputs import StepOutputs
from attnfast.decoding.rules import Rules, Sentences, check_vocabulary
from attnfast.decoding.state import followed

Step = Callable[[Tensor, Any], tuple[Tensor, Any] | tuple[Tensor, Any, Any]]
_NONE: frozenset[int] = frozenset()


class Job(NamedTuple):
    """The arguments of a search, checked."""

    step: Step
    state: Any
    output: Output
    device: torch.device
    rules: Rules
    sentences: Sentences
    seeds: Tensor | None  # of each sentence's samples


class Search(ABC):
    """One search. Each token takes `align`, the step, `choose` and `conclude`, as in `advance`."""

    def __init__(self, job: Job) -> None:
        self.step, state, self.output, self.device, self.rules, self.sentences, self.seeds = job
        # The state, its (B, beams), and whether each of its rows has moved to its beam's slot yet.
        self.state = nests.mapped(state, lambda x: x.unsqueeze(1) if isinstance(x, Tensor) else x)
        self.stepped, self.is_aligned = (len(self.sentences.limits), 1), False
        self.given: list[Tensor] = []  # its tensors, once it is aligned
        # The places of those of its tensors that are the same for all beams of a sentence.
        self.shared = _NONE
        self.steps, self.last_step = 0, max(self.sentences.limits, default=-1)
        self.outputs = StepOutputs()
        self.vocabulary: int | None = None

    @property
    def steps_left(self) -> int:
        return self.last_step + 1 - self.steps

    @property
    @abstractmethod
    def tokens(self) -> Tensor:
        """A new tensor of the tokens that the next step reads. At the first, there is one beam."""

    @abstractmethod
    def align(self) -> None:
        """Give each beam the state of the one that it goes on from."""

    @abstractmethod
    def choose(self, features: Tensor) -> Any:
        """Run the output layer, and rank or draw each beam's next tokens."""

    @abstractmethod
    def choose_from(self, logits: Tensor) -> Any:
        """As `choose`, from what the output layer gave."""

    @abstractmethod
    def conclude(self, choices: Any, state: Any, shared: frozenset[int], outputs: Any) -> None:
        """Finish a token, given the choices and what the step returned."""

    @abstractmethod
    def hypotheses(self) -> list[list[Hypothesis]]:
        """The results, once no step is left."""

    def advance(self, most: int = 1, step: Step | None = None) -> None:
        """Make tokens with the step as written, or a wrapper of it, while their shape lasts."""
        self.align()
        step, stepped, last = step or self.step, self.stepped, self.steps + most - 1
        if events.is_profiling():
            step = functools.partial(_as_an_event, step)
        while True:
            features, new, outputs = checked(step(self.tokens, self.state), stepped)
            self.conclude(self.choose(features), new, _NONE, outputs)
            if self.steps > last or self.steps > self.last_step:
                return
            self.align()
            if self.stepped != stepped:
                return

    def follow(self, origins: Tensor | None, shape: Any) -> None:
        """Align the state: see `followed`. What all of a sentence's beams share need not move."""
        staying: Sequence[Tensor | None] = ()
        if shape == self.stepped:
            if self.shared:
                own = enumerate(nests.tensors_in(self.state))
                staying = [x if at in self.shared else None for at, x in own]
            elif shape[1] == 1:
                staying = self.given
        self.state, self.given = followed(self.state, origins, self.stepped, staying)
        if self.stepped[1] == 1 and shape[1] > 1:
            self.shared = frozenset(range(len(self.given)))
        self.stepped, self.is_aligned = shape, True

    def move_on(self, steps: int, new_state: Any, shared: frozenset[int]) -> None:
        self.steps += steps
        self.state, self.shared, self.is_aligned = new_state, shared, False

    def check_vocabulary(self, vocabulary: int) -> None:
        if vocabulary == self.vocabulary:
            return
        if (before := self.vocabulary) is not None:
            raise ValueError(f"output must give {before} logits at every step, got {vocabulary}")
        check_vocabulary(vocabulary, self.rules, self.sentences)
        self.vocabulary = vocabulary


def _as_an_event(step: Step, tokens: Tensor, state: Any) -> Any:
    with events.current.stage(events.STEP):
        return step(tokens, state)


def checked(returned: Any, stepped: tuple[int, ...]) -> tuple[Tensor, Any, Any]:
    """Check what a step returned, and give its features, its state and its outputs."""
    count = len(returned) if isinstance(returned, (tuple, list)) else 0
    if count not in (2, 3) or not isinstance(returned[0], Tensor):
        wanted = "(features, state) or (features, state, outputs)"
        raise TypeError(f"step must return {wanted}, got {returned!r:.60}")
    shape = (features := returned[0]).shape
    if len(shape) != 3 or shape[0] != stepped[0] or shape[1] != stepped[1]:
        raise ValueError(
            f"step must return features shaped (B, beams, width), with the (B, beams) of its "
            f"tokens, {tuple(stepped)}, got {tuple(features.shape)}. Finished sentences "
            "leave the batch, so whatever has a row for each sentence belongs in the state"
        )
    return features, returned[1], returned[2] if count == 3 else None
