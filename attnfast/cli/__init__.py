"""The `attnfast` command.

Each subcommand is a module with a docstring, `add_arguments(parser)` and `run(options)`, which may
return an exit status. A module imports optional packages only when it runs.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import attnfast
from attnfast.cli.common import flag_of
from attnfast.profiling.instruments import is_out_of_memory
from attnfast.support.errors import InputError, spelling_arguments
from attnfast.support.extras import MissingExtraError

COMMANDS = (
    "train",
    "translate",
    "evaluate",
    "align",
    "profile",
    "demo",
    "check",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="attnfast", description="Fused additive attention, and a translator built on it."
    )
    parser.add_argument("--version", action="version", version=f"attnfast {attnfast.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A user's mistake is reported in one line."""
    # Python leaves None for a stream that the shell has closed.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    options = build_parser().parse_args(arguments)
    try:
        if sys.stdout is None and options.command != "train":
            raise InputError("standard output is closed")
        with spelling_arguments(flag_of):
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


def _drop_unwritable_output() -> None:
    """Python would try it again on exit, and complain."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
