"""Beam search's bookkeeping, as arrays that a step updates in place.

As in the search of Bahdanau, Cho and Bengio (2015), a sentence's beam narrows as hypotheses finish.
csrc/cpu/decoding/advance.cpp does in one call what `advance_in_torch` defines.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnfast.backends.base import Options
from attnfast.core import kernels
from attnfast.decoding.choices import Choices
from attnfast.decoding.rules import Rules

# A token or a step shares a number with a slot: number * SLOTS + slot.
SLOTS = 1 << 16


class Beams(NamedTuple):
    """A sentence has W slots. Its living beams come first, best first."""

    limits: Tensor  # (B,) the most tokens
    widths: Tensor  # (B,) how many hypotheses may still finish; 0 once the search has stopped
    totals: Tensor  # (B, W) log-probabilities; -inf in a vacant slot
    tokens: Tensor  # (B, W) the last of each beam
    origins: Tensor  # (B, W) the row of the last step's flattened state that a beam goes on from
    moves: Tensor  # (B, W) the token, and the slot of the beam that it extends
    best_scores: Tensor  # (B, n_best) of finished hypotheses; NaN first if the model gave NaN
    best_places: Tensor  # (B, n_best) the step at which each ended, and the slot that it extends

    @classmethod
    def start(cls, limits: Sequence[int], rules: Rules, device: torch.device) -> "Beams":
        # NumPy sets up small arrays several times faster than torch does.
        count = len(limits)
        shape, kept = (count, rules.beam), (count, rules.n_best)
        # float32 would blur the differences between long hypotheses. MPS has nothing wider.
        wide = np.float32 if device.type == "mps" else np.float64
        totals, best_scores = np.empty(shape, wide), np.empty(kept, wide)
        totals[:] = best_scores[:] = -np.inf
        totals[:, 0] = 0
        sizes = np.array([limits, [rules.beam] * count], np.int64)
        slots = np.zeros((3, *shape), np.int64)  # tokens, origins and moves
        slots[0], slots[1] = rules.start, np.arange(count)[:, None]
        arrays = *sizes, totals, *slots, best_scores, np.zeros(kept, np.int64)
        tensors = map(torch.from_numpy, arrays)
        return cls._make(tensors if device.type == "cpu" else [x.to(device) for x in tensors])

    def of_sentences(self, rows: Tensor) -> "Beams":
        return Beams._make([array.index_select(0, rows) for array in self])

    def narrowed(self, width: int) -> "Beams":
        slots = [array[:, :width] for array in self[2:6]]
        return Beams._make([*self[:2], *slots, *self[6:]])


OPERANDS = (*Beams._fields, "choice_scores", "choice_tokens")


def advance_natively(beams: Beams, choices: Choices, rules: Rules, step: int) -> None:
    tensors = dict(zip(OPERANDS, (*beams, *choices), strict=True))
    kernels.launch("advance", tensors, options_of(rules, step))


def options_of(rules: Rules, step: int) -> Options:
    return Options(
        rules.end, step, rules.min_length, False, rules.no_repeat_ngram, rules.length_penalty
    )


def advance_in_torch(beams: Beams, choices: Choices, rules: Rules, step: Tensor) -> None:
    """Nothing here waits for the device, or depends on the step except through its tensor."""
    batch, stepped, count = choices.scores.shape
    device, width, never = step.device, beams.totals.shape[1], -torch.inf
    before = beams.totals[:, :stepped]
    has_nan = ((before > never) & choices.scores[..., -1].isnan()).any(1)

    totals = before[..., None] + choices.scores
    may_go_on = (step < beams.limits)[:, None, None]
    permitted = torch.where(choices.tokens == rules.end, step >= rules.min_length, may_go_on)
    totals = torch.where(permitted & (totals > never), totals, never)
    totals, picked = totals.flatten(1).topk(width)
    tokens, slots = choices.tokens.flatten(1).gather(1, picked), picked // count
    taken = (torch.arange(width, device=device) < beams.widths[:, None]) & (totals > never)
    ended = taken & (tokens == rules.end)
    alive = taken & ~ended

    def normalised(total: Tensor, length: Tensor) -> Tensor:
        return total / (length + 1).to(total.dtype) ** rules.length_penalty

    scores = torch.cat([beams.best_scores, torch.where(ended, normalised(totals, step), never)], 1)
    places = torch.cat([beams.best_places, step * SLOTS + slots], 1)
    scores, order = (x[:, : rules.n_best] for x in scores.sort(dim=1, descending=True, stable=True))
    beams.best_scores.copy_(scores)
    beams.best_scores[:, 0].masked_fill_(has_nan, torch.nan)
    beams.best_places.copy_(places.gather(1, order))

    totals, order = torch.where(alive, totals, never).sort(dim=1, descending=True, stable=True)
    # A log-probability only falls, so this is the most that going on could score.
    goes_on = (normalised(totals[:, 0], beams.limits) > beams.best_scores[:, -1]) & ~has_nan
    vacant = ~(goes_on[:, None] & (totals > never))
    slots = slots.gather(1, order).masked_fill(vacant, 0)
    beams.widths.sub_(ended.sum(1)).mul_(goes_on)
    beams.totals.copy_(totals.masked_fill(vacant, never))
    beams.tokens.copy_(tokens.gather(1, order).masked_fill(vacant, rules.end))
    beams.origins.copy_(torch.arange(batch, device=device)[:, None] * stepped + slots)
    beams.moves.copy_(beams.tokens * SLOTS + slots)
