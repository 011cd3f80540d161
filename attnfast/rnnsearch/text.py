"""Clean sentences, from Python or from files with one on each line."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from attnfast.rnnsearch.corpus import Corpus, Pair
from attnfast.rnnsearch.lines import check_length, file_lines
from attnfast.support.errors import InputError
from attnfast.support.saving import FilePath

ZERO_WIDTH_SPACE = "\u200b"  # between the words of Lao, Khmer and Burmese
# Byte order marks (also left inside files that were concatenated), soft hyphens and the
# end-of-file mark of DOS.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u00ad\x1a"))
_WORD_BREAK = re.compile(rf"[\s{ZERO_WIDTH_SPACE}]+")


class _Cleaned(str):
    """A file's sentence that cleaning has changed. A reference is scored as it was saved."""

    saved: str

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # so that a pickled corpus opens without attnfast


def clean(sentence: str) -> str:
    """Compose accents, and leave one space, or one of zero width, between words."""
    sentence = unicodedata.normalize("NFC", sentence.translate(_INVISIBLE))
    if ZERO_WIDTH_SPACE in sentence:
        sentence = _WORD_BREAK.sub(
            lambda run: " " if run[0].strip(ZERO_WIDTH_SPACE) else ZERO_WIDTH_SPACE, sentence
        ).strip(ZERO_WIDTH_SPACE)
    return " ".join(sentence.split())


def count_words(sentence: str) -> int:
    return len(sentence.replace(ZERO_WIDTH_SPACE, " ").split())


def without_zero_width_spaces(sentence: str) -> str:
    if ZERO_WIDTH_SPACE not in sentence:
        return sentence
    return clean(sentence.replace(ZERO_WIDTH_SPACE, ""))


def clean_saved(saved: str) -> str:
    """Clean a sentence of a file so that `as_saved` can give it back."""
    if (cleaned := clean(saved)) == saved:
        return saved
    sentence = _Cleaned(cleaned)
    sentence.saved = saved
    return sentence


def as_saved(sentence: str) -> str:
    return sentence.saved if isinstance(sentence, _Cleaned) else sentence


def clean_sentence(sentence: str, name: str) -> str:
    """Check and clean a sentence that came from Python or the command line, not from a file."""
    if not isinstance(sentence, str):
        raise InputError(f"{name} must be a string, got {type(sentence).__name__}")
    check_length(sentence, name)
    try:
        sentence.encode()
    except UnicodeError:
        raise InputError(f"{name} is not valid Unicode: {sentence!r:.60}") from None
    return clean(sentence)


def clean_pairs(pairs: Iterable[Pair], name: str) -> Corpus:
    cleaned = Corpus.like(pairs, [])
    for number, pair in enumerate(pairs):
        where = f"{name}[{number}]"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"{where} must be a (source, target) pair, got {pair!r:.60}")
        cleaned.append((clean_sentence(pair[0], where), clean_sentence(pair[1], where)))
    return cleaned


def read_lines(path: FilePath, encoding: str | None = None) -> list[str]:
    """Return a file's lines, cleaned. Without a byte order mark it is in `encoding`, or UTF-8."""
    return list(map(clean_saved, file_lines(path, encoding)))


def read_parallel(
    source: FilePath,
    target: FilePath,
    encoding: str | None = None,
    *,
    source_encoding: str | None = None,
    target_encoding: str | None = None,
) -> Corpus:
    """Pair the lines of two files in a list. Empty lines keep their place, except at a file's end.

    `encoding` is for a side that is given none of its own.
    """
    (corpus,) = read_translations(
        source, [target], source_encoding or encoding, target_encoding or encoding
    )
    return corpus


def read_translations(
    source: FilePath,
    targets: Iterable[FilePath],
    source_encoding: str | None,
    target_encoding: str | None,
) -> list[Corpus]:
    """Pair the lines of one file with those of each target. It is read once, as a pipe must be."""

    def read(path: FilePath, encoding: str | None, option: str) -> list[str]:
        return list(map(clean_saved, file_lines(path, encoding, option=option)))

    corpora, sources = [], read(source, source_encoding, "source_encoding")
    for target in targets:
        lines = read(target, target_encoding, "target_encoding")
        if any(sources[len(lines) :]) or any(lines[len(sources) :]):
            raise InputError(
                f"{source} has {len(sources):,} lines but {target} has {len(lines):,}: "
                "each line needs its translation on the same line of the other file"
            )
        corpora.append(corpus := Corpus(zip(sources, lines, strict=False)))
        corpus.files.append((str(target), range(1, len(corpus) + 1)))
    return corpora
