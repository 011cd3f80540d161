"""Why a step runs as written, and where in the user's code the cause is."""

import logging
import os
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx

from attnfast.core.torch_internals import constant_when_compiled

log = logging.getLogger("attnfast")
OUR_CODE = "<attnfast>"  # the file name of the code that attnfast generates

_TORCH, OUR_FOLDER = torch.__path__[0] + os.sep, str(Path(__file__).parents[1]) + os.sep
_PYTHON = os.path.dirname(os.__file__) + os.sep


class Refusal(Exception):
    def __init__(self, reason: str, place: str | None = None) -> None:
        super().__init__(reason)
        self.place = place


class NothingToGain(Refusal):
    """Compiling this method or its callees would not help."""


class FloatsDecideSizes(Refusal):
    """A float that was to be an input of the graph becomes a size. The message is its source."""


class CompilerUnavailable(Refusal):
    """Nothing can be traced just now, whatever the step."""


@constant_when_compiled
def refuse(reason: str) -> None:
    """Refuse from code that is being traced. Dynamo really calls it, so the reason arrives."""
    raise Refusal(reason)


class StepFailed(Exception):
    """A Program met data that it refuses. What the failed step was given is intact."""


def raise_if_from_a_handler(error: Exception) -> None:
    """Reraise an error from the user's code, which in a capture can only be a signal handler."""
    if any(is_users(x.f_code.co_filename) for x, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def failure_from(error: Exception, what: str) -> StepFailed:
    raise_if_from_a_handler(error)
    return StepFailed(f"{what} raised {error!r:.200}")


def is_users(filename: str) -> bool:
    is_pythons = filename.startswith(_PYTHON) and "-packages" not in filename
    return not (is_pythons or filename.startswith((_TORCH, OUR_FOLDER, OUR_CODE)))


def is_users_function(function: object) -> bool:
    """Whether a function's code is the user's. Its names may be copied by `functools.wraps`."""
    code = getattr(function, "__code__", None)
    return code is not None and is_users(code.co_filename)


def place_in(frames: Iterable[traceback.FrameSummary | tuple[str, str]]) -> str | None:
    """The innermost line of the user's code, among files and lines from the outermost on."""
    own = [f"{filename}:{line}" for filename, line, *_ in frames if is_users(filename)]
    return own[-1] if own else None


def place_of(node: fx.Node) -> str | None:
    return place_in(re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or ""))
