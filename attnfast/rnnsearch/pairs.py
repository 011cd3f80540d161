"""Pairs of sentences from a table: which rows are pairs, and which two columns hold them."""

import re
from collections.abc import Sequence

from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.headers import Role, header_rows, role_of
from attnfast.rnnsearch.rows import Table, read_table
from attnfast.support.errors import InputError, argument, notify
from attnfast.support.saving import FilePath

_LETTER = re.compile(r"[^\W\d_]")
_ID = re.compile(r"(?=.*(\d|_|://))[!-~]+")  # such as doc7-s12, 1e-05, a hash or an address
_LICENCE = re.compile(r"CC[- ]?(BY|0)\b")  # Tatoeba's attribution
_LABEL_REPEATS = 4  # a column of labels has at most a quarter of the text's variety
_SAMPLE = 10_000  # rows that decide what a column holds


def read_pairs(
    path: FilePath, encoding: str | None = None, *, columns: Sequence[int] | None = None
) -> Corpus:
    """Read a list of pairs from `source<TAB>target` lines, or from a file named *.csv.

    A header is skipped, with a warning. A missing side is empty.

    Args:
        columns: those of the source and the target, counted from 1. A table of three or more needs
            it, unless its header or its contents make plain which two hold the text.
    """
    if columns is not None:
        _check_columns(columns)
    table = read_table(path, encoding)
    width = table.width()
    rows = {line: (row + [""] * width)[:width] for line, row in table.rows.items()}
    full = [line for line, row in rows.items() if sum(map(bool, row)) > 1]
    # Spread over the whole file, since one that is sorted starts with like rows.
    sample = [rows[line] for line in full[:2] + full[2 :: len(full) // _SAMPLE + 1]]
    top = header_rows(sample)
    header = top[-1] if top else None
    if top and not (sample := [row for row in sample if row not in top]):
        raise InputError(f"{path} has a header, but no line with both a source and a target")
    source, target = columns or _text_columns(header, sample, width, path)
    if max(source, target) > width:
        raise InputError(
            f"{argument('columns')} asks for column {max(source, target)}, but {path} has {width}"
        )

    corpus, lines = Corpus(), []
    for index, (line, row) in enumerate(rows.items()):
        pair = (row[source - 1], row[target - 1]) if table.rows[line][1:] else (row[0], "")
        if row in top:  # files that were joined repeat theirs
            corpus.headers[index] = pair
        else:
            corpus.append(pair)
            lines.append(line)
    corpus.files.append((str(path), lines))
    _check_mostly_pairs(corpus, lines, table)
    if header:
        sides = (f"{at} ({header[at - 1]!r})" for at in (source, target))
        notify(
            f"{path}, line {full[len(top) - 1]} is a header, and is skipped: the source is column "
            + " and the target is column ".join(sides)
        )
    return corpus


def _check_columns(columns: Sequence[int]) -> None:
    if not (
        isinstance(columns, tuple | list)
        and all(type(column) is int and column > 0 for column in columns)
        and len(columns) == len(set(columns)) == 2
    ):
        raise InputError(
            f"{argument('columns')} must be two different numbers from 1 up, got {columns!r:.60}"
        )


def _check_mostly_pairs(corpus: Corpus, lines: list[int], table: Table) -> None:
    written = {x: pair for x, pair in zip(lines, corpus, strict=True) if any(table.rows[x])}
    lacking = [line for line, pair in written.items() if not all(pair)]
    if 2 * len(lacking) > len(written):
        raise InputError(
            f"{table.path} lacks a source or a target in {len(lacking):,} of its {len(written):,} "
            f"lines, first in line {lacking[0]}: expected {table.layout}"
        )


def _text_columns(
    header: list[str] | None, rows: list[list[str]], width: int, path: FilePath
) -> tuple[int, int]:
    """The columns of the source and the target, where there is no doubt about them."""
    cells = {at: [row[at - 1] for row in rows] for at in range(1, width + 1)}
    roles = {at: role_of(header[at - 1]) if header else Role.UNKNOWN for at in cells}
    filled = [at for at in cells if any(cells[at])]
    if filled[-1:] <= [2] and Role.METADATA not in (roles[1], roles[2]):
        return _in_order([1, 2], roles)  # there is no other choice, and a side may be numbers
    if width >= 4 and all(row[0].isdigit() and row[2].isdigit() for row in rows):
        usual = [2, 4]  # Tatoeba's export has an id before each sentence
    else:
        usual = [1, 2]
    texts = _holding_text({at: cells[at] for at in filled if roles[at] is not Role.METADATA})
    named = [at for at in cells if roles[at] not in (Role.METADATA, Role.UNKNOWN)]
    if len(named) == 2 and {*named} <= {*texts}:
        return _in_order(named, roles)
    if texts == usual or (header and len(texts) == 2):
        return _in_order(texts, roles)
    shown = header or rows[-1]
    raise InputError(
        f"{path} has {width} columns, and it is not plain which two hold the text ("
        + ", ".join(f"{at}: {shown[at - 1][:24]!r}" for at in filled[:8])
        + f"): give the numbers of the source's and the target's with {argument('columns')}, "
        "such as 2,3"
    )


def _in_order(two: list[int], roles: dict[int, Role]) -> tuple[int, int]:
    first, second = two
    rank = {Role.SOURCE: -1, Role.TARGET: 1}
    is_swapped = rank.get(roles[first], 0) > rank.get(roles[second], 0)
    return (second, first) if is_swapped else (first, second)


def _holding_text(columns: dict[int, list[str]]) -> list[int]:
    """The columns that are not mostly empty, numbers or ids, nor a few labels that repeat."""
    variety = {
        at: len(set(cells))
        for at, cells in columns.items()
        if 2 * sum(map(_is_wording, cells)) > len(cells)
    }
    most = max(variety.values(), default=0)
    return [at for at, count in variety.items() if _LABEL_REPEATS * count > most]


def _is_wording(cell: str) -> bool:
    return bool(_LETTER.search(cell)) and not (_ID.fullmatch(cell) or _LICENCE.match(cell))
