"""The `attnfast evaluate` command."""

import argparse
import itertools
from pathlib import Path
from typing import Any

from attnfast.cli import common, corpora
from attnfast.rnnsearch import evaluate
from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.evaluation import TOKENIZERS
from attnfast.support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, nargs="+", metavar="DIR", help="model folders")
    corpora.add_arguments(parser, "test text", "several references")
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
    corpora.check_options(options)
    pairs = _with_all_references(corpora.read(options))
    names = [folder.resolve().name for folder in options.models]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in options.models]
    translators = {
        name: common.load_translator(folder, options)
        for name, folder in zip(names, options.models, strict=True)
    }
    common.check_outputs(options, itertools.chain(*corpora.files(options)), options.models)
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


def _with_all_references(given: list[Corpus]) -> Corpus:
    """Each source of the first corpus, followed by its translation in every corpus."""
    first = given[0]
    sources = [source for source, _ in first if source]
    for corpus in given[1:]:
        if [source for source, _ in corpus if source] != sources:
            raise InputError(
                f"{first.files[0][0]} and {corpus.files[0][0]} translate different sources: "
                "several files are references for one test text, so evaluate each text by itself"
            )
    others = [iter([target for source, target in x if source]) for x in given[1:]]
    rows: Any = ((*pair, *(map(next, others) if pair[0] else ())) for pair in first)
    return Corpus.like(first, rows)
