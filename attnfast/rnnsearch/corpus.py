"""Pairs of sentences that remember where in their files they stood."""

from collections.abc import Iterable, Sequence
from typing import Any

Pair = tuple[str, str]


class Corpus(list[Pair]):
    """A list of pairs whose messages can name a file and a line."""

    def __init__(self, pairs: Iterable[Pair] = ()) -> None:
        super().__init__(pairs)
        self.files: list[tuple[str, Sequence[int]]] = []  # each one's name, and its pairs' lines
        self.headers: dict[int, Pair] = {}  # those left out, by their index in `with_headers`

    @classmethod
    def joined(cls, corpora: Sequence["Corpus"]) -> "Corpus":
        if len(corpora) == 1:
            return corpora[0]
        whole = cls(pair for corpus in corpora for pair in corpus)
        whole.files = [file for corpus in corpora for file in corpus.files]
        return whole

    @classmethod
    def like(cls, origin: object, pairs: Iterable[Pair]) -> "Corpus":
        """A corpus of `pairs`, with the files and headers of `origin` if that has any."""
        corpus = cls(pairs)
        if isinstance(origin, Corpus):
            corpus.files, corpus.headers = origin.files, origin.headers
        return corpus

    def place(self, index: int) -> str:
        """Where a pair stood, such as "line 7", or "line 7 of b.tsv" among several files."""
        within = index
        for name, lines in self.files:
            if within < len(lines):
                return f"line {lines[within]}" + f" of {name}" * (len(self.files) > 1)
            within -= len(lines)
        return f"line {index + 1}"

    def with_headers(self) -> "Corpus":
        """The corpus as version 0.2.0 read it, and as that version's checkpoints describe it."""
        corpus = Corpus(self)
        for index, header in self.headers.items():
            corpus.insert(index, header)
        return corpus

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # so that a pickled corpus opens without attnfast
