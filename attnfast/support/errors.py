"""The error for what a user can put right, and how its messages name an argument."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_spelling: ContextVar[Callable[[str], str]] = ContextVar("spelling", default=str)


class InputError(ValueError):
    """A file or an option cannot be used. The message says why, and needs no traceback."""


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
