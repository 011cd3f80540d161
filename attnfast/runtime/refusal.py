"""Why a step runs as written, and where in the user's code the cause is."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx

from attnfast.core.torch_internals import constant_when_compiled

log = logging.getLogger("attnfast")

_TORCH, _OURS = torch.__path__[0] + os.sep, str(Path(__file__).parents[1]) + os.sep
_PYTHON = os.path.dirname(os.__file__) + os.sep


class Refusal(Exception):
    def __init__(self, reason: str, place: str | None = None) -> None:
        super().__init__(reason)
        self.place = place


class NothingToGain(Refusal):
    """Neither in it, nor in any of its parts."""


@constant_when_compiled
def refuse(reason: str) -> None:
    """For code that is being captured. Dynamo really calls it, and so the reason comes through."""
    raise Refusal(reason)


class StepFailed(Exception):
    """A Program met data that it refuses. What the failed step was given is intact."""

    def __init__(self, reason: str, steps: int = 0) -> None:
        super().__init__(reason)
        self.steps = steps  # that the same call completed before


def is_users(filename: str) -> bool:
    is_pythons = filename.startswith(_PYTHON) and "-packages" not in filename
    return not (is_pythons or filename.startswith((_TORCH, _OURS)))


def is_users_function(function: object) -> bool:
    """By its code, since `functools.wraps` gives a replacement the names of the original."""
    code = getattr(function, "__code__", None)
    return code is not None and is_users(code.co_filename)


def place_in(frames: Iterable[tuple[str, object]]) -> str | None:
    """The innermost line of the user's code, among files and lines from the outermost on."""
    own = [f"{filename}:{line}" for filename, line in frames if is_users(filename)]
    return own[-1] if own else None


def place_of(node: fx.Node) -> str | None:
    return place_in(re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or ""))
