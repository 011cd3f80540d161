"""Pairs of sentences from a tab-separated file."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from attnfast.rnnsearch.lines import file_lines
from attnfast.rnnsearch.text import Pair, clean_saved
from attnfast.support.errors import InputError, argument
from attnfast.support.saving import FilePath

Rows = dict[int, list[str]]  # the cells of each row, by the line that it starts on

_SPREADSHEET = re.compile(r'(?:(?:"(?:[^"]|""){0,50000}+"|[^"\t\n]*+)[\t\n])*+')
_LETTER = re.compile(r"[^\W\d_]")
_ID = re.compile(r"(?=.*(\d|_|://))[!-~]+")  # such as doc7-s12, 1e-05, a hash or an address
_LABEL = re.compile(r"[A-Za-z][!-~]*(?<![.!?])")  # such as en, pt-BR or news


def read_pairs(
    path: FilePath, encoding: str | None = None, *, columns: Sequence[int] | None = None
) -> list[Pair]:
    """Read `source<TAB>target` lines. A missing side is empty.

    Args:
        columns: those of the source and the target, counted from 1. It is needed unless they are
            plainly the first two, or each follows an id as in Tatoeba's export.
    """
    if columns is not None:
        _check_columns(columns)
    rows = _read_rows(path, encoding)
    paired = {line: row for line, row in rows.items() if len(row) > 1 and any(row)}
    if not paired:
        raise InputError(
            f"{path} has no line with a tab: expected source<TAB>target on each line, "
            "and not commas or semicolons between them"
        )
    width = _width(paired, path)
    source, target = columns or _text_columns(list(paired.values()), width, path)
    if max(source, target) > width:
        raise InputError(
            f"{argument('columns')} asks for column {max(source, target)}, but {path} has {width}"
        )
    return [
        (_cell(x, source), _cell(x, target)) if x[1:] else (_cell(x, 1), "") for x in rows.values()
    ]


def _check_columns(columns: Sequence[int]) -> None:
    if not (
        isinstance(columns, tuple | list)
        and all(type(column) is int and column > 0 for column in columns)
        and len(columns) == len(set(columns)) == 2
    ):
        raise InputError(
            f"{argument('columns')} must be two different numbers from 1 up, got {columns!r:.60}"
        )


def _cell(row: list[str], column: int) -> str:
    return row[column - 1] if column <= len(row) else ""


def _read_rows(path: FilePath, encoding: str | None) -> Rows:
    lines = []
    for number, line in enumerate(file_lines(path, encoding), 1):
        if sum("\t" in part for part in line.split("\r")) > 1:
            raise InputError(
                f"{path}, line {number} has tabs on both sides of a carriage return, so it may "
                "hold several pairs: save the file with one kind of line end"
            )
        lines.append(line.replace("\r", " ") + "\n")
    rows = _spreadsheet_rows(lines) or {at: x[:-1].split("\t") for at, x in enumerate(lines, 1)}
    for row in rows.values():
        row[:] = map(clean_saved, row)
    return rows


def _spreadsheet_rows(lines: list[str]) -> Rows | None:
    """A spreadsheet wraps each cell that holds a quote, where Tatoeba writes quotes as they are.

    Two such quotes can look like a wrapped cell that takes in tabs or further pairs. That shows in
    a row with another number of cells than usual, or in a cell with both a tab and a line end.
    """
    text = "".join(lines)
    if '"' not in text or not _SPREADSHEET.fullmatch(text):
        return None
    reader = csv.reader(lines, "excel-tab")
    rows, start = {}, 0
    usual_widths, doubtful_widths = [], set()
    for row in reader:
        if any("\t" in cell and "\n" in cell for cell in row):
            return None
        tabbed_lines = sum("\t" in line for line in lines[start : reader.line_num])
        if tabbed_lines > 1 or any("\t" in cell for cell in row):
            doubtful_widths.add(len(row))
        elif tabbed_lines:
            usual_widths.append(len(row))
        rows[start + 1] = row
        start = reader.line_num
    return rows if doubtful_widths <= {_commonest(usual_widths or [2])} else None


def _commonest(widths: Iterable[int]) -> int:
    """Of two as common, the smaller."""
    counts = Counter(widths)
    return max(sorted(counts), key=counts.__getitem__)


def _width(rows: Rows, path: FilePath) -> int:
    """The usual number of cells. A row with more has a tab in a sentence, or mere padding."""
    width = _commonest(map(len, rows.values()))
    longer = {line: row for line, row in rows.items() if len(row) > width}
    if longer:
        filled = _commonest(max(at for at, x in enumerate(row, 1) if x) for row in rows.values())
        for line, row in longer.items():
            if any(row[min(width, max(filled, 2)) :]):
                raise InputError(
                    f"{path}, line {line} has {len(row)} cells where the others have {width}: "
                    "a sentence must not hold a tab"
                )
    return width


def _text_columns(rows: list[list[str]], width: int, path: FilePath) -> tuple[int, int]:
    if not any(any(row[2:]) for row in rows):
        return 1, 2  # there is no other choice, and a side may well be numbers
    is_tatoeba = all(len(row) >= 4 and row[0].isdigit() and row[2].isdigit() for row in rows)
    chosen = (2, 4) if is_tatoeba else (1, 2)
    later = range(chosen[1] + 1, width + 1)
    variety = max((len({_cell(row, column) for row in rows}) for column in later), default=0)
    for column in chosen:
        if not _is_text([_cell(row, column) for row in rows], variety):
            raise InputError(
                f"{path} has {width} columns, and column {column} does not look like text "
                f"({_cell(rows[-1], column)[:30]!r}): give the numbers of the source's and the "
                f"target's with {argument('columns')}, such as 2,3"
            )
    return chosen


def _is_text(cells: list[str], variety: int) -> bool:
    """Not mostly empty, numbers or ids, nor labels that repeat beside a column of `variety`."""
    repeats = 2 * len(set(cells)) <= variety
    others = sum(
        not _LETTER.search(x) or bool(_ID.fullmatch(x) or (repeats and _LABEL.fullmatch(x)))
        for x in cells
    )
    return 2 * others < len(cells)
