"""Makes torch.jit.script say what to use, where it would stop at some line of our source."""

from typing import Any, NoReturn, TypeVar

Thing = TypeVar("Thing")


def not_scriptable(thing: Thing) -> Thing:
    """Decorates a function or a layer."""
    target: Any = thing

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(
            "torch.jit.script cannot compile attnfast's layers and functions; use "
            "torch.export.export, whose result needs nothing of attnfast"
        )

    target.__prepare_scriptable__ = refuse
    return thing
