"""Pairs of sentences from a table: which rows are pairs, and which two columns hold them."""

import re
from collections.abc import Sequence

from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.headers import SENTENCE_ENDS, Role, header_rows, role_of, starts_with_names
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
    full = [line for line, row in table.rows.items() if sum(map(bool, row)) > 1]
    start = [table.rows[line] for line in full[:2]]
    width = table.width(len(start[0]) if start and starts_with_names(start) else 0)
    rows = {
        line: row if len(row) == width else (row + [""] * width)[:width]
        for line, row in table.rows.items()
    }
    # Spread over the whole file, since one that is sorted starts with like rows.
    sample = [rows[line] for line in full[:2] + full[2 :: len(full) // _SAMPLE + 1]]
    top = header_rows(sample)
    header = top[-1] if top else None
    if top and not (sample := [row for row in sample if row not in top]):
        raise InputError(f"{path} has a header, but no line with both a source and a target")
    cells = {at: [row[at - 1] for row in sample] for at in range(1, width + 1)}
    source, target = columns or _text_columns(header, cells, path)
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
        names = (f"{at} ({header[at - 1]!r})" for at in (source, target))
        notify(
            f"{path}, line {full[len(top) - 1]} is a header, and is skipped: the source is column "
            + " and the target is column ".join(names)
        )
    sides = {at: cells[at] for at in (source, target)}
    for at in sorted(sides.keys() - _holding_text(sides)) if sample else ():
        notify(
            f"{path}: column {at} is read as a side, but looks like numbers, ids or labels "
            f"({cells[at][-1][:24]!r})"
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
    header: list[str] | None, cells: dict[int, list[str]], path: FilePath
) -> tuple[int, int]:
    """The columns of the source and the target, where there is no doubt about them."""
    roles = {at: role_of(header[at - 1]) if header else Role.UNKNOWN for at in cells}
    filled = [at for at in cells if any(cells[at])]
    if filled[-1:] <= [2] and Role.METADATA not in (roles[1], roles[2]):
        return _in_order([1, 2], roles)  # there is no other choice, and a side may be numbers
    texts = _holding_text({at: cells[at] for at in filled if roles[at] is not Role.METADATA})
    if header:
        chosen = _chosen_by_names(header, roles, texts)
    else:
        has_ids = len(cells) >= 4 and all(map(str.isdigit, cells[1] + cells[3]))  # as in Tatoeba
        chosen = texts if texts == ([2, 4] if has_ids else [1, 2]) else []
    if len(chosen) == 2:
        return _in_order(chosen, roles)
    shown = (f"{at}: {(header[at - 1] if header else cells[at][-1])[:24]!r}" for at in filled[:8])
    raise InputError(
        f"{path} has {len(cells)} columns, and it is not plain which two hold the text "
        f"({', '.join(shown)}): give the numbers of the source's and the target's with "
        f"{argument('columns')}, such as {len(cells) - 1},{len(cells)}"
    )


def _chosen_by_names(header: list[str], roles: dict[int, Role], texts: list[int]) -> list[int]:
    """The columns of text that may be sides, or an empty list if the names mislead."""
    named = [at for at in roles if roles[at] not in (Role.METADATA, Role.UNKNOWN)]
    # A column named "source" may well hold the name of a corpus.
    if any(at not in texts and roles[at] is not Role.SOURCE for at in named):
        return []
    named = [at for at in named if at in texts]
    kinds = {roles[at] for at in named}
    if len(named) == 2 and (len(kinds) == 1 or kinds == {Role.SOURCE, Role.TARGET}):
        return named
    return texts if all(header[at - 1] for at in texts) else []


def _in_order(two: list[int], roles: dict[int, Role]) -> tuple[int, int]:
    first, second = two
    is_swapped = roles[first] is Role.TARGET and roles[second] is not Role.TARGET
    return (second, first) if is_swapped else (first, second)


def _holding_text(columns: dict[int, list[str]]) -> list[int]:
    """The columns whose filled cells are not mostly numbers or ids, nor labels that repeat."""
    filled = {at: list(filter(None, cells)) for at, cells in columns.items()}
    worded = {at: x for at, x in filled.items() if 2 * sum(map(_is_wording, x)) > len(x)}
    most = max((len(set(cells)) for cells in worded.values()), default=0)
    return [
        at
        for at, cells in worded.items()
        if _LABEL_REPEATS * len(set(cells)) > min(most, len(cells))
        or 2 * sum(x.endswith(SENTENCE_ENDS) for x in cells) > len(cells)
    ]


def _is_wording(cell: str) -> bool:
    return bool(_LETTER.search(cell)) and not (_ID.fullmatch(cell) or _LICENCE.match(cell))
