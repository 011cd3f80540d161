"""The `attnfast export` command."""

import argparse
from pathlib import Path

from attnfast.cli import common
from attnfast.rnnsearch.exporting import export_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="DIR", help="a folder that `train` wrote")
    parser.add_argument("--int8", action="store_true", help="export for `translate --int8`")


def run(options: argparse.Namespace) -> None:
    common.write_lines([f"wrote {export_folder(options.model, options.int8)}"])
