"""Batched beam search for any decoder: the loop, and the hypotheses that it leaves."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.core.scripting import not_scriptable
from attnfast.decoding import graphs
from attnfast.decoding.beams import SLOTS
from attnfast.decoding.rules import Rules
from attnfast.decoding.search import Search, Step

# Asking a device which sentences have finished makes the host wait for it.
_STEPS_BETWEEN_QUESTIONS = 8
_FREE_ROWS = 6


class Hypothesis(NamedTuple):
    """score is the log-probability of tokens and end, over (len(tokens) + 1) ** length_penalty."""

    tokens: list[int]
    score: float
    truncated: bool  # it reached max_length


class NotANumberError(ValueError):
    """A beam's logits held NaN, or nothing finite."""


@not_scriptable
def generate(
    step: Step,
    state: Any,
    output: Callable[[Tensor], Tensor],
    *,
    start: int,
    end: int,
    max_length: int | Sequence[int] | Tensor,
    beam: int = 1,
    min_length: int = 0,
    length_penalty: float = 1.0,
    n_best: int = 1,
    no_repeat_ngram: int = 0,
    forbidden: Iterable[int] = (),
    cuda_graph: bool | None = None,
) -> list[list[Hypothesis]]:
    """Each sentence's n_best hypotheses, best first. No gradient is recorded.

    Args:
        step: step(tokens (B, beams), state) -> (features (B, beams, width), state). B and beams
            change between calls.
        state: tensors and memories with a row for each of B sentences, in any nest of lists, tuples
            and dicts. Each tensor gets a beam dimension after its first, and moves with its beam.
            A sentence's beams share its row of a memory.
        output: maps features to logits. A plain or quantized `nn.Linear` is fused with the search.
        max_length: the most tokens, without end: one number, or one for each sentence.
        no_repeat_ngram: no run of this many tokens comes twice in a hypothesis. 0 allows any.
        forbidden: tokens that are never generated.
        cuda_graph: whether to replay the step as a graph. None means where that is possible.
    """
    for name, function in (("step", step), ("output", output)):
        if not callable(function):
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    if cuda_graph is not None and not isinstance(cuda_graph, bool):
        raise TypeError(f"cuda_graph must be True, False or None, got {cuda_graph!r}")
    options: Any = start, end, beam, min_length, length_penalty, n_best, no_repeat_ngram, forbidden
    return finish(Search(step, state, output, Rules(*options).checked(), max_length), cuda_graph)


@torch.no_grad()
def finish(
    search: Search, cuda_graph: bool | None, after_step: Callable[[], object] | None = None
) -> list[list[Hypothesis]]:
    if cuda_graph and not graphs.can_capture_on(search.device):
        raise ValueError(f"cuda_graph=True needs a state on a CUDA device, got {search.device}")
    trail, last = _Trail(search), max(search.limits, default=-1)
    wants_graph = cuda_graph is not False and graphs.can_capture_on(search.device)
    replayer = None
    for step in range(last + 1):
        try:
            if step == 1 and wants_graph:
                replayer = graphs.Replayer(search)
            (replayer or search).advance()
        except graphs.Obstacle as obstacle:
            if cuda_graph:
                raise ValueError(
                    f"cuda_graph=True, but this step is no graph: {obstacle}"
                ) from None
            if replayer is None:
                search.advance()
            replayer = None
        trail.note_step()
        if after_step is not None:
            after_step()
        if search.is_native or (step + 1) % _STEPS_BETWEEN_QUESTIONS == 0:
            widths = search.beams.widths.tolist()
            if not any(widths):
                break
            if replayer is None:
                trail.drop_finished(widths)
    hypotheses = trail.hypotheses()
    if replayer is not None:
        replayer.release()
    return hypotheses


class _Trail:
    """The moves of every step, from which hypotheses are read backwards at the end."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.rows = {sentence: sentence for sentence in range(len(search.limits))}
        self.steps: list[tuple[Any, dict[int, int]]] = []
        self.best: dict[int, Iterable[tuple[float, int]]] = {}

    def note_step(self) -> None:
        moves = self.search.beams.moves
        self.steps.append((moves.tolist() if self.search.is_native else moves.clone(), self.rows))

    def drop_finished(self, widths: list[int]) -> None:
        search = self.search
        if 0 in widths:
            self._note_best({s: row for s, row in self.rows.items() if not widths[row]})
            going = {s: row for s, row in self.rows.items() if widths[row]}
            search.keep(list(going.values()))
            self.rows = {sentence: row for row, sentence in enumerate(going)}
        # A few rows cost a kernel no more than one does, and each new shape costs time.
        width, slots = max(widths), search.beams.tokens.shape[1]
        if width < slots and len(self.rows) * slots > _FREE_ROWS:
            search.beams = search.beams.narrowed(width)

    def _note_best(self, rows: dict[int, int]) -> None:
        beams = self.search.beams
        scores, places = beams.best_scores.tolist(), beams.best_places.tolist()
        for sentence, row in rows.items():
            if math.isnan(scores[row][0]):
                raise NotANumberError(
                    f"the logits of sentence {sentence} hold NaN, or no finite number"
                )
            self.best[sentence] = zip(scores[row], places[row], strict=True)

    def hypotheses(self) -> list[list[Hypothesis]]:
        self._note_best(self.rows)
        steps = self.steps
        if not self.search.is_native:
            steps = [(moves.tolist(), rows) for moves, rows in steps]

        def read(sentence: int, score: float, place: int) -> Hypothesis:
            length, slot = divmod(place, SLOTS)
            tokens = []
            for moves, rows in reversed(steps[:length]):
                token, slot = divmod(moves[rows[sentence]][slot], SLOTS)
                tokens.append(token)
            return Hypothesis(tokens[::-1], score, length == self.search.limits[sentence])

        return [
            [read(sentence, *best) for best in self.best[sentence] if best[0] > -math.inf]
            for sentence in range(len(self.search.limits))
        ]
