"""Clean sentences, and pairs of them, from Python or from files as people save them."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from attnfast.rnnsearch.lines import check_length, file_lines
from attnfast.support.errors import InputError
from attnfast.support.saving import FilePath

Pair = tuple[str, str]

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
    check_length(sentence, name)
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


def read_lines(path: FilePath, encoding: str | None = None) -> list[str]:
    """Return a file's lines, cleaned. `encoding` is for files that are not Unicode."""
    return [clean(line) for line in file_lines(path, encoding)]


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
    lines = []
    for number, line in enumerate(file_lines(path, encoding), 1):
        if sum("\t" in part for part in line.split("\r")) > 1:
            raise InputError(
                f"{path}, line {number} has tabs on both sides of a carriage return, so it may "
                "hold several pairs: save the file with one kind of line end"
            )
        lines.append(line.replace("\r", " ") + "\n")
    cells = _spreadsheet_rows(lines) or (line.split("\t") for line in lines)
    rows = [tuple(map(clean, row or [""])) for row in cells]
    paired = [row for row in rows if len(row) > 1 and any(row)]
    if not paired:
        raise InputError(f"{path} has no line with a tab: expected source<TAB>target on each line")
    # Tatoeba's own export puts an id before each sentence.
    if all(len(row) >= 4 and row[0].isdigit() and row[2].isdigit() for row in paired):
        rows = [row[1::2] or row for row in rows]
    return [(row[0], row[1] if len(row) > 1 else "") for row in rows]


def _spreadsheet_rows(lines: list[str]) -> list[tuple[str, ...]] | None:
    """A spreadsheet wraps each cell that holds a quote, where Tatoeba writes quotes as they are.

    Two such quotes can look like a wrapped cell that takes in tabs or further pairs. That shows in
    a row with another number of cells than usual, or in a cell with both a tab and a line end.
    """
    text = "".join(lines)
    if '"' not in text or not _SPREADSHEET.fullmatch(text):
        return None
    reader = csv.reader(lines, "excel-tab")
    rows, start = [], 0
    usual_widths: Counter[int] = Counter()
    doubtful_widths = set()
    for row in reader:
        if any("\t" in cell and "\n" in cell for cell in row):
            return None
        tabbed_lines = sum("\t" in line for line in lines[start : reader.line_num])
        if tabbed_lines > 1 or any("\t" in cell for cell in row):
            doubtful_widths.add(len(row))
        elif tabbed_lines:
            usual_widths[len(row)] += 1
        rows.append(tuple(row))
        start = reader.line_num
    usual = max(usual_widths, key=usual_widths.__getitem__, default=2)
    return rows if doubtful_widths <= {usual} else None
