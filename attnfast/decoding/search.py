"""A running beam search, one token at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnfast.core.routing import DIRECT, route_of
from attnfast.decoding import kernels, repeats, state
from attnfast.decoding.beams import Beams, advance_in_torch, advance_natively
from attnfast.decoding.choices import Choices, Chooser
from attnfast.decoding.rules import Rules

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]


class Search:
    def __init__(self, step: Step, first: Any, output: Any, rules: Rules, max_length: Any) -> None:
        count, self.device = state.sentences_in(first)
        self.step, self.chooser, self.rules = step, Chooser(output, rules.end), rules
        self.limits = rules.limits(max_length, count)
        self.is_native = self.device.type == "cpu" and route_of() is DIRECT and kernels.are_usable()
        self.beams = Beams.start(self.limits, rules, self.device)
        # The state is as the last step left it, and has these (B, beams).
        self.state, self.stepped = state.with_beams(first), (count, 1)
        self.steps = 0
        self.paths: Tensor | None = None
        if 0 < rules.no_repeat_ngram <= max(self.limits, default=0):
            self.paths = self.beams.moves.new_zeros(count, 1, max(16, rules.no_repeat_ngram))
        # `steps`, on the device. Native code has no need of it.
        needs_clock = self.paths is not None or not self.is_native
        self.clock = self.beams.moves.new_zeros(()) if needs_clock else None
        self.vocabulary: int | None = None
        self.permitted: Tensor | None = None  # (vocabulary,), unless nothing is forbidden

    def advance(self) -> None:
        """Extend every beam by a token."""
        beams = self.beams
        tokens, origins = beams.tokens, beams.origins
        if self.steps == 0:
            tokens, origins = tokens[:, :1], origins[:, :1]
        if self.paths is not None:
            self._extend_paths(tokens, origins)
        old = state.followed(self.state, origins, self.stepped, self.is_native)
        self.stepped = tokens.shape  # type: ignore[assignment]
        features, self.state = self._checked(self.step(tokens.clone(), old))
        choices = self.choose(features)
        if self.is_native:
            advance_natively(beams, choices, self.rules, self.steps)
        else:
            assert self.clock is not None
            advance_in_torch(beams, choices, self.rules, self.clock)
        self.steps += 1
        if self.clock is not None:
            self.clock += 1

    def choose(self, features: Tensor) -> Choices:
        return self.chooser(features, self.beams.tokens.shape[1], self._allowed)

    def keep(self, rows: list[int]) -> None:
        """Go on with these of the current sentences."""
        self.beams = self.beams.of_sentences(torch.tensor(rows, device=self.device))
        self.state = state.of_sentences(self.state, rows)

    def _extend_paths(self, tokens: Tensor, origins: Tensor) -> None:
        assert self.clock is not None
        paths = repeats.with_room(state.followed(self.paths, origins, self.stepped), self.steps)
        if self.steps > 0:  # the start token is no part of an n-gram
            paths.index_copy_(2, (self.clock - 1)[None], tokens[..., None])
        self.paths = paths

    def _allowed(self, vocabulary: int) -> Tensor | None:
        if vocabulary != self.vocabulary:
            if self.vocabulary is not None:
                raise ValueError(
                    f"output must give {self.vocabulary} logits at every step, got {vocabulary}"
                )
            self.rules.check_vocabulary(vocabulary)
            self.vocabulary = vocabulary
            if self.rules.forbidden:
                permitted = np.ones(vocabulary, bool)
                permitted[list(self.rules.forbidden)] = False
                self.permitted = torch.from_numpy(permitted).to(self.device)
        if self.paths is None:
            return self.permitted
        assert self.clock is not None
        fresh = repeats.unrepeated(self.paths, self.clock, self.rules.no_repeat_ngram, vocabulary)
        return fresh if self.permitted is None else fresh & self.permitted

    def _checked(self, returned: Any) -> tuple[Tensor, Any]:
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        if not is_pair or not isinstance(returned[0], Tensor):
            raise TypeError(f"step must return (features, state), got {returned!r:.60}")
        features = returned[0]
        if features.dim() != 3 or features.shape[:2] != self.stepped:
            raise ValueError(
                f"step must return features shaped (B, beams, width), with the (B, beams) of its "
                f"tokens, {tuple(self.stepped)}, got {tuple(features.shape)}. Finished sentences "
                "leave the batch, so whatever has a row for each sentence belongs in the state"
            )
        return returned
