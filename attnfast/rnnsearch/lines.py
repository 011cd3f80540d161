"""Bytes to lines. Every file that a user gives the translator passes through here."""

import codecs
import importlib
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from typing import Any

from attnfast.support import lfs
from attnfast.support.errors import InputError, argument, notify
from attnfast.support.extras import require
from attnfast.support.saving import FilePath

MAX_CHARACTERS = 50_000
UNDECODABLE = "\udc80"  # stands for bytes that are not text, until their line's number is known
codecs.register_error("attnfast", lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]

_MARKS = "\ufeff\x1a"  # of the byte order, and of the end of a DOS file
_LONGEST = MAX_CHARACTERS + len("\ufeff\r\n")
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb"(?s).{257}ustar(\0|  \0)",
}
_FASTTEXT_MODEL = b"\xba\x16\x4f\x2f"
# Imported on use, since Python can be built without the last two.
_DECOMPRESSORS = {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}


def check_length(line: str, where: str) -> None:
    if len(line) > MAX_CHARACTERS:
        raise InputError(
            f"{where} is longer than the limit of {MAX_CHARACTERS:,} characters: "
            "put each sentence or paragraph on a line of its own"
        )


def undecodable(where: str, encoding: str, option: str) -> InputError:
    return InputError(
        f"{where} is not {encoding} text: name the file's encoding with {argument(option)}, "
        f"such as cp1252 or utf-16-le{_or_for_all_files(option)}"
    )


def report_returns(where: str) -> None:
    notify(
        f"{where} holds a carriage return (CR). Among line feeds, each is read as a space: if they "
        "end lines, save the text with one kind of line end"
    )


def open_file(path: FilePath) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def file_lines(path: FilePath, encoding: str | None = None, **options: Any) -> Iterator[str]:
    """Yield a file's lines, decoded but not cleaned. The options are those of `stream_lines`."""
    with open_file(path) as file:
        yield from stream_lines(file, str(path), encoding, **options)


def stream_lines(
    stream: Any,
    name: str,
    encoding: str | None = None,
    *,
    option: str = "encoding",
    strict: bool = True,
    reports_returns: bool = True,
    interactive: bool = False,
) -> Iterator[str]:
    """Yield the lines of a buffered binary stream.

    Args:
        option: the argument that an error names for setting the encoding.
        strict: refuse a line with UNDECODABLE in it, or with a NUL past the first line.
        reports_returns: warn of the first CR that stands between a line's words.
        interactive: never read past a line feed before its line has been yielded.
    """
    encoding = _codec_name(encoding)
    kind = None
    damage: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error)
    try:
        if (kind := _format_of(stream)) in _DECOMPRESSORS:
            module = importlib.import_module(_DECOMPRESSORS[kind])
            stream, damage = module.open(stream), (*damage, getattr(module, "LZMAError", OSError))
        _check_is_text(stream, name)
        text = _decode(stream, encoding)
        try:
            for number, line in enumerate(_split(text, interactive), 1):
                if "\0" in line and (strict or number == 1 or len(line) > MAX_CHARACTERS):
                    raise has_nul(name, number, option)
                if strict and UNDECODABLE in line:
                    raise undecodable(f"{name}, line {number}", text.encoding, option)
                if len(line) > MAX_CHARACTERS:
                    check_length(line, f"{name}, line {number}")
                if reports_returns and "\r" in line and "\r" in line.strip():
                    report_returns(f"{name}, line {number}")
                    reports_returns = False
                yield line
        finally:
            if not stream.closed:
                text.detach()  # or it would close the caller's stream
    except UnicodeError:  # from a codec that takes no error handler
        raise undecodable(name, encoding, option) from None
    except damage as error:
        if kind is None or (isinstance(error, OSError) and error.errno):
            raise
        raise InputError(f"{name} is a damaged {kind} file: {error}") from None


def _format_of(stream: Any) -> str | None:
    head = stream.peek(512)
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, head)), None)


def _check_is_text(stream: Any, name: str) -> None:
    if archive := _format_of(stream):
        raise InputError(
            f"{name} is a {archive} archive, not text: unpack it"
            + ", or save a spreadsheet as CSV" * (archive == "zip")
        )
    start = stream.peek(512)
    lfs.check_start(start, name)
    if start.startswith(_FASTTEXT_MODEL):
        raise InputError(f"{name} is a binary fastText model, not text: take its .vec file")


def _codec_name(encoding: str | None) -> str:
    """Names are Python's: the web's are fewer, and some mean another encoding."""
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"unknown encoding {encoding!r}: expected a name such as cp1252 or shift_jis"
        ) from None
    name = codecs.lookup(encoding or "utf-8").name
    return "utf-16-le" if name == "utf-16" else name  # Python's own insists on a mark


def _decode(stream: Any, encoding: str) -> io.TextIOWrapper:
    """By the byte order mark if there is one, and else by `encoding`."""
    webencodings = require("webencodings")
    if not encoding.startswith("utf-32"):  # whose mark the web takes for that of UTF-16
        named = webencodings.Encoding(encoding, codecs.lookup(encoding))
        encoding = webencodings.decode(stream.peek(3)[:3], named, "ignore")[1].name
    return io.TextIOWrapper(stream, encoding, "attnfast", newline="\n")


def _split(text: io.TextIOWrapper, interactive: bool) -> Iterator[str]:
    """Split at line feeds, and never at a form feed or a Unicode separator.

    Corpora hold stray CRs, which would shift the pairing. So a CR ends a line only in a text that
    has no LF between its first lines; an editor may have added one at the very end.
    """
    pieces = iter(lambda: text.readline(_LONGEST), "")
    start = next(pieces, "").removeprefix("\ufeff")
    splits_at_returns = not start.endswith("\n")
    if not (splits_at_returns or interactive) and "\r" in start.rstrip():
        following = text.read(_LONGEST)
        splits_at_returns = not following.strip().strip(_MARKS)
        start += following
    split = re.compile("\n|\r(?=[^\n])" if splits_at_returns else "\n").split
    rest = ""
    for piece in itertools.chain([start], pieces):
        *lines, rest = split(rest + piece)
        for line in lines:
            yield line.rstrip("\r")
        if len(rest) > _LONGEST:
            yield rest  # to be refused before any more is read
    if rest.strip(_MARKS):
        yield rest.rstrip("\r")


def has_nul(name: str, number: int, option: str) -> InputError:
    message = f"{name}, line {number} has a NUL byte, so the file is binary or damaged"
    if number <= 2:  # in a wide encoding, the first line feed has one
        message += (
            f", or is UTF-16 without a byte order mark, or UTF-32: those need {argument(option)}, "
            f"such as utf-16-le, utf-16-be or utf-32{_or_for_all_files(option)}"
        )
    return InputError(message)


def _or_for_all_files(option: str) -> str:
    return "" if option == "encoding" else f" ({argument('encoding')} names it for all files)"
