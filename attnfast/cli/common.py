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
from attnfast.rnnsearch.exported import ExportedTranslator, UnusableExportError, has_export
from attnfast.rnnsearch.folder import MODEL_FILES
from attnfast.rnnsearch.translation import TextTranslator, Unknowns
from attnfast.support.errors import InputError, argument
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
