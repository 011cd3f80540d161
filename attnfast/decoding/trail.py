"""The moves of every step of a search, from which its hypotheses are read backwards at the end."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from attnfast.decoding.beams import BEST, SLOTS, Beams
from attnfast.decoding.hypothesis import NO_TOKEN, Hypothesis, NotANumberError
from attnfast.decoding.outputs import StepOutputs
from attnfast.decoding.transfers import downloaded

_Best = tuple[float, float, int, int]  # a score, a total, a place and an ending, as in `Beams`


class Trail:
    def __init__(self, sentences: int, outputs: StepOutputs) -> None:
        # Each sentence that is still in the batch -> its row there.
        self.rows = {sentence: sentence for sentence in range(sentences)}
        # Each step's moves and totals, its `rows`, its first row in the outputs, and its beams.
        # The first two stay tensors until the end, so that no step waits.
        self._steps: list[tuple[Any, Any, dict[int, int], int, int]] = []
        self._outputs = outputs
        self._best: list[Iterable[_Best]] = [()] * sentences
        # The beams as they were when sentences left, with those sentences' rows.
        self._unread: list[tuple[Beams, dict[int, int]]] = []

    def note_step(self, beams: Beams, stepped: tuple[int, ...], outputs: Any) -> None:
        first = self._outputs.rows
        self._steps.append(
            (beams.moves.clone(), beams.totals.clone(), self.rows, first, stepped[1])
        )
        self._outputs.note(outputs, stepped)

    def note_steps(self, moves: Any, totals: Any, stepped: tuple[int, ...], outputs: Any) -> None:
        """Note several steps, from moves and totals on the host whose first dimension is steps."""
        firsts = itertools.count(self._outputs.rows, stepped[0] * stepped[1])
        steps = zip(moves.tolist(), totals.tolist(), firsts, strict=False)
        self._steps += [(a, b, self.rows, first, stepped[1]) for a, b, first in steps]
        self._outputs.note(outputs, stepped, len(moves))

    def drop_finished(self, beams: Beams, widths: Sequence[int]) -> list[int]:
        """Keep the results of the sentences that have finished, and return the rows that go on."""
        self._unread.append((beams, {s: row for s, row in self.rows.items() if not widths[row]}))
        going = {sentence: row for sentence, row in self.rows.items() if widths[row]}
        self.rows = {sentence: row for row, sentence in enumerate(going)}
        return list(going.values())

    def _read_arrays(self) -> None:
        """Read the finished hypotheses, and any steps that are still tensors, into lists."""
        arrays: list[Any] = [array for beams, _ in self._unread for array in tuple(beams)[BEST]]
        places = [at for at, step in enumerate(self._steps) if isinstance(step[0], Tensor)]
        arrays += [x for at in places for x in self._steps[at][:2]]
        lists = iter([x.tolist() for x in downloaded(arrays)])
        for _, rows in self._unread:
            scores, *others = itertools.islice(lists, 4)
            for sentence, row in rows.items():
                if math.isnan(scores[row][0]):
                    raise NotANumberError.of(sentence)
                self._best[sentence] = zip(scores[row], *[x[row] for x in others], strict=True)
        self._unread.clear()
        for at in places:
            self._steps[at] = next(lists), next(lists), *self._steps[at][2:]

    def hypotheses(self, beams: Beams) -> list[list[Hypothesis]]:
        self._unread.append((beams, self.rows))
        self._read_arrays()
        paths: list[list[int]] = []
        ranked = [
            [self._read(sentence, x, paths) for x in best if x[0] > -math.inf]
            for sentence, best in enumerate(self._best)
        ]
        for one, outputs in zip(itertools.chain(*ranked), self._outputs.picked(paths), strict=True):
            one.outputs = outputs
        return ranked

    def _read(self, sentence: int, best: _Best, paths: list[list[int]]) -> Hypothesis:
        """Read one hypothesis backwards, and add the rows of its outputs to `paths`."""
        score, total, place, ending = best
        length, slot = divmod(place, SLOTS)
        end, is_cut = divmod(ending, 2)
        _, _, rows, first_output, beams = self._steps[length]
        tokens, scores, path = [], [], [first_output + rows[sentence] * beams + slot]
        for moves, totals, rows, first_output, beams in reversed(self._steps[:length]):
            row = rows[sentence]
            scores.append(total - totals[row][slot])
            total = totals[row][slot]
            token, slot = divmod(moves[row][slot], SLOTS)
            tokens.append(token)
            path.append(first_output + row * beams + slot)
        hypothesis = Hypothesis(tokens[::-1], score, bool(is_cut))
        hypothesis.end = None if end == NO_TOKEN else end
        hypothesis.token_scores = [total, *reversed(scores)]
        paths.append(path[::-1])
        return hypothesis
