"""The error and the warning about a user's input, and how their messages name an argument."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_spelling: ContextVar[Callable[[str], str]] = ContextVar("spelling", default=str)


class InputError(ValueError):
    """A file or an option cannot be used. The message says why, and needs no traceback."""


class InputWarning(UserWarning):
    """The work goes on, but not quite as the user may expect."""


def notify(message: str) -> None:
    """Warn of something that the user should know. A command prints it as one line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("attnfast."):
        frame, level = frame.f_back, level + 1  # up to the user's own line
    warnings.warn(message, InputWarning, stacklevel=level)


def reason_of(error: BaseException) -> str:
    """Any error's message, on one line."""
    return " ".join(str(error).split()) or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")  # an error of torch's needs no import to be recognised
    typed = isinstance(error, (MemoryError, torch.OutOfMemoryError) if torch else MemoryError)
    # Torch's CPU allocator raises a plain RuntimeError.
    return typed or "DefaultCPUAllocator" in str(error)


def flag_of(name: str) -> str:
    """The command line's option that sets a Python argument."""
    return "--vocabulary" if name.endswith("_vocabulary") else f"--{name.replace('_', '-')}"


def argument(name: str) -> str:
    """A Python argument's name for a message. The command line has it spelled as its flag."""
    return _spelling.get()(name)


@contextmanager
def spelling_arguments(spell: Callable[[str], str]) -> Iterator[None]:
    token = _spelling.set(spell)
    try:
        yield
    finally:
        _spelling.reset(token)
