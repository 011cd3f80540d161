"""Options and output that several commands share."""

import argparse
import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attnfast
from attnfast import rnnsearch
from attnfast.rnnsearch import read_pairs, read_parallel
from attnfast.rnnsearch.exported import ExportedTranslator, UnusableExportError, has_export
from attnfast.rnnsearch.folder import MODEL_FILES
from attnfast.rnnsearch.text import Pair
from attnfast.rnnsearch.translation import TextTranslator, Unknowns
from attnfast.support.errors import InputError, argument, flag_of, spelling_arguments
from attnfast.support.extras import require
from attnfast.support.pictures import check_picture
from attnfast.support.saving import check_writable, is_stream


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ... (default: cpu)")


def add_int8(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--int8", action="store_true", help="round the weights: faster, on a CPU")


def _is_cpu(device: str) -> bool:
    return re.fullmatch(r"cpu(:\d+)?", device) is not None


def check_int8(options: argparse.Namespace) -> None:
    if options.int8 and not _is_cpu(options.device):
        raise InputError(f"--int8 needs --device cpu, got {options.device}")


def load_translator(folder: Path, options: argparse.Namespace) -> TextTranslator:
    """Load the export that suits --device and --int8 if it is up to date, and else the model."""
    check_int8(options)
    if _is_cpu(options.device) and has_export(folder, options.int8):
        try:
            return ExportedTranslator(folder, options.int8)
        except UnusableExportError as error:
            remedy = export_command(folder, options.int8)
            say(options, f"{error}; translating with torch until you run: {remedy}")
    require("torch")  # an install for exports alone may lack it
    translator = rnnsearch.Translator.load(folder, options.device)
    if options.int8:
        return dataclasses.replace(translator, model=attnfast.quantize(translator.model))
    return translator


def export_command(folder: Path, int8: bool) -> str:
    return f"attnfast export {shlex.quote(str(folder))}" + " --int8" * int8


def say(options: argparse.Namespace, message: str) -> None:
    print(f"attnfast {options.command}: {message}", file=sys.stderr)


def add_encoding(parser: argparse.ArgumentParser, *kinds: str) -> None:
    """Each of `kinds` of file also gets an option of its own."""
    meaning = "of files without a byte order mark, such as cp1252 (default: utf-8)"
    parser.add_argument("--encoding", metavar="NAME", help=meaning)
    for kind in kinds:
        meaning = f"of the {kind} files alone (default: --encoding)"
        parser.add_argument(f"--{kind}-encoding", metavar="NAME", help=meaning)


def add_search(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--beam", type=int, default=5, metavar="N", help="beam width; 1 is greedy (default: 5)"
    )
    parser.add_argument(
        "--length-penalty",
        type=float,
        default=1.0,
        metavar="X",
        help="divide each log-probability by its length to this power (default: 1)",
    )


def search_options(options: argparse.Namespace) -> dict[str, Any]:
    return {"beam": options.beam, "length_penalty": options.length_penalty}


def add_corpus(parser: argparse.ArgumentParser, title: str, prefix: str = "") -> None:
    group = parser.add_argument_group(title, "two parallel files, or one file of pairs")
    for name, meaning in (
        ("source", "one sentence a line"),
        ("target", "their translations, line for line"),
        ("pairs", "source<TAB>target on each line"),
    ):
        group.add_argument(f"--{prefix}{name}", type=Path, metavar="FILE", help=meaning)
    group.add_argument(
        f"--{prefix}columns",
        metavar="N,M",
        help=f"those of the source and the target in --{prefix}pairs, counted from 1"
        + " (default: --columns)" * bool(prefix),
    )


def check_corpus_options(options: argparse.Namespace) -> None:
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


def read_corpus(options: argparse.Namespace, prefix: str = "") -> list[Pair]:
    """Read the files named by the options of `add_corpus`."""
    source, target, pairs = corpus_files(options, prefix)
    if source and target and not pairs:
        sides = {name: getattr(options, name) for name in ("source_encoding", "target_encoding")}
        return read_parallel(source, target, options.encoding, **sides)
    if not pairs or source or target:
        raise InputError(f"give either --{prefix}source and --{prefix}target, or --{prefix}pairs")
    flag = f"--{prefix}columns"
    given = getattr(options, f"{prefix}columns".replace("-", "_")) or options.columns
    if given is not None and not re.fullmatch(r" *\d{1,9} *, *\d{1,9} *", given):
        raise InputError(f"{flag} must be two numbers such as 2,3, got {given!r:.60}")
    columns = None if given is None else tuple(map(int, given.split(",")))
    with spelling_arguments(lambda name: flag if name == "columns" else flag_of(name)):
        return read_pairs(pairs, options.encoding, columns=columns)


def corpus_files(options: argparse.Namespace, prefix: str = "") -> list[Path | None]:
    names = (f"{prefix}{name}".replace("-", "_") for name in ("source", "target", "pairs"))
    return [getattr(options, name) for name in names]


def check_outputs(
    options: argparse.Namespace, texts: Iterable[Path | None], models: Iterable[Path | None]
) -> None:
    """Refuse, before the work, an output that cannot be written or would replace another file."""
    if options.plot:
        check_picture(options.plot)
    inputs = [*texts, *(folder / name for folder in models if folder for name in MODEL_FILES)]
    taken = {os.path.realpath(file): "an input" for file in inputs if file}
    for name in ("json", "plot", "trace"):
        if path := getattr(options, name, None):
            check_writable(path)
            place = os.path.realpath(path)
            if place in taken and not is_stream(path):
                raise InputError(
                    f"{argument(name)} would overwrite {path}, which is {taken[place]}"
                )
            taken[place] = f"also given as {argument(name)}"


def report_unknowns(unknowns: Unknowns, options: argparse.Namespace) -> None:
    if unknowns.total:
        say(options, str(unknowns))
        unknowns.total = 0


def write_lines(lines: Iterable[str]) -> None:
    """Print at once, as UTF-8 whatever the locale, which may lack the target language's letters."""
    sys.stdout.flush()
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode(errors="replace"))
    sys.stdout.buffer.flush()
