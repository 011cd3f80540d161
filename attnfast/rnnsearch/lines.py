"""Bytes to lines. Every file that a user gives the translator passes through here."""

import codecs
import gzip
import io
import itertools
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

from attnfast.support.errors import InputError, argument
from attnfast.support.saving import FilePath

MAX_CHARACTERS = 50_000
_MARKS = "\ufeff\x1a"  # of the byte order, and of the end of a DOS file
# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# No text holds NUL, so it can mark an undecodable byte until its line's number is known.
codecs.register_error("attnfast-nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


class _NotText(InputError):
    pass


def check_length(line: str, where: str) -> None:
    if len(line) > MAX_CHARACTERS:
        raise InputError(
            f"{where} is longer than the limit of {MAX_CHARACTERS:,} characters: "
            "put each sentence or paragraph on a line of its own"
        )


def file_lines(path: FilePath, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines, decoded but not cleaned."""
    try:
        with open(path, "rb") as file:
            if encoding is None or file.seekable():
                yield from stream_lines(file, str(path), encoding)
                return
            with tempfile.TemporaryFile() as copy:  # choosing the encoding takes a pass of its own
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                yield from stream_lines(copy, str(path), encoding)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def stream_lines(stream: Any, name: str, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of a buffered binary stream, each as soon as it has arrived."""
    can_go_back = stream.seekable()  # a GzipFile says so even of a pipe
    try:
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
        yield from _lines(stream, name, _choose_encoding(stream, name, encoding, can_go_back))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}") from None


def _choose_encoding(stream: Any, name: str, requested: str | None, can_go_back: bool) -> str:
    """Prefer what the file shows of itself, since one encoding serves all of a run's files."""
    try:
        is_utf32 = b"\0\0\0" in "a".encode(requested or "utf-8")
    except (LookupError, UnicodeError):
        raise InputError(
            f"unknown encoding {requested!r}: expected a name such as cp1252 or shift_jis"
        ) from None
    head = stream.peek(4096)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # In UTF-16 without a mark, every other byte of Latin text is zero.
    high, low = head[0::2].count(0), head[1::2].count(0)
    if abs(high - low) > len(head) / 4 and not is_utf32:
        return "utf-16-be" if high > low else "utf-16-le"
    if requested is None:
        return "utf-8"
    whole = stream if can_go_back else io.BytesIO(head.rpartition(b"\n")[0])
    start = whole.tell()
    try:
        is_utf8 = sum(not line.isascii() for line in _lines(whole, name, "utf-8")) > 0
    except _NotText:
        is_utf8 = False
    whole.seek(start)
    return "utf-8" if is_utf8 else requested


def _lines(stream: Any, name: str, encoding: str) -> Iterator[str]:
    text = io.TextIOWrapper(stream, encoding, "attnfast-nul", newline="")
    number, line = 1, ""
    try:
        # A piece ends at CR, LF or CRLF, and never at a form feed or a Unicode separator.
        pieces = iter(lambda: text.readline(MAX_CHARACTERS + 2), "")
        start, ends = _line_ends(pieces)
        for piece in itertools.chain(start, pieces):
            line += piece
            if "\0" in piece:
                raise UnicodeError
            if len(line) > MAX_CHARACTERS:
                check_length(line.removesuffix("\n").removesuffix("\r"), f"{name}, line {number}")
            if piece.endswith(ends):
                yield line.rstrip("\r\n")
                number, line = number + 1, ""
        if line.strip(_MARKS):
            yield line
    except UnicodeError:
        raise _NotText(
            f"{name}, line {number} is not {encoding} text: name the file's encoding "
            f"with {argument('encoding')}, such as cp1252 or utf-16-le"
        ) from None
    finally:
        if not stream.closed:
            text.detach()  # or it would close the caller's stream


def _line_ends(pieces: Iterator[str]) -> tuple[list[str], tuple[str, ...]]:
    """Return the pieces that it took to see what ends a line, and those ends.

    Corpora hold stray CRs, which would shift the pairing. So a CR ends a line only where no LF
    comes between the first lines; an editor may have added one at the very end.
    """
    start: list[str] = []
    size, after_line_feed, text_after_return = 0, False, False
    for piece in pieces:
        if piece.strip().strip(_MARKS):
            if after_line_feed:
                return [*start, piece], ("\n",)
            text_after_return = bool(start)
        start.append(piece)
        size += len(piece)
        after_line_feed |= piece.endswith("\n")
        if after_line_feed and not text_after_return:
            return start, ("\n",)  # no text follows a CR, so a pipe need not wait for more
        if size > MAX_CHARACTERS + 2:
            break
    return start, ("\n", "\r")
