"""The `attnfast evaluate` command."""

import argparse
from pathlib import Path

from attnfast.cli import common
from attnfast.rnnsearch import evaluate
from attnfast.rnnsearch.evaluation import TOKENIZERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, nargs="+", metavar="DIR", help="model folders")
    common.add_corpus(parser, "test text")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the scores as JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw BLEU against length, as .png or .svg"
    )
    parser.add_argument(
        "--tokenize",
        choices=TOKENIZERS,
        help="sacreBLEU's tokeniser; none for text that is tokenised already "
        "(default: 13a, or zh or char for a script without spaces)",
    )
    parser.add_argument("--lowercase", action="store_true", help="ignore case")
    parser.add_argument(
        "--bucket-words",
        type=int,
        default=10,
        metavar="N",
        help="width of each range of source lengths (default: 10)",
    )
    common.add_search(parser)
    common.add_encoding(parser, "source", "target")
    common.add_device(parser)
    common.add_int8(parser)


def run(options: argparse.Namespace) -> None:
    common.check_corpus_options(options)
    pairs = common.read_corpus(options)
    names = [folder.resolve().name for folder in options.models]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in options.models]
    translators = {
        name: common.load_translator(folder, options)
        for name, folder in zip(names, options.models, strict=True)
    }
    common.check_outputs(options, common.corpus_files(options), options.models)
    report = evaluate(
        translators,
        pairs,
        tokenize=options.tokenize,
        lowercase=options.lowercase,
        bucket_words=options.bucket_words,
        **common.search_options(options),
    )
    common.write_lines([report.table()])
    if options.json:
        report.save_json(options.json)
    if options.plot:
        report.save_plot(options.plot)
