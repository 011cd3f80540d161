"""The `attnfast train` command."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnfast.cli import common, corpora
from attnfast.rnnsearch import PRESETS, TrainingConfig, train
from attnfast.rnnsearch.config import ATTENTIONS, CELLS, PRECISIONS
from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.distributed import is_first_process
from attnfast.rnnsearch.exporting import export_folder
from attnfast.rnnsearch.folder import EXPORTED_INT8
from attnfast.rnnsearch.vectors import open_vectors
from attnfast.support.errors import InputError, is_out_of_memory, reason_of

# Each of these is the field of that name in ModelConfig or TrainingConfig.
_MODEL_OPTIONS = {
    "attention": "additive is RNNsearch, none its baseline RNNencdec; the rest are Luong's scores",
    "cell": "the recurrent unit",
    "layers": "depth of the encoder and of the decoder",
    "locations": "source positions that --attention location can score",
    "embedding": "size of a word vector",
    "hidden": "size of each recurrent state, and of the attention",
    "maxout": "units in the readout, or in Luong's attentional layer",
    "dropout": "dropout probability",
}
_TRAINING_OPTIONS = {
    "epochs": "passes over the text",
    "batch_tokens": "tokens in a batch, over all processes",
    "max_length": "skip pairs with a side of more tokens",
    "learning_rate": "the peak, after a warm-up and before a linear fall to zero",
    "weight_decay": "AdamW's weight decay",
    "label_smoothing": "share of the target spread over all tokens",
    "clip_norm": "largest gradient norm; 0 turns clipping off",
    "teacher_forcing": "how often the decoder is fed the true previous word, not its own guess",
    "precision": "bfloat16 and float16 train in mixed precision",
    "seed": "decides the first weights, the batches and dropout",
}
_CHOICES = {"attention": ATTENTIONS, "cell": CELLS, "precision": PRECISIONS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    corpora.add_arguments(parser, "training text", "several corpora")
    title = "validation text (optional; it chooses the best epoch)"
    corpora.add_arguments(parser, title, "several corpora", "valid-")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the model folder")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from DIR's checkpoint")
    existing.add_argument("--overwrite", action="store_true", help="replace the model in DIR")
    parser.add_argument(
        "--save-minutes",
        type=float,
        default=5.0,
        metavar="X",
        help="time between checkpoints within an epoch (default: 5)",
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    common.add_encoding(parser, "source", "target", "vectors")
    common.add_device(parser)

    model = parser.add_argument_group("model", "the defaults are those of the laptop preset")
    model.add_argument("--preset", choices=PRESETS, default="laptop", help="sizes to start from")
    model.add_argument(
        "--vocabulary",
        type=int,
        metavar="N",
        help=f"most tokens per language (default: {PRESETS['laptop'].source_vocabulary})",
    )
    model.add_argument("--words", action="store_true", help="use whole words, not subwords")
    for side in ("source", "target"):
        model.add_argument(
            f"--{side}-vectors",
            type=Path,
            metavar="FILE",
            help=f"start the {side} embeddings from a fastText or GloVe file; implies --words",
        )
    _add_fields(model, _MODEL_OPTIONS, PRESETS["laptop"])
    _add_fields(parser.add_argument_group("training"), _TRAINING_OPTIONS, TrainingConfig())


def run(options: argparse.Namespace) -> None:
    corpora.check_options(options)
    sizes = _given(options, _MODEL_OPTIONS)
    if options.vocabulary is not None:
        sizes |= dict.fromkeys(("source_vocabulary", "target_vocabulary"), options.vocabulary)
    files = options.source_vectors, options.target_vectors
    encoding = options.vectors_encoding or options.encoding
    source, target = open_vectors(*files, encoding, "vectors_encoding")
    if vectors := source or target:
        sizes.setdefault("embedding", vectors.size)
    model = replace(PRESETS[options.preset], words=options.words, **sizes)
    settings = TrainingConfig(**_given(options, _TRAINING_OPTIONS))
    try:
        training = corpora.read(options)
        is_validated = any(corpora.files(options, "valid-"))
        validation = corpora.read(options, "valid-") if is_validated else []
        corpora.check_directions(training + validation)
        train(
            Corpus.joined(training),
            options.out,
            validation=Corpus.joined(validation) if validation else None,
            model=model,
            settings=settings,
            source_vectors=source,
            target_vectors=target,
            device=options.device,
            resume=options.resume,
            overwrite=options.overwrite,
            save_minutes=options.save_minutes,
            quiet=options.quiet,
        )
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            "out of memory: lower --batch-tokens, which may change with --resume, or train a "
            "smaller model"
        ) from None
    if is_first_process():
        _export(options, int8=False)
        if (options.out / EXPORTED_INT8).exists():  # it would be left stale
            _export(options, int8=True)


def _export(options: argparse.Namespace, int8: bool) -> None:
    """Export the saved model. No failure of this may look like a failure of the training."""
    saved = f"{options.out} is saved and translates with torch"
    try:
        path = export_folder(options.out, int8)
    except KeyboardInterrupt:
        remedy = common.export_command(options.out, int8)
        raise KeyboardInterrupt(f"interrupted: {saved} until you run: {remedy}") from None
    except Exception as error:
        common.say(options, f"{saved}, but its export failed: {reason_of(error)}")
    else:
        if not options.quiet:
            print(f"wrote {path}", file=sys.stderr)


def _add_fields(group: argparse._ArgumentGroup, meanings: dict[str, str], defaults: object) -> None:
    for name, meaning in meanings.items():
        default = getattr(defaults, name)
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            choices=_CHOICES.get(name),
            metavar={int: "N", float: "X"}.get(type(default)),
            help=f"{meaning} (default: {default})",
        )


def _given(options: argparse.Namespace, names: dict[str, str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}
