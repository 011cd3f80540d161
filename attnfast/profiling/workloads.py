"""Batches of sources to decode: random ones of a given length, or those of a text."""

from collections.abc import Sequence

import torch

from attnfast.rnnsearch.config import END
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.support.errors import InputError

Batch = list[list[int]]

_MOST_BATCHES = 6


def random_batch(length: int, size: int, vocabulary: int) -> Batch:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(END + 1, vocabulary, (size, length), generator=generator).tolist()


def text_batches(lines: Sequence[str], size: int, vocabulary: Vocabulary) -> list[Batch]:
    """Batches of lines of like length, spread evenly from the shortest to the longest."""
    sources = sorted((s for s in map(vocabulary.encode, lines) if len(s) > 1), key=len)
    if not sources:
        raise InputError("the text has no words to decode")
    count = min(_MOST_BATCHES, -(-len(sources) // size))
    last = max(len(sources) - size, 0)
    starts = (last * number // max(count - 1, 1) for number in range(count))
    return [sources[start : start + size] for start in starts]
