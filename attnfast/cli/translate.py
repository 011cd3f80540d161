"""Translate a file or standard input, one line out for each line in."""

import argparse
import io
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from attnfast.cli import common
from attnfast.rnnsearch import Translator, read_lines
from attnfast.rnnsearch.search import check_search
from attnfast.rnnsearch.text import stream_lines

_LINES_AT_ONCE = 512  # enough to batch by length, few enough to keep the output flowing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="DIR", help="a folder that `train` wrote")
    parser.add_argument("--input", metavar="FILE", default="-", help="(default: standard input)")
    common.add_search(parser)
    common.add_encoding(parser)
    common.add_device(parser)


def run(options: argparse.Namespace) -> None:
    search = common.search_options(options)
    check_search(**search)
    translator = Translator.load(options.model, options.device)
    blocks: Iterable[list[str]]
    if options.input == "-":
        if sys.stdin.isatty():
            print("Type one sentence a line; Ctrl-D ends.", file=sys.stderr)
        stream = cast(io.BufferedReader, sys.stdin.buffer)
        blocks = stream_lines(stream, "standard input", options.encoding)
    else:
        # Reading it all first refuses a bad last line now, and not after an hour's work.
        blocks = [read_lines(options.input, options.encoding)]
    for lines in blocks:
        for start in range(0, len(lines), _LINES_AT_ONCE):
            common.write_lines(
                translator.translate(lines[start : start + _LINES_AT_ONCE], **search)
            )
