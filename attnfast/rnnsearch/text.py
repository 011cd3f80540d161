"""Read text as people save it. Every file that a user gives the translator passes through here."""

import codecs
import csv
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from typing import cast

from attnfast.support.errors import InputError
from attnfast.support.saving import FilePath

Pair = tuple[str, str]

MAX_CHARACTERS = 50_000
_BLOCK_BYTES = 1 << 16
# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Byte order marks (also left inside files that were concatenated), zero-width spaces, soft
# hyphens and the end-of-file mark of DOS.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u00ad\x1a"))
_SPREADSHEET = re.compile(r'(?:(?:"(?:[^"]|""){0,50000}+"|[^"\t\n]*+)[\t\n])*+')


def clean(sentence: str) -> str:
    """Compose accents, and turn each run of white space or separators into one space."""
    return " ".join(unicodedata.normalize("NFC", sentence.translate(_INVISIBLE)).split())


def clean_sentence(sentence: str, name: str) -> str:
    """Check and clean a sentence that came from Python or the command line, not from a file."""
    if not isinstance(sentence, str):
        raise InputError(f"{name} must be a string, got {type(sentence).__name__}")
    _check_length(sentence, name)
    try:
        sentence.encode()
    except UnicodeError:
        raise InputError(f"{name} is not valid Unicode: {sentence!r:.60}") from None
    return clean(sentence)


def clean_pairs(pairs: Iterable[Pair], name: str) -> list[Pair]:
    cleaned = []
    for number, pair in enumerate(pairs):
        where = f"{name}[{number}]"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"{where} must be a (source, target) pair, got {pair!r:.60}")
        cleaned.append((clean_sentence(pair[0], where), clean_sentence(pair[1], where)))
    return cleaned


def _check_length(line: str, where: str) -> None:
    if len(line) > MAX_CHARACTERS:
        raise InputError(
            f"{where} is longer than the limit of {MAX_CHARACTERS:,} characters: "
            "put each sentence or paragraph on a line of its own"
        )


def read_lines(path: FilePath, encoding: str | None = None) -> list[str]:
    """Return a file's lines, cleaned. `encoding` is for files that are not Unicode."""
    return [clean(line) for line in raw_lines(path, encoding)]


def read_parallel(source: FilePath, target: FilePath, encoding: str | None = None) -> list[Pair]:
    """Pair the lines of two files. Empty lines keep their place, except at the end of a file."""
    sources, targets = read_lines(source, encoding), read_lines(target, encoding)
    if any(sources[len(targets) :]) or any(targets[len(sources) :]):
        raise InputError(
            f"{source} has {len(sources):,} lines but {target} has {len(targets):,}: "
            "each line needs its translation on the same line of the other file"
        )
    return list(zip(sources, targets, strict=False))


def read_pairs(path: FilePath, encoding: str | None = None) -> list[Pair]:
    """Read `source<TAB>target` lines; further columns are ignored, and a missing side is empty."""
    lines = [line.replace("\r", " ") + "\n" for line in raw_lines(path, encoding)]
    # A spreadsheet wraps each cell that holds a quote. Tatoeba writes quotes as they are.
    spreadsheet = _SPREADSHEET.fullmatch("".join(lines))
    cells = csv.reader(lines, "excel-tab") if spreadsheet else (line.split("\t") for line in lines)
    rows = [[clean(cell) for cell in row or [""]] for row in cells]
    paired = [row for row in rows if len(row) > 1 and any(row)]
    if not paired:
        raise InputError(f"{path} has no line with a tab: expected source<TAB>target on each line")
    # Tatoeba's own export puts an id before each sentence.
    if all(len(row) >= 4 and row[0].isdigit() and row[2].isdigit() for row in paired):
        rows = [row[1::2] or row for row in rows]
    return [(row[0], row[1] if len(row) > 1 else "") for row in rows]


def stream_lines(
    stream: io.BufferedReader, name: str, encoding: str | None = None
) -> Iterator[list[str]]:
    """Yield lists of the lines that have arrived, so that a pipe is answered without waiting.

    Only a line feed ends a line: form feeds and Unicode separators would shift the pairing.
    """
    count, unfinished = 0, ""
    for text in _decode(stream, name, encoding):
        *lines, unfinished = (unfinished + text).split("\n")
        lines = [line.rstrip("\r") for line in lines]
        for number, line in enumerate(lines, count + 1):
            _check_length(line, f"{name}, line {number}")
        count += len(lines)
        if count or "\r" not in unfinished:
            _check_length(unfinished.rstrip("\r"), f"{name}, line {count + 1}")
        if lines:
            yield lines
    if unfinished.translate(_INVISIBLE):
        # In a file without any line feed, carriage returns end the lines, as on old Macs.
        lines = [unfinished] if count else unfinished.removesuffix("\r").split("\r")
        for number, line in enumerate(lines, count + 1):
            _check_length(line, f"{name}, line {number}")
        yield lines


def raw_lines(path: FilePath, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines, decoded but not cleaned."""
    try:
        with open(path, "rb", buffering=_BLOCK_BYTES) as file:
            for block in stream_lines(cast(io.BufferedReader, file), str(path), encoding):
                yield from block
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _decode(stream: io.BufferedReader, name: str, encoding: str | None) -> Iterator[str]:
    try:
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=stream))
        encoding = _choose_encoding(stream.peek(_BLOCK_BYTES), encoding)
        decoder = codecs.getincrementaldecoder(encoding)()
        line = 1
        while True:
            block, state = stream.read1(_BLOCK_BYTES), decoder.getstate()
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError:
                decoder.setstate(state)
                text = _readable_start(decoder, block) + "\0"
            # No text holds NUL: it marks the undecodable byte above, or a binary file.
            readable, unreadable, _ = text.partition("\0")
            line += readable.count("\n")
            if unreadable:
                raise InputError(
                    f"{name}, line {line} is not {encoding} text: "
                    "name the file's encoding with --encoding, such as --encoding cp1252"
                )
            yield text
            if not block:
                return
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}") from None


def _readable_start(decoder: codecs.IncrementalDecoder, block: bytes) -> str:
    characters = []
    for byte in block:
        try:
            characters.append(decoder.decode(bytes([byte])))
        except UnicodeError:
            break
    return "".join(characters)


def _choose_encoding(head: bytes, requested: str | None) -> str:
    """Prefer what the file shows of itself, since one `--encoding` serves all of a run's files."""
    if requested is not None:
        try:
            "a".encode(requested)
        except (LookupError, UnicodeError):
            raise InputError(
                f"unknown encoding {requested!r}: expected a name such as cp1252 or shift_jis"
            ) from None
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if b"\0" in head:
        # In UTF-16 without a mark, every other byte of Latin text is zero.
        high, low = head[0::2].count(0), head[1::2].count(0)
        if requested is None and abs(high - low) > len(head) / 4:
            return "utf-16-be" if high > low else "utf-16-le"
    elif _starts_as_utf8(head):
        return "utf-8"
    return requested or "utf-8"


def _starts_as_utf8(head: bytes) -> bool:
    """Whether `head` holds characters beyond ASCII, and all of them are valid UTF-8."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeError:
        return False
