"""The translator's runs for a profile, on random sources of a given length or on a text's."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attnfast.backends import use_backend
from attnfast.decoding.generation import generate
from attnfast.rnnsearch import RNNsearch
from attnfast.rnnsearch.config import END
from attnfast.rnnsearch.search import decoder_of
from attnfast.rnnsearch.search_options import TOKENS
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


@dataclass
class Translating:
    """A run of `steps` tokens, as they would be in a translation that is as long as its source.

    So it encodes that many tokens, and attends to whole sources, which are encoded beforehand.
    """

    model: RNNsearch
    sources: Batch
    beam: int
    steps: int
    backend: str
    cuda_graph: bool | None = None
    most_bytes: float = float("inf")
    _decoder: Any = None

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        """Encode the sources, for the runs in this block."""
        if self.bytes_needed() > self.most_bytes:
            raise MemoryError
        with torch.inference_mode(), use_backend(self.backend):
            self._decoder = decoder_of(self.model, self.sources)
        try:
            yield
        finally:
            self._decoder = None

    @torch.inference_mode()
    def __call__(self) -> None:
        longest = max(map(len, self.sources))
        whole, rest = divmod(self.steps, longest)
        for length in filter(None, [longest] * whole + [rest]):
            decoder_of(self.model, [x[:length] for x in self.sources])
        lengths: Any = {"min_length": self.steps - 1, "max_length": self.steps - 1}
        step, state, output = self._decoder
        generate(
            step, state, output, beam=self.beam, cuda_graph=self.cuda_graph, **lengths, **TOKENS
        )

    def bytes_needed(self) -> int:
        """A generous estimate of the peak."""
        config = self.model.config
        # In states per source token: eager attention holds a sum and its tanh for every beam.
        builds_sums = self.backend == "reference" and config.attention in ("additive", "concat")
        states = 16 + 3 * self.beam * builds_sums
        state_bytes = config.hidden * next(self.model.parameters()).element_size()
        return len(self.sources) * max(map(len, self.sources)) * states * state_bytes
