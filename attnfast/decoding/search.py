"""A running beam search, one token at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnfast.core import kernels
from attnfast.core.routing import DIRECT, route_of
from attnfast.decoding import repeats, state
from attnfast.decoding.beams import Beams, advance_in_torch, advance_natively
from attnfast.decoding.choices import Choices, Chooser
from attnfast.decoding.rules import Rules
from attnfast.decoding.trail import Trail

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]

# A few rows cost a kernel no more than one does, and each new shape costs time.
_FREE_ROWS = 6


class Search:
    """A token is `align`, the step, `choose` and `conclude`. `advance` runs the step as written."""

    def __init__(self, step: Step, first: Any, output: Any, rules: Rules, max_length: Any) -> None:
        count, self.device = state.sentences_in(first)
        self.step, self.output, self.rules = step, output, rules
        self.limits = rules.limits(max_length, count)
        self.is_native = self.device.type == "cpu" and route_of() is DIRECT and kernels.are_usable()
        self.beams, self.trail = Beams.start(self.limits, rules, self.device), Trail(self.limits)
        self.chooser = Chooser(rules.end)
        # The state, its (B, beams), and whether each of its rows has moved to its beam's slot yet.
        self.state, self.stepped, self.is_aligned = state.with_beams(first), (count, 1), False
        # The places of those of its tensors that are the same for all beams of a sentence.
        self.shared: frozenset[int] = frozenset()
        self.steps, self._last_step = 0, max(self.limits, default=-1)
        self.paths: Tensor | None = None
        if 0 < rules.no_repeat_ngram <= self._last_step:
            self.paths = self.beams.moves.new_zeros(count, 1, max(16, rules.no_repeat_ngram))
        # `steps`, on the device. Native code has no need of it.
        self.clock = None if self.is_native else self.beams.moves.new_zeros(())
        self._vocabulary: int | None = None
        self.permitted: Tensor | None = None  # (vocabulary,), unless nothing is forbidden

    @property
    def steps_left(self) -> int:
        return self._last_step + 1 - self.steps

    @property
    def tokens(self) -> Tensor:
        """Those that the next step reads. At the first, a sentence has one beam."""
        return self.beams.tokens if self.steps else self.beams.tokens[:, :1]

    @property
    def least_width(self) -> int:
        """The beams are narrowed once no sentence has this many."""
        batch, slots = self.beams.tokens.shape
        return slots if batch * slots > _FREE_ROWS else 0

    def advance(self) -> None:
        self.align()
        given = state.tensors_in(self.state) if self.stepped[1] == 1 else []
        features, new = checked(self.step(self.tokens.clone(), self.state), self.stepped)
        returned = enumerate(zip(given, state.tensors_in(new) if given else [], strict=False))
        unchanged = frozenset([at for at, (old, own) in returned if old is own])
        self.conclude(self.choose(features), new, unchanged)

    def align(self) -> None:
        """Give each beam the state and the path of the one that it goes on from."""
        if self.is_aligned:
            return
        origins = self.beams.origins if self.steps else self.beams.origins[:, :1]
        follow = origins, self.stepped, self.is_native
        if self.paths is not None:
            self.paths = repeats.with_room(state.followed(self.paths, *follow), self.steps)
        is_same_shape = origins.shape == self.stepped
        self.state = state.followed(self.state, *follow, self.shared if is_same_shape else ())
        if self.stepped[1] == 1:
            self.shared = frozenset(range(len(state.tensors_in(self.state))))
        self.stepped, self.is_aligned = tuple(origins.shape), True  # type: ignore[assignment]

    def choose(self, features: Tensor) -> Choices:
        return self.chooser.from_features(features, self.output, self.beams.totals, self._allowed)

    def choose_from_logits(self, logits: Tensor) -> Choices:
        return self.chooser.from_logits(logits, self.beams.totals, self._allowed)

    def conclude(self, choices: Choices, new_state: Any, shared: frozenset[int]) -> None:
        """Extend every beam by a token."""
        self.keep_books(choices)
        moves = self.beams.moves
        self.note([moves.tolist() if self.is_native else moves.clone()], new_state, shared)

    def keep_books(self, choices: Choices) -> None:
        """The part of `conclude` that is all on the device."""
        if self.clock is None:
            advance_natively(self.beams, choices, self.rules, self.steps)
        else:
            advance_in_torch(self.beams, choices, self.rules, self.clock)
            self.clock += 1

    def note(self, moves: list[Any], new_state: Any, shared: frozenset[int]) -> None:
        """The rest of it, for as many steps as there are moves."""
        self.trail.note(moves)
        self.steps += len(moves)
        self.state, self.shared, self.is_aligned = new_state, shared, False

    def shrink(self, widths: list[int]) -> None:
        """Drop the sentences that have finished, and the slots that no sentence needs."""
        if 0 in widths:
            self.keep(self.trail.drop_finished(self.beams, widths))
        if max(widths) < self.least_width:
            self.beams = self.beams.narrowed(max(widths))

    def keep(self, rows: list[int]) -> None:
        """Go on with these of the current sentences."""
        self.beams = self.beams.of_sentences(torch.tensor(rows, device=self.device))
        self.state = state.of_sentences(self.state, rows)

    def check_vocabulary(self, vocabulary: int) -> None:
        if vocabulary == self._vocabulary:
            return
        if self._vocabulary is not None:
            raise ValueError(
                f"output must give {self._vocabulary} logits at every step, got {vocabulary}"
            )
        self.rules.check_vocabulary(vocabulary)
        self._vocabulary = vocabulary
        if self.rules.forbidden:
            permitted = np.ones(vocabulary, bool)
            permitted[list(self.rules.forbidden)] = False
            self.permitted = torch.from_numpy(permitted).to(self.device)

    def _allowed(self, vocabulary: int) -> Tensor | None:
        self.check_vocabulary(vocabulary)
        if self.paths is None:
            return self.permitted
        clock = self.paths.new_tensor(self.steps) if self.clock is None else self.clock
        if self.steps > 0:  # the start token is no part of an n-gram
            self.paths.index_copy_(2, (clock - 1)[None], self.tokens[..., None])
        fresh = repeats.unrepeated(self.paths, clock, self.rules.no_repeat_ngram, vocabulary)
        return fresh if self.permitted is None else fresh & self.permitted


def checked(returned: Any, stepped: tuple[int, ...]) -> tuple[Tensor, Any]:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if not is_pair or not isinstance(returned[0], Tensor):
        raise TypeError(f"step must return (features, state), got {returned!r:.60}")
    features = returned[0]
    if features.dim() != 3 or features.shape[:2] != stepped:
        raise ValueError(
            f"step must return features shaped (B, beams, width), with the (B, beams) of its "
            f"tokens, {tuple(stepped)}, got {tuple(features.shape)}. Finished sentences "
            "leave the batch, so whatever has a row for each sentence belongs in the state"
        )
    return returned
