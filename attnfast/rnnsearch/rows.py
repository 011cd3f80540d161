"""Lines to the cells of a table: tab-separated text, or CSV with commas or semicolons."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from attnfast.rnnsearch.lines import file_lines, report_returns
from attnfast.rnnsearch.text import clean_saved
from attnfast.support.errors import InputError
from attnfast.support.saving import FilePath

Rows = dict[int, list[str]]  # the cells of each row, by the line that it starts on

# On a tie the earlier one wins, because prose holds fewer of it.
_SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma"}
_CSV_NAME = re.compile(r"\.csv(\.(gz|bz2|xz))?$", re.IGNORECASE)
_EXCELS_HINT = re.compile(r'"?sep=([\t;,])"?[\t;,]*\n')
_SPREADSHEET = re.compile(r'(?:(?:"(?:[^"]|""){0,50000}+"|[^"\t\n]*+)[\t\n])*+')
_SAMPLE = 1000  # the lines of a CSV file that decide its separator


@dataclass(frozen=True)
class Table:
    path: FilePath
    separator: str
    rows: Rows

    @property
    def layout(self) -> str:
        """What each line should hold, for a message."""
        if _is_csv(self.path):
            return f"a source, a {_SEPARATORS[self.separator]} and a target on each line"
        return "source<TAB>target on each line, or commas or semicolons in a file named *.csv"

    def width(self, named: int = 0) -> int:
        """The usual number of cells, or those `named` by a header. Only padding may come after."""
        rows = {line: row for line, row in self.rows.items() if len(row) > 1 and any(row)}
        if not any(map(any, self.rows.values())):
            raise InputError(f"{self.path} is empty: expected {self.layout}")
        if not rows:
            name = _SEPARATORS[self.separator]
            raise InputError(f"{self.path} has no line with a {name}: expected {self.layout}")
        width = _commonest(map(len, rows.values()))
        if width < named and named >= max(map(len, rows.values())):
            return named  # most rows leave out their last cells
        if longer := {line: row for line, row in rows.items() if len(row) > width}:
            filled = _commonest(max(at for at, x in enumerate(r, 1) if x) for r in rows.values())
            for line, row in longer.items():
                if any(row[min(width, max(filled, 2)) :]):
                    raise InputError(
                        f"{self.path}, line {line} has {len(row)} cells where the others have "
                        f"{width}: a sentence must not hold a {_SEPARATORS[self.separator]}"
                        + " unless it is in double quotes"
                        * (self.separator != "\t")
                    )
        return width


def read_table(path: FilePath, encoding: str | None) -> Table:
    """Read a file's cells, cleaned. Only a file named *.csv may have other separators than tabs."""
    lines = [f"{line}\n" for line in file_lines(path, encoding, reports_returns=False)]
    separator, skipped = "\t", 0
    if _is_csv(path):
        hint = _EXCELS_HINT.fullmatch("".join(lines[:1]))
        skipped = bool(hint)
        del lines[:skipped]
        separator = hint[1] if hint else _separator_of(lines[:_SAMPLE])
    _replace_returns(lines, separator, path, skipped)
    if separator == "\t":
        rows = _spreadsheet_rows(lines) or {at: x[:-1].split("\t") for at, x in enumerate(lines, 1)}
    else:
        rows = _csv_rows(lines, separator, path, skipped)
    for row in rows.values():
        row[:] = map(clean_saved, row)
    return Table(path, separator, {line + skipped: row for line, row in rows.items()})


def _is_csv(path: FilePath) -> bool:
    return _CSV_NAME.search(str(path)) is not None


def _csv_reader(lines: list[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _separator_of(lines: list[str]) -> str:
    """The one that cuts the most rows into the same number of cells."""
    lines = [line.replace("\r", " ") for line in lines]
    counts = {}
    for separator in _SEPARATORS:
        reader, widths = _csv_reader(lines, separator), Counter[int]()
        while reader.line_num < len(lines):
            try:
                widths[len(next(reader))] += 1
            except csv.Error:
                widths[0] += 1
        if separator == "\t":  # such files need not be quoted as CSV is
            widths |= Counter(line.count("\t") + 1 for line in lines)
        counts[separator] = max((count for x, count in widths.items() if x > 1), default=0)
    return max(counts, key=counts.__getitem__) if any(counts.values()) else ","


def _replace_returns(lines: list[str], separator: str, path: FilePath, skipped: int) -> None:
    is_first = True
    for at, line in enumerate(lines):
        if "\r" not in line:
            continue
        where = f"{path}, line {skipped + at + 1}"
        if sum(separator in part for part in line.split("\r")) > 1:
            raise InputError(
                f"{where} has {_SEPARATORS[separator]}s on both sides of a carriage return, so it "
                "may hold several pairs: save the file with one kind of line end"
            )
        if is_first:
            report_returns(where)
        lines[at], is_first = line.replace("\r", " "), False


def _csv_rows(lines: list[str], separator: str, path: FilePath, skipped: int) -> Rows:
    reader = _csv_reader(lines, separator)
    rows, start = {}, 1
    try:
        for row in reader:
            rows[start], start = row, reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {skipped + start} has a misplaced double quote ({error}): in CSV, a "
            "cell that holds one is wrapped in double quotes, and has its own doubled"
        ) from None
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
