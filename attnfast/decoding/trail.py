"""The moves of every step of a search, from which its hypotheses are read backwards at the end."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attnfast.decoding.beams import SLOTS, Beams


class Hypothesis(NamedTuple):
    """score is the log-probability of tokens and end, over (len(tokens) + 1) ** length_penalty."""

    tokens: list[int]
    score: float
    truncated: bool  # it reached max_length


class NotANumberError(ValueError):
    """A beam's logits held NaN, or nothing finite."""


class Trail:
    def __init__(self, limits: Sequence[int]) -> None:
        self._limits = limits
        # Each sentence that is still in the batch -> its row there.
        self.rows = {sentence: sentence for sentence in range(len(limits))}
        self._steps: list[tuple[Any, dict[int, int]]] = []
        self._best: dict[int, Iterable[tuple[float, int]]] = {}

    def note(self, steps: Iterable[Any]) -> None:
        """The (B, W) moves of each: lists, or a tensor of its own, which is read at the end."""
        self._steps += [(moves, self.rows) for moves in steps]

    def drop_finished(self, beams: Beams, widths: Sequence[int]) -> list[int]:
        """Returns the rows that go on."""
        self._note_best(beams, {s: row for s, row in self.rows.items() if not widths[row]})
        going = {sentence: row for sentence, row in self.rows.items() if widths[row]}
        self.rows = {sentence: row for row, sentence in enumerate(going)}
        return list(going.values())

    def _note_best(self, beams: Beams, rows: dict[int, int]) -> None:
        scores, places = beams.best_scores.tolist(), beams.best_places.tolist()
        for sentence, row in rows.items():
            if math.isnan(scores[row][0]):
                raise NotANumberError(
                    f"the logits of sentence {sentence} hold NaN, or no finite number"
                )
            self._best[sentence] = zip(scores[row], places[row], strict=True)

    def hypotheses(self, beams: Beams) -> list[list[Hypothesis]]:
        self._note_best(beams, self.rows)
        steps = [(x.tolist() if isinstance(x, Tensor) else x, rows) for x, rows in self._steps]

        def read(sentence: int, score: float, place: int) -> Hypothesis:
            length, slot = divmod(place, SLOTS)
            tokens = []
            for moves, rows in reversed(steps[:length]):
                token, slot = divmod(moves[rows[sentence]][slot], SLOTS)
                tokens.append(token)
            return Hypothesis(tokens[::-1], score, length == self._limits[sentence])

        return [
            [read(sentence, *best) for best in self._best[sentence] if best[0] > -math.inf]
            for sentence in range(len(self._limits))
        ]
