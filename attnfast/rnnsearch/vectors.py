"""Start embeddings from files of a word and its numbers a line: fastText's and GloVe's."""

import itertools
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from attnfast.rnnsearch.config import END
from attnfast.rnnsearch.lines import UNDECODABLE, file_lines, has_nul, undecodable
from attnfast.rnnsearch.text import clean
from attnfast.rnnsearch.vocabulary import Vocabulary, written
from attnfast.support.errors import InputError, argument
from attnfast.support.saving import FilePath

# A spreadsheet saves the fields with tabs between them, and wraps a word that holds a quote.
_ENTRY = re.compile(r'"(?P<wrapped>(?:[^"\t]|"")*)"\t|(?P<word>[^ \t]*)')
_BLANK = " \t\r\ufeff\x1a"
_BINARY = re.compile(rf"[\0-\x08{UNDECODABLE}]")


class VectorFile:
    """An open file whose first line has been read. It is read once, because it may be a pipe."""

    def __init__(
        self, path: FilePath, encoding: str | None = None, option: str = "encoding"
    ) -> None:
        """An error names `option` for setting the encoding."""
        self.path, self._encoding, self._option = path, encoding or "utf-8", option
        self._vectors: dict[str, Tensor] = {}
        self._cut_lines: list[int] = []
        every = file_lines(path, encoding, option=option, strict=False, reports_returns=False)
        lines = (x for x in enumerate(every, 1) if x[1].strip(_BLANK))
        number, first = next(lines, (0, ""))
        fields = clean(first).split()
        if len(fields) == 2 and all(field.isdecimal() and len(field) < 19 for field in fields):
            self._promised, self.size = map(int, fields)
            start = list(itertools.islice(lines, 3))
            self._check_not_binary([line for _, line in start])
            self._lines: Iterator[tuple[int, str]] = itertools.chain(start, lines)
            return
        self._promised, self.size = 0, len(_numbers(fields[1:]))  # GloVe's files have no header
        self._lines = itertools.chain([(number, first)], lines)
        if not self.size:
            raise InputError(
                f"{path} is not a fastText or GloVe file: expected the numbers of words and of "
                f"dimensions on its first line, or a word and its vector, got {first[:40]!r}"
            )

    def _check_not_binary(self, lines: list[str]) -> None:
        """Word2vec's binary format has the same first line as its text format."""
        has_numbers = any(_numbers(line.split()[1:][-self.size :]) for line in lines)
        if not has_numbers and _BINARY.search("".join(lines)):
            raise InputError(
                f"{self.path} is in word2vec's binary format, not text: convert it, as with "
                "gensim's save_word2vec_format(path, binary=False)"
            )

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
        count, number, line = 0, 0, ""
        for number, line in self._lines:
            count += 1
            if "\0" in line:
                raise has_nul(str(self.path), number, self._option)
            entry = _ENTRY.match(line)
            assert entry
            spelled = entry["word"] or (entry["wrapped"] or "").replace('""', '"')
            if UNDECODABLE in line:
                # Tools that count bytes cut words. Any other such byte shows another encoding.
                if UNDECODABLE in spelled.strip(UNDECODABLE) + line[entry.end() :]:
                    raise undecodable(f"{self.path}, line {number}", self._encoding, self._option)
                self._cut_lines.append(number)
                continue
            word = clean(spelled)
            if word not in wanted or word in self._vectors:
                continue
            fields = line[entry.end() :].split()
            if spelled.split() != [spelled] or len(fields) > self.size:
                continue  # its word holds a space, as no word of a vocabulary does
            vector = torch.tensor(_numbers(fields))
            if len(vector) != self.size or not vector.isfinite().all():
                is_short = len(fields) < self.size or count < self._promised
                if is_short and next(self._lines, None) is None:
                    break  # the file ends within this line
                raise InputError(
                    f"{self.path}, line {number}: expected a word and {self.size} finite numbers"
                )
            self._vectors[word] = vector
        if count < self._promised:
            raise InputError(
                f"{self.path} is cut short: it has {count:,} of the {self._promised:,} words that "
                "its first line promises. Fetch it again or, if you cut it, delete that line"
            )
        if count and len(line.split()) < self.size + (not line[0].isspace()):
            raise InputError(
                f"{self.path} is cut short in line {number}, which lacks some of its {self.size} "
                "numbers. Fetch it again, or delete that line"
            )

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
                f"is it their language?{self._skipped()}"
            )
        rows = torch.stack(list(matched.values()))
        # One factor for all keeps their geometry, and gives them the scale of the rows left random.
        rows /= rows.square().sum(1).mean().sqrt().clamp(min=1e-12)
        table.weight.detach()[list(matched)] = rows.to(table.weight)
        return f"{self.path}: vectors for {len(matched):,} of {len(words):,} words{self._skipped()}"

    def _skipped(self) -> str:
        if not self._cut_lines:
            return ""
        return (
            f" (skipped {len(self._cut_lines):,} with a cut character, first at line "
            f"{self._cut_lines[0]}; a file that is not {self._encoding} needs "
            f"{argument(self._option)})"
        )


Vectors = FilePath | VectorFile | None


def open_vectors(
    source: Vectors, target: Vectors, encoding: str | None, option: str = "encoding"
) -> list[VectorFile | None]:
    """A file that serves both sides is opened once."""
    opened = {
        given: given if isinstance(given, VectorFile) else VectorFile(given, encoding, option)
        for given in dict.fromkeys((source, target))
        if given
    }
    return [opened[given] if given else None for given in (source, target)]


def _numbers(fields: list[str]) -> list[float]:
    """Empty unless all are numbers."""
    try:
        return [float(field) for field in fields]
    except ValueError:
        return []


def _words(vocabulary: Vocabulary) -> dict[int, str]:
    tokens = range(END + 1, len(vocabulary))
    return dict(zip(tokens, map(written, vocabulary.pieces(tokens)), strict=True))
