"""The options that name parallel text, and reading the files that they name."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.pairs import read_pairs
from attnfast.rnnsearch.text import read_translations
from attnfast.support.errors import InputError, argument, flag_of, spelling_arguments


def add_arguments(
    parser: argparse.ArgumentParser, title: str, repeating: str, prefix: str = ""
) -> None:
    """`repeating` says what a repeated option adds."""
    description = f"two parallel files, or a table of pairs; repeat the options for {repeating}"
    group = parser.add_argument_group(title, description)
    for name, meaning in (
        ("source", "one sentence a line"),
        ("target", "their translations, line for line"),
        ("pairs", "source<TAB>target on each line, or a .csv file"),
    ):
        group.add_argument(
            f"--{prefix}{name}",
            type=Path,
            action="append",
            default=[],
            metavar="FILE",
            help=meaning,
        )
    group.add_argument(
        f"--{prefix}columns",
        action="append",
        metavar="N,M",
        help=f"those of the source and the target in --{prefix}pairs, counted from 1: once for all "
        "files, or once for each" + " (default: --columns)" * bool(prefix),
    )


def check_options(options: argparse.Namespace) -> None:
    """Refuse an option that no file would heed."""
    for name, files in (
        ("source_encoding", ("source", "valid_source")),
        ("target_encoding", ("target", "valid_target")),
        ("vectors_encoding", ("source_vectors", "target_vectors")),
        ("columns", ("pairs", "valid_pairs")),
        ("valid_columns", ("valid_pairs",)),
    ):
        if vars(options).get(name) and not any(map(vars(options).get, files)):
            raise InputError(f"{argument(name)} needs {argument(files[0])}")


def files(options: argparse.Namespace, prefix: str = "") -> list[list[Path]]:
    """The sources, the targets and the tables."""
    names = (f"{prefix}{name}".replace("-", "_") for name in ("source", "target", "pairs"))
    return [getattr(options, name) for name in names]


def read(options: argparse.Namespace, prefix: str = "") -> list[Corpus]:
    """Read a corpus for each target file, and then one for each table."""
    sources, targets, tables = files(options, prefix)
    if bool(sources) != bool(targets) or not (sources or tables):
        raise InputError(f"give either --{prefix}source and --{prefix}target, or --{prefix}pairs")
    if len(sources) not in (1, len(targets)):
        raise InputError(
            f"give --{prefix}source once, or once for each --{prefix}target: got {len(sources)} "
            f"for {len(targets)}"
        )
    flag = f"--{prefix}columns"
    given = getattr(options, f"{prefix}columns".replace("-", "_")) or options.columns or [None]
    if tables and len(given) not in (1, len(tables)):
        raise InputError(
            f"give {flag} once, or once for each --{prefix}pairs: got {len(given)} "
            f"for {len(tables)}"
        )
    columns = [_parse_columns(x, flag) for x in given] * (len(tables) // len(given))

    encodings = [x or options.encoding for x in (options.source_encoding, options.target_encoding)]
    shares = [targets] if len(sources) == 1 else [[target] for target in targets]
    corpora = []
    for source, own in zip(sources, shares, strict=True):
        corpora += read_translations(source, own, *encodings)
    with spelling_arguments(lambda name: flag if name == "columns" else flag_of(name)):
        for table, chosen in zip(tables, columns, strict=False):
            corpora.append(read_pairs(table, options.encoding, columns=chosen))
    return corpora


def check_directions(corpora: Iterable[Corpus]) -> None:
    """Refuse two tables whose headers name the same languages in opposite orders."""
    files: dict[tuple[str, ...], str] = {}
    for corpus in corpora:
        for header in corpus.headers.values():
            names, file = tuple(map(str.lower, header)), corpus.files[0][0]
            if (other := files.get(names[::-1], file)) != file:
                raise InputError(
                    f"{file} would be read from {header[0]} to {header[1]}, but {other} the other "
                    "way: give --columns for each table, and --valid-columns for validation"
                )
            files[names] = file


def _parse_columns(given: str | None, flag: str) -> list[int] | None:
    if given is None:
        return None
    if not re.fullmatch(r" *\d{1,9} *, *\d{1,9} *", given):
        raise InputError(f"{flag} must be two numbers such as 2,3, got {given!r:.60}")
    return list(map(int, given.split(",")))
