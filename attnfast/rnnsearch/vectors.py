"""Start embeddings from fastText's `.vec` files: a header, then a word and its numbers a line."""

import re

import torch
from torch import Tensor, nn

from attnfast.rnnsearch.config import END
from attnfast.rnnsearch.lines import file_lines
from attnfast.rnnsearch.text import clean
from attnfast.rnnsearch.vocabulary import Vocabulary, written
from attnfast.support.errors import InputError
from attnfast.support.saving import FilePath

# A spreadsheet saves the fields with tabs between them, and wraps a word that holds a quote.
_ENTRY = re.compile(r'"(?P<wrapped>(?:[^"\t]|"")*)"\t|(?P<word>[^ \t]*)')


class VectorFile:
    """An open file whose header has been read. It is read once, because it may be a pipe."""

    def __init__(self, path: FilePath, encoding: str | None = None) -> None:
        self.path = path
        self._lines = enumerate(file_lines(path, encoding), 1)
        self._vectors: dict[str, Tensor] = {}
        header = next((clean(line) for _, line in self._lines if clean(line)), "")
        fields = header.split()
        if len(fields) != 2 or not all(field.isdecimal() and len(field) < 19 for field in fields):
            raise InputError(
                f"{path} is not a fastText .vec file: expected the numbers of words and of "
                f"dimensions on its first line, got {header[:40]!r}"
            )
        self.size = int(fields[1])

    def check_size(self, embedding: int) -> None:
        if self.size != embedding:
            raise InputError(
                f"{self.path} has vectors of size {self.size}, "
                f"but the embedding size is {embedding}"
            )

    def read(self, vocabularies: list[Vocabulary]) -> None:
        """Parse only their words' numbers: the published files have two million lines."""
        words = [word for vocabulary in vocabularies for word in _words(vocabulary).values()]
        wanted = {*words, *map(str.lower, words)}
        for number, line in self._lines:
            entry = _ENTRY.match(line)
            assert entry
            spelled = entry["word"] or (entry["wrapped"] or "").replace('""', '"')
            word = clean(spelled)
            if word not in wanted or word in self._vectors:
                continue
            fields = line[entry.end() :].split()
            if spelled.split() != [spelled] or len(fields) > self.size:
                continue  # its word holds a space, as no word of a vocabulary does
            try:
                vector = torch.tensor([float(field) for field in fields])
            except ValueError:
                vector = torch.empty(0)
            if len(vector) != self.size or not vector.isfinite().all():
                raise InputError(
                    f"{self.path}, line {number}: expected a word and {self.size} finite numbers"
                )
            self._vectors[word] = vector

    def copy_into(self, table: nn.Embedding, vocabulary: Vocabulary) -> str:
        """Copy in the vector of each word, or else of its lower case; say how many were found."""
        words, vectors = _words(vocabulary), self._vectors
        matched = {
            token: vector
            for token, word in words.items()
            if (vector := vectors.get(word, vectors.get(word.lower()))) is not None
        }
        if not matched:
            raise InputError(
                f"{self.path} has a vector of {self.size} numbers for none of the text's words: "
                "is it their language?"
            )
        rows = torch.stack(list(matched.values()))
        # One factor for all keeps their geometry, and gives them the scale of the rows left random.
        rows /= rows.square().sum(1).mean().sqrt().clamp(min=1e-12)
        table.weight.detach()[list(matched)] = rows.to(table.weight)
        return f"{self.path}: vectors for {len(matched):,} of {len(words):,} words"


Vectors = FilePath | VectorFile | None


def open_vectors(source: Vectors, target: Vectors, encoding: str | None) -> list[VectorFile | None]:
    """A file that serves both sides is opened once."""
    opened = {
        given: given if isinstance(given, VectorFile) else VectorFile(given, encoding)
        for given in dict.fromkeys((source, target))
        if given
    }
    return [opened[given] if given else None for given in (source, target)]


def _words(vocabulary: Vocabulary) -> dict[int, str]:
    tokens = range(END + 1, len(vocabulary))
    return dict(zip(tokens, map(written, vocabulary.pieces(tokens)), strict=True))
