"""The tokens that each beam may take next. csrc/cpu/decoding/constraints.cpp does the same."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attnfast.decoding.choices import Mask
from attnfast.decoding.hypothesis import NO_TOKEN
from attnfast.decoding.rules import Rules

LEAST_ROOM = 16


class Constraints(NamedTuple):
    """What limits each beam's next token. A forced prefix overrides the other limits."""

    permitted: Tensor | None  # (vocabulary,): the tokens that are not forbidden
    paths: Tensor | None  # (B, beams, room): each beam's tokens, in which no n-gram may repeat
    prefixes: Tensor | None

    def allowed(self, tokens: Tensor, rules: Rules, step: Tensor, vocabulary: int) -> Mask:
        """A mask that broadcasts to (B, beams, vocabulary). It adds these tokens to the paths.

        The step is a tensor, so that the same operators serve every step.
        """
        allowed = self.permitted
        if self.paths is not None:
            # The first token overwrites the start, which is no part of an n-gram.
            self.paths.index_copy_(2, (step - 1).clamp(min=0)[None], tokens[..., None])
            if rules.no_repeat_ngram <= self.paths.shape[-1]:
                fresh = _unrepeated(self.paths, step, rules.no_repeat_ngram, vocabulary)
                allowed = fresh if allowed is None else fresh & allowed
        if self.prefixes is not None:
            room = self.prefixes.shape[1]
            forced = self.prefixes.index_select(1, step.clamp(max=room - 1)[None])[..., None]
            is_free = (forced == NO_TOKEN) | (step >= room)
            only = torch.arange(vocabulary, device=step.device) == forced
            allowed = is_free | only if allowed is None else torch.where(is_free, allowed, only)
        return allowed


def room_for(tokens: int) -> int:
    """The room for a path of this many tokens. It doubles, so that paths are seldom copied."""
    return max(LEAST_ROOM, 1 << (tokens - 1).bit_length())


def with_room(paths: Tensor, tokens: int) -> Tensor:
    room = room_for(tokens)
    return paths if paths.shape[-1] >= room else functional.pad(paths, (0, room - paths.shape[-1]))


def _unrepeated(paths: Tensor, length: Tensor, size: int, vocabulary: int) -> Tensor:
    """(B, beams, vocabulary): the tokens that complete no n-gram of this size a second time."""
    ngrams = paths.unfold(-1, size, 1)
    places = torch.arange(paths.shape[-1], device=paths.device)
    last = paths.index_select(-1, (length - (size - 1) + places[: size - 1]).clamp(min=0))
    repeats = (ngrams[..., :-1] == last[:, :, None]).all(-1) & (places[size - 1 :] < length)
    allowed = paths.new_ones(*paths.shape[:2], vocabulary + 1, dtype=torch.bool)
    return allowed.scatter_(-1, torch.where(repeats, ngrams[..., -1], vocabulary), False)[..., :-1]
