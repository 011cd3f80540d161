"""The state of a search, as arrays that each step updates in place."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnfast.decoding.hypothesis import NO_TOKEN
from attnfast.decoding.rules import Rules, Sentences
from attnfast.decoding.transfers import uploaded

# A token or a step shares a number with a slot: number * SLOTS + slot.
SLOTS = 1 << 16


class Beams(NamedTuple):
    """The beams of B sentences, W slots each. Living ones come first, best first in a search."""

    limits: Tensor  # (B,) the most tokens
    widths: Tensor  # (B,) how many hypotheses may still finish; 0 once the search has stopped
    totals: Tensor  # (B, W) the sums of their tokens' scores; -inf in a vacant slot
    tokens: Tensor  # (B, W) the last of each beam
    origins: Tensor  # (B, W) the row of the last step's flattened state that a beam goes on from
    moves: Tensor  # (B, W) the token, and the slot of the beam that it extends
    best_scores: Tensor  # (B, n_best) of finished hypotheses; NaN first if the model gave NaN
    best_totals: Tensor  # (B, n_best) the same, before the length penalty
    best_places: Tensor  # (B, n_best) the step at which each ended, and the slot that it extends
    best_endings: Tensor  # (B, n_best) twice its end or NO_TOKEN, plus 1 if it was cut
    prefixes: Tensor | None  # (B, room) forced tokens, and then NO_TOKEN
    seeds: Tensor | None  # (B,) from which all of a sentence's draws follow
    step_counters: Tensor  # (B,) so that one CUDA graph serves every step

    @classmethod
    def start(
        cls,
        sentences: Sentences,
        rules: Rules,
        seeds: Tensor | None,
        device: torch.device,
    ) -> "Beams":
        """The beams before the first token, as NumPy's arrays, which are faster to set up."""
        count = len(sentences.limits)
        shape, kept = (count, rules.width), (2, count, rules.n_best)
        # float32 would blur the differences between long hypotheses. MPS has nothing wider.
        wide = np.float32 if device.type == "mps" else np.float64
        totals, best = np.empty(shape, wide), np.empty(kept, wide)
        totals[:] = best[:] = -np.inf
        totals[:, 0] = 0
        sizes = np.array([sentences.limits, [rules.width] * count], np.int64)
        slots = np.zeros((3, *shape), np.int64)  # tokens, origins and moves
        slots[0].T[:], slots[1].T[:] = sentences.starts, np.arange(count)
        arrays = *sizes, totals, *slots, *best, *np.zeros(kept, np.int64)
        step_counters, prefixes = np.zeros(count, np.int64), _padded(sentences.prefixes)
        own = None if seeds is None else seeds.numpy(), step_counters
        return cls._make([*arrays, prefixes, *own])

    def on(self, device: torch.device) -> "Beams":
        """NumPy's arrays as tensors."""
        tensors = [x if x is None else torch.from_numpy(x) for x in self]
        if device.type != "cpu":
            tensors = [x if x is None else uploaded(x, device) for x in tensors]
        return Beams._make(tensors)

    def of_sentences(self, rows: Tensor) -> "Beams":
        return Beams._make([x if x is None else x.index_select(0, rows) for x in self])

    def narrowed(self, width: int) -> "Beams":
        slots = [x[:, :width] for x in (self.totals, self.tokens, self.origins, self.moves)]
        return Beams._make([*self[:2], *slots, *self[BEST.start :]])


# The fields that hold the finished hypotheses.
BEST = slice(Beams._fields.index("best_scores"), Beams._fields.index("best_endings") + 1)


def _padded(prefixes: list[list[int]] | None) -> np.ndarray | None:
    """The prefixes as one array, padded to a power of two so that CUDA graphs' shapes repeat."""
    if prefixes is None:
        return None
    room = 1 << (max(map(len, prefixes)) - 1).bit_length()
    padded = np.full((len(prefixes), room), NO_TOKEN, np.int64)
    for row, prefix in zip(padded, prefixes, strict=True):
        row[: len(prefix)] = prefix
    return padded
