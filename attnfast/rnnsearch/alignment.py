"""The attention between the words of a sentence and those of its translation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnfast.rnnsearch import plots
from attnfast.rnnsearch.text import ZERO_WIDTH_SPACE
from attnfast.rnnsearch.vocabulary import WORD_START, join_words, written
from attnfast.support import pictures
from attnfast.support.saving import FilePath

MAX_TOKENS = 500
END_LABEL = "<end>"


@dataclass(frozen=True)
class Alignment:
    """`weights` has a row for each target word, which sums to 1 over the source words.

    Both lists of words close with "<end>".
    """

    source: list[str]
    target: list[str]
    weights: Tensor

    @classmethod
    def from_pieces(
        cls, source: Sequence[str], target: Sequence[str], weights: Tensor
    ) -> "Alignment":
        """Add up the pieces of each source word, and average those of each target word."""
        (source_words, columns), (target_words, rows) = _words(source), _words(target)
        merged = rows.T @ weights.float().cpu() @ columns / rows.sum(0)[:, None]
        return cls(source_words, target_words, merged)

    @property
    def translation(self) -> str:
        return join_words(self.target[:-1])

    def save_plot(self, path: FilePath) -> None:
        """Draw the heat map into a .png or .svg file."""
        pictures.save(lambda: plots.heat_map(self.source, self.target, self.weights.tolist()), path)


def _words(pieces: Sequence[str]) -> tuple[list[str], Tensor]:
    """Return the words, and a `(tokens, words)` matrix with a 1 for the word of each token."""
    words: list[str] = []
    owners = []
    for piece in [*pieces, WORD_START + END_LABEL]:
        starts_word = piece.startswith(WORD_START) and written(piece) != ZERO_WIDTH_SPACE
        if not words or (starts_word and words[-1]) or words[-1].endswith(ZERO_WIDTH_SPACE):
            words.append("")
        # Unknown words in a row are one token.
        words[-1] += written(piece)
        owners.append(len(words) - 1)
    return words, torch.nn.functional.one_hot(torch.tensor(owners)).float()
