"""Import optional packages, with a one-line message when one is missing."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    """An optional package is not installed."""


def require(module: str, extra: str = "translate") -> ModuleType:
    """Import `module`, which the extra named `extra` provides."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise MissingExtraError(
            f'{missing} is not installed: run pip install ".[{extra}]" in a checkout of attnfast'
        ) from None
