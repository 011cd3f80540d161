"""The `attnfast align` command."""

import argparse
from pathlib import Path

from attnfast.cli import common
from attnfast.rnnsearch import Translator
from attnfast.rnnsearch.translation import Unknowns
from attnfast.support.pictures import check_picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="DIR", help="a folder that `train` wrote")
    parser.add_argument("sentence", nargs="+", metavar="WORDS", help="the sentence to translate")
    parser.add_argument(
        "--out",
        type=Path,
        default="alignment.png",
        metavar="FILE",
        help="a .png or .svg file (default: alignment.png)",
    )
    common.add_search(parser)
    common.add_device(parser)


def run(options: argparse.Namespace) -> None:
    check_picture(options.out)
    translator = Translator.load(options.model, options.device)
    sentence = " ".join(options.sentence)
    alignment = translator.align(sentence, **common.search_options(options))
    common.write_lines([alignment.translation])
    alignment.save_plot(options.out)
    unknowns = Unknowns(translator)
    unknowns.count([sentence])
    common.report_unknowns(unknowns, options)
