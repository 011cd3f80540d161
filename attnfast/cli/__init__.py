"""The `attnfast` command.

Each subcommand is a module with `add_arguments(parser)` and `run(options)`, which may return an
exit status. Only the chosen one is imported, and it imports optional packages only when it runs.
"""

import argparse
import atexit
import contextlib
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import attnfast
from attnfast.support.errors import (
    InputError,
    InputWarning,
    flag_of,
    is_out_of_memory,
    spelling_arguments,
)
from attnfast.support.extras import MissingExtraError

COMMANDS = {
    "train": "Train an RNNsearch translator on parallel text.",
    "export": "Compile a translator, so that it starts at once and runs without torch.",
    "translate": "Translate a file or standard input, one line out for each line in.",
    "evaluate": "Score models with BLEU and chrF, overall and by source length.",
    "align": "Translate a sentence and draw its attention as a heat map.",
    "profile": "Show where the translator's time goes as sentences grow, fused beside eager.",
    "demo": "Time whole decoders, and then the layer alone, fused beside eager PyTorch.",
    "check": "Check every backend that can serve on this machine against the reference.",
}


def build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """A parser that lists all commands, and knows the options of the one that `arguments` name."""
    parser = argparse.ArgumentParser(
        prog="attnfast", description="Fused additive attention, and a translator built on it."
    )
    parser.add_argument("--version", action="version", version=f"attnfast {attnfast.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A user's mistake is reported in one line."""
    # Python leaves None for a stream that the shell has closed.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if arguments is None:  # and so this process is the command's own
        arguments = sys.argv[1:]
        if arguments[:1] == ["translate"]:
            _start_quickly()
    options = build_parser(arguments).parse_args(arguments)
    try:
        if sys.stdout is None and options.command != "train":
            raise InputError("standard output is closed")
        with spelling_arguments(flag_of), _notices_as_lines(options.command):
            return int(options.run(options) or 0)
    except KeyboardInterrupt as interrupt:
        message, status = str(interrupt) or "interrupted", 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        _drop_unwritable_output()
        return 141
    except (InputError, MissingExtraError) as error:
        message, status = str(error), 1
    except OSError as error:
        _drop_unwritable_output()
        message, status = f"{error.filename}: {error.strerror}" if error.filename else str(error), 1
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        message, status = "out of memory: use a smaller model, batch or beam", 1
    print(f"attnfast {options.command}: {message}", file=sys.stderr)
    return status


@contextlib.contextmanager
def _notices_as_lines(command: str) -> Iterator[None]:
    """Print each distinct InputWarning as one line, whatever Python's filters say."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if category is InputWarning:
            print(f"attnfast {command}: {message}", file=sys.stderr)
        else:
            show_others(message, category, *place)

    with warnings.catch_warnings(action="default", category=InputWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _start_quickly() -> None:
    """Save a fifth of the time that a process takes to translate one line from an export."""
    atexit.register(gc.freeze)  # or Python would search all objects for cycles as it exits
    # NumPy's threads spin once they have started, on the cores that the search needs.
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        importlib.import_module("numpy")
        del os.environ["OPENBLAS_NUM_THREADS"]


def _drop_unwritable_output() -> None:
    """Python would try it again on exit, and complain."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
