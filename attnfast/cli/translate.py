"""Translate a file or standard input, one line out for each line in."""

import argparse
import io
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from attnfast.cli import common
from attnfast.rnnsearch import read_lines
from attnfast.rnnsearch.search import check_search
from attnfast.rnnsearch.text import stream_lines
from attnfast.rnnsearch.translator import Candidate
from attnfast.support.extras import require

_LINES_AT_ONCE = 512  # enough to batch by length, few enough to keep the output flowing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="DIR", help="a folder that `train` wrote")
    parser.add_argument("--input", metavar="FILE", default="-", help="(default: standard input)")
    common.add_search(parser)
    parser.add_argument(
        "--n-best",
        type=int,
        metavar="N",
        help="write the N best of each line, as line number<TAB>score<TAB>translation",
    )
    parser.add_argument(
        "--no-repeat-ngram",
        type=int,
        default=0,
        metavar="N",
        help="never write the same N tokens twice in a translation (default: 0, which allows any)",
    )
    parser.add_argument(
        "--max-length",
        type=int,
        metavar="N",
        help="the most tokens in a translation (default: twice its source's, plus 10)",
    )
    common.add_encoding(parser)
    common.add_device(parser)
    common.add_int8(parser)


def run(options: argparse.Namespace) -> None:
    search = common.search_options(options) | {
        "n_best": 1 if options.n_best is None else options.n_best,
        "no_repeat_ngram": options.no_repeat_ngram,
        "max_length": options.max_length,
    }
    check_search(**search)
    translator = common.load_translator(options.model, options)
    blocks, total = _read(options)
    done = 0
    with _progress_bar(total) as bar:
        for lines in blocks:
            for start in range(0, len(lines), _LINES_AT_ONCE):
                ranked = translator.candidates(lines[start : start + _LINES_AT_ONCE], **search)
                bar.clear()
                _write(dict(enumerate(ranked, done + 1)), options.n_best is not None)
                done += len(ranked)
                bar.update(len(ranked))


def _read(options: argparse.Namespace) -> tuple[Iterable[list[str]], int | None]:
    """Blocks of lines and, if it is known, how many lines there are."""
    if options.input != "-":
        # Reading it all first refuses a bad last line now, and not after an hour's work.
        lines = read_lines(options.input, options.encoding)
        return [lines], len(lines)
    if sys.stdin.isatty():
        print("Type one sentence a line; Ctrl-D ends.", file=sys.stderr)
    stream = cast(io.BufferedReader, sys.stdin.buffer)
    return stream_lines(stream, "standard input", options.encoding), None


def _progress_bar(total: int | None) -> Any:
    may_be_long = not sys.stdin.isatty() if total is None else total > _LINES_AT_ONCE
    return require("tqdm").tqdm(
        total=total,
        unit=" lines",
        leave=False,
        mininterval=0,  # it is cleared for each block of output, so it must be drawn after each
        miniters=1,
        delay=1 if total is None else 0,
        disable=not (may_be_long and sys.stderr.isatty()),
    )


def _write(ranked: dict[int, list[Candidate]], with_scores: bool) -> None:
    common.write_lines(
        f"{number}\t{candidate.score:.4f}\t{candidate.text}" if with_scores else candidate.text
        for number, candidates in ranked.items()
        for candidate in candidates
    )
    for number, candidates in ranked.items():
        if any(candidate.truncated for candidate in candidates):
            print(
                f"attnfast translate: line {number}: a translation was cut at the length limit, "
                "which --max-length sets",
                file=sys.stderr,
            )
