"""A search in torch's operators or Triton's kernels. It defines what the native one does."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnfast import backends, heuristics
from attnfast.backends.base import Backend
from attnfast.core.routing import DIRECT, route_of
from attnfast.decoding import bookkeeping
from attnfast.decoding.beams import Beams
from attnfast.decoding.choices import Choices, Chooser, check_logits
from attnfast.decoding.constraints import LEAST_ROOM, Constraints, with_room
from attnfast.decoding.hypothesis import Hypothesis
from attnfast.decoding.search import Job, Search
from attnfast.decoding.state import followed, with_memories_of
from attnfast.decoding.trail import Trail
from attnfast.decoding.transfers import uploaded
from attnfast.triton_kernels.tiles import MOST_SLOTS


class TorchSearch(Search):
    """It never waits for its device, so its caller tells it when to `shrink`."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.backend, self.trail = self._triton(), Trail(self.stepped[0], self.outputs)
        self.has_paths = 0 < self.rules.no_repeat_ngram <= self.last_step

    # The next four are lazy, because a CUDA graph supplies its own buffers.

    @functools.cached_property
    def beams(self) -> Beams:
        return self.first_beams().on(self.device)

    @functools.cached_property
    def chooser(self) -> Chooser:
        return Chooser(self.rules, self.device, self.backend)

    @functools.cached_property
    def paths(self) -> Tensor | None:
        shape = len(self.sentences.limits), 1, LEAST_ROOM
        return self.beams.moves.new_zeros(shape) if self.has_paths else None

    @functools.cached_property
    def permitted(self) -> Tensor | None:
        """A mask of the tokens that are not forbidden, or None. It needs `check_vocabulary`."""
        if not self.rules.forbidden:
            return None
        assert self.vocabulary is not None
        permitted = np.ones(self.vocabulary, bool)
        permitted[list(self.rules.forbidden)] = False
        return uploaded(torch.from_numpy(permitted), self.device)

    def first_beams(self, are_all_stepped: bool = False) -> Beams:
        """The beams before the first step, which usually has one for each sentence, in NumPy."""
        beams = Beams.start(self.sentences, self.rules, self.seeds, self.device)
        if are_all_stepped and self.rules.samples:
            beams.totals[:] = 0
        return beams

    @property
    def constraints(self) -> Constraints:
        prefixes = self.beams.prefixes
        is_forced = prefixes is not None and self.steps < prefixes.shape[1]
        return Constraints(self.permitted, self.paths, prefixes if is_forced else None)

    @property
    def tokens(self) -> Tensor:
        return self._last_tokens.clone(memory_format=torch.contiguous_format)

    @property
    def _last_tokens(self) -> Tensor:
        return self.beams.tokens if self.steps else self.beams.tokens[:, :1]

    @property
    def least_width(self) -> int:
        """The beams are narrowed once no sentence has this many."""
        batch, slots = self.beams.tokens.shape
        return (
            slots if batch * slots > heuristics.FREE_ROWS and slots > heuristics.FEWEST_SLOTS else 0
        )

    def align(self) -> None:
        if self.is_aligned:
            return
        origins = self.beams.origins if self.steps else self.beams.origins[:, :1]
        if self.paths is not None:
            self.paths = with_room(followed(self.paths, origins, self.stepped, ())[0], self.steps)
        self.follow(origins, tuple(origins.shape))

    def choose(self, features: Tensor) -> Choices:
        check_logits(logits := self.output(features), features)
        return self.choose_from(logits)

    def choose_from(self, logits: Tensor) -> Choices:
        self.check_vocabulary(vocabulary := logits.shape[-1])
        step = self.beams.step_counters[0]
        mask = self.constraints.allowed(self._last_tokens, self.rules, step, vocabulary)
        return self.chooser.from_logits(logits, self.beams, mask)

    def conclude(self, choices: Choices, state: Any, shared: frozenset[int], outputs: Any) -> None:
        bookkeeping.advance(self.beams, choices, self.chooser)
        self.trail.note_step(self.beams, self.stepped, outputs)
        self.move_on(1, state, shared)

    def hypotheses(self) -> list[list[Hypothesis]]:
        return self.trail.hypotheses(self.beams)

    def can_shrink(self, widths: list[int]) -> bool:
        return 0 in widths or max(widths) < self.least_width

    def shrink(self, widths: list[int]) -> None:
        """Drop the sentences that have finished, and the slots that no sentence needs."""
        if 0 in widths:
            rows = self.trail.drop_finished(self.beams, widths)
            index = uploaded(torch.tensor(rows, device="cpu"), self.device)
            self.beams = self.beams.of_sentences(index)
            # Only the memories lose rows here. `align` picks those of the tensors.
            self.state = with_memories_of(self.state, rows)
        if max(widths) < self.least_width:
            self.beams = self.beams.narrowed(max(*widths, heuristics.FEWEST_SLOTS))

    def _triton(self) -> Backend | None:
        fits = max(self.rules.width, len(self.rules.ends)) <= MOST_SLOTS
        return backends.triton_for(self.device) if fits and route_of() is DIRECT else None
