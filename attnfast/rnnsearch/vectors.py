"""Start embeddings from fastText's `.vec` files: a header, then a word and its numbers a line."""

import torch
from torch import Tensor, nn

from attnfast.rnnsearch.config import END
from attnfast.rnnsearch.text import clean, raw_lines
from attnfast.rnnsearch.vocabulary import WORD_START, Vocabulary
from attnfast.support.errors import InputError
from attnfast.support.saving import FilePath


def vector_size(path: FilePath) -> int:
    header = next(raw_lines(path), "")
    fields = clean(header).split()
    if len(fields) != 2 or not all(field.isdecimal() for field in fields):
        raise InputError(
            f"{path} is not a fastText .vec file: expected the numbers of words and of dimensions "
            f"on its first line, got {header[:40]!r}"
        )
    return int(fields[1])


def load_vectors(table: nn.Embedding, vocabulary: Vocabulary, path: FilePath) -> str:
    """Copy in the vector of each word, or else of its lower case; say how many were found."""
    if (size := vector_size(path)) != table.embedding_dim:
        raise InputError(
            f"{path} has vectors of size {size}, but the embedding size is {table.embedding_dim}"
        )
    tokens = range(END + 1, len(vocabulary))
    words = [piece.removeprefix(WORD_START) for piece in vocabulary.pieces(tokens)]
    vectors = _read(path, {*words, *map(str.lower, words)}, size)
    matched = {
        token: vector
        for token, word in zip(tokens, words, strict=True)
        if (vector := vectors.get(word, vectors.get(word.lower()))) is not None
    }
    if not matched:
        raise InputError(f"{path} has a vector for none of the text's words: is it their language?")
    rows = torch.stack(list(matched.values()))
    # One factor for all keeps their geometry, and gives them the scale of the rows left random.
    rows /= rows.square().sum(1).mean().sqrt().clamp(min=1e-12)
    table.weight.detach()[list(matched)] = rows.to(table.weight)
    return f"{path}: vectors for {len(matched):,} of {len(words):,} words"


def _read(path: FilePath, wanted: set[str], size: int) -> dict[str, Tensor]:
    """Parse only the wanted words' numbers: the published files have two million lines."""
    lines = enumerate(raw_lines(path), 1)
    next(lines)
    vectors: dict[str, Tensor] = {}
    for number, line in lines:
        word, _, numbers = line.partition(" ")
        if (word := clean(word)) not in wanted or word in vectors:
            continue
        try:
            vector = torch.tensor([float(text) for text in numbers.split()])
        except ValueError:
            vector = torch.empty(0)
        if len(vector) != size or not vector.isfinite().all():
            raise InputError(f"{path}, line {number}: expected a word and {size} finite numbers")
        vectors[word] = vector
    return vectors
