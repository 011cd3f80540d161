"""Test the finding of Bahdanau, Cho and Bengio (2015): one fixed vector fails on long sentences.

    python examples/sentence_length.py MULTI30K_FOLDER OUT_FOLDER

Trains RNNsearch and RNNencdec alike, then plots BLEU against source length. Multi30k's captions
are short, so neighbours are joined: up to 50 words for training and up to 60 for the test. The
first folder holds the `*.lc.norm.tok.{en,fr}.gz` files. Run it again to resume.
"""

import argparse
import html
import itertools
from collections.abc import Iterable
from pathlib import Path

from attnfast import rnnsearch

Pair = tuple[str, str]
MODELS = {"RNNsearch": "additive", "RNNencdec": "none"}


def read(data: Path, part: str) -> list[Pair]:
    files = (data / f"{part}.lc.norm.tok.{language}.gz" for language in ("en", "fr"))
    return [(html.unescape(en), html.unescape(fr)) for en, fr in rnnsearch.read_parallel(*files)]


def join(pairs: list[Pair], counts: Iterable[int], max_words: int) -> list[Pair]:
    """Join runs of neighbours, taking each of `counts` in turn, or fewer if they would not fit."""
    joined, start = [], 0
    for count in itertools.cycle(counts):
        run = pairs[start : start + count]
        if not run:
            break
        while len(run) > 1 and sum(len(source.split()) for source, _ in run) > max_words:
            run.pop()
        joined.append((" ".join(pair[0] for pair in run), " ".join(pair[1] for pair in run)))
        start += len(run)
    return [pair for pair in joined if len(pair[0].split()) <= max_words]


def train(data: Path, out: Path, attention: str, epochs: int) -> None:
    rnnsearch.train(
        join(read(data, "train"), (1, 1, 2, 3, 4), max_words=50),
        out,
        validation=join(read(data, "val"), (1, 1, 2, 3, 4), max_words=50),
        model=rnnsearch.ModelConfig(attention=attention, dropout=0.2),
        settings=rnnsearch.TrainingConfig(epochs=epochs),
        resume=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=7)
    options = parser.parse_args()

    for name, attention in MODELS.items():
        train(options.data, options.out / name, attention, options.epochs)
    captions = read(options.data, "test_2016_flickr")
    test = [pair for count in range(1, 6) for pair in join(captions, [count], max_words=60)]
    translators = {name: rnnsearch.Translator.load(options.out / name) for name in MODELS}
    report = rnnsearch.evaluate(translators, test, tokenize="none")
    report.save_plot(options.out / "bleu-by-length.png")
    print(report.table())


if __name__ == "__main__":
    main()
