"""Batched beam search. A sentence's beams are queries on one memory, which is never copied."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnfast.rnnsearch.config import END, PAD, START, check_integer, check_number
from attnfast.rnnsearch.model import RNNsearch, pad
from attnfast.rnnsearch.steps import Stepper
from attnfast.support.errors import InputError

MAX_BEAM = 1000
_GROUP = 64  # candidates that `_best_candidates` ranks as one


@dataclass(frozen=True)
class Hypothesis:
    """A translation as token ids, without its END.

    `score` is its log-probability over `(len(tokens) + 1) ** length_penalty`. `alignment` has a
    row of attention weights over the source for each token, and one for END.
    """

    tokens: list[int]
    score: float
    alignment: Tensor | None = None


class _Prefix(NamedTuple):
    log_probability: float
    token: int
    slot: int  # the parent's place among its sentence's beams, and so the state to go on from
    weights: Tensor | None
    parent: int  # its place in `_Sentence.prefixes`


_ROOT = _Prefix(0.0, START, 0, None, -1)
_VACANT = _Prefix(-math.inf, PAD, 0, None, -1)


class _Sentence:
    """The beam of one sentence. As in the paper's search, it narrows as hypotheses finish."""

    def __init__(self, length: int, beam: int, max_length: int, length_penalty: float) -> None:
        self.length, self.width = length, beam
        self.max_length, self.length_penalty = max_length, length_penalty
        self.prefixes = [_ROOT]  # every one that was ever alive, the living last
        self.alive = [_ROOT]
        self.best, self.best_score = _VACANT, -math.inf

    def advance(
        self, step: int, candidates: Sequence[tuple[float, int, int]], weights: Tensor | None
    ) -> None:
        """Take the leading (log-probability, slot, token) candidates, given best first."""
        first_alive = len(self.prefixes) - len(self.alive)
        self.alive = []
        for log_probability, slot, token in candidates[: self.width]:
            if not log_probability > -math.inf:
                break
            row = None if weights is None else weights[slot, : self.length]
            prefix = _Prefix(log_probability, token, slot, row, first_alive + slot)
            if token != END:
                self.alive.append(prefix)
                continue
            self.width -= 1
            if (score := self.normalise(prefix, step)) > self.best_score:
                self.best, self.best_score = prefix, score
        # A log-probability only falls, so this is the most that going on could score.
        if self.alive and self.normalise(self.alive[0], self.max_length) <= self.best_score:
            self.alive = []
        self.prefixes += self.alive

    def normalise(self, prefix: _Prefix, length: int) -> float:
        return float(prefix.log_probability / (length + 1) ** self.length_penalty)

    def result(self) -> Hypothesis:
        if self.best is _VACANT:
            raise InputError("the model gives no translation a finite score: check its weights")
        path = [self.best]
        while path[-1].parent > 0:
            path.append(self.prefixes[path[-1].parent])
        path.reverse()
        rows = [prefix.weights for prefix in path if prefix.weights is not None]
        tokens = [prefix.token for prefix in path[:-1]]
        return Hypothesis(tokens, self.best_score, torch.stack(rows) if rows else None)


def check_search(beam: int, length_penalty: float) -> None:
    check_integer("beam", beam, maximum=MAX_BEAM)
    check_number("length_penalty", length_penalty, maximum=10)


@torch.no_grad()
def beam_search(
    model: RNNsearch,
    sources: Sequence[Sequence[int]],
    *,
    beam: int = 5,
    length_penalty: float = 1.0,
    min_length: int = 0,
    max_length: int | None = None,
    need_alignments: bool = False,
) -> list[Hypothesis]:
    """Translate lists of token ids, without dropout. `beam=1` is greedy decoding.

    A translation has `min_length` to `max_length` tokens, by default at most twice its source's
    plus 10.
    """
    check_search(beam, length_penalty)
    check_integer("min_length", min_length, minimum=0)
    if max_length is not None:
        check_integer("max_length", max_length, minimum=min_length)
    if need_alignments and model.attention is None:
        raise InputError("a model trained with --attention none has no alignments")
    size = model.config.source_vocabulary
    for number, tokens in enumerate(sources):
        if len(tokens) == 0 or not PAD < min(tokens) <= max(tokens) < size:
            raise InputError(
                f"sources[{number}] must hold token ids from 1 to {size - 1}, got {tokens!r:.60}"
            )
        model.config.check_source_length(len(tokens), f"sources[{number}]")
    if len(sources) == 0:
        return []

    lengths = [
        (len(tokens), max(2 * len(tokens) + 10, min_length) if max_length is None else max_length)
        for tokens in sources
    ]
    was_training = model.training
    try:
        stepper = Stepper(model.eval(), pad(sources, model.device), need_alignments)
        return search(stepper, lengths, beam, length_penalty, min_length)
    finally:
        model.train(was_training)


def search(
    stepper: Stepper,
    lengths: Sequence[tuple[int, int]],
    beam: int,
    length_penalty: float,
    min_length: int = 0,
    after_step: Callable[[], object] | None = None,
) -> list[Hypothesis]:
    """The loop of `beam_search`. `lengths` has each source's, and its translation's limit."""
    device, vocabulary = stepper.model.device, stepper.model.config.target_vocabulary
    everyone = sentences = [_Sentence(m, beam, limit, length_penalty) for m, limit in lengths]
    step = 0
    while sentences:
        width = max(len(sentence.alive) for sentence in sentences)
        beams = [s.alive + [_VACANT] * (width - len(s.alive)) for s in sentences]
        # Scores are kept relative to the leader: float32 could not tell a long sentence's apart.
        gaps = [[p.log_probability - row[0].log_probability for p in row] for row in beams]
        choices = torch.tensor([[(p.token, p.slot) for p in row] for row in beams], device=device)
        totals, weights = stepper.advance(choices)
        totals += torch.tensor(gaps, device=device)[..., None]
        totals[..., : END + (step < min_length)] = -math.inf
        if must_end := [row for row, s in enumerate(sentences) if step == s.max_length]:
            totals[must_end, :, END + 1 :] = -math.inf
        best, places = (tensor.tolist() for tensor in _best_candidates(totals.flatten(1), beam))
        for row, sentence in enumerate(sentences):
            leader = sentence.alive[0].log_probability
            ranked = zip(best[row], places[row], strict=True)
            candidates = [(leader + gap, *divmod(place, vocabulary)) for gap, place in ranked]
            sentence.advance(step, candidates, None if weights is None else weights[row])

        rows = [row for row, sentence in enumerate(sentences) if sentence.alive]
        if 0 < len(rows) < len(sentences):
            stepper.keep(torch.tensor(rows, device=device))
        sentences = [sentences[row] for row in rows]
        step += 1
        if after_step:
            after_step()
    return [sentence.result() for sentence in everyone]


def _best_candidates(totals: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`totals.topk(count)`, which on a CPU is much slower than the `amax` that shortlists here."""
    rows, size = totals.shape
    groups = size // _GROUP
    if groups <= count:
        return totals.topk(min(count, size))
    # The best candidates lie in the groups with the best maxima, or in the ungrouped tail.
    maxima = totals[:, : groups * _GROUP].view(rows, groups, _GROUP).amax(-1)
    starts = maxima.topk(count).indices[..., None] * _GROUP
    members = (starts + torch.arange(_GROUP, device=totals.device)).flatten(1)
    tail = torch.arange(groups * _GROUP, size, device=totals.device).expand(rows, -1)
    shortlist = torch.cat([members, tail], 1)
    best, places = totals.gather(1, shortlist).topk(count)
    return best, shortlist.gather(1, places)
