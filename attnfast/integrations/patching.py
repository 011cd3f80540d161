"""Serves a model's repeated calls for good, in every thread."""

import warnings
import weakref
from typing import Any

from torch import nn

from attnfast.integrations import methods
from attnfast.integrations.serving import PATCH, served
from attnfast.support.moved import add_moved_names

add_moved_names(__name__)


def patch(model: nn.Module) -> list[str]:
    """As `fused`, in every thread and task, until `unpatch`. Copies and pickles stay patched.

    Returns the names of the modules that it may serve.
    """
    check_model(model)
    patched = []
    for name, module, names in methods.candidates(model):
        vars(module)[PATCH] = Patch(type(module), names)
        patched.append(name)
    if not patched:
        kind = type(model).__name__
        warnings.warn(f"attnfast.patch found no layer to serve in this {kind}", stacklevel=2)
    return patched


def unpatch(model: nn.Module) -> list[str]:
    """Undo `patch`, and return the names of the modules that were patched."""
    check_model(model)
    restored = []
    for name, module in model.named_modules():
        if vars(module).pop(PATCH, None) is not None:
            served(module).forget_tensors()
            restored.append(name)
    return restored


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


class Patch:
    """Keeps these methods of a class wrapped, for as long as it lives."""

    def __init__(self, kind: type, names: tuple[str, ...]) -> None:
        wrapped = methods.methods_of(kind, names)
        self._arguments = kind, names
        methods.wrap(wrapped)
        weakref.finalize(self, methods.release, wrapped)

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, self._arguments


def empty_patched_module(original: type) -> nn.Module:
    """What a stored pickle fills, where it has a patched subclass of `original`."""
    module: Any = object.__new__(original)
    vars(module)[PATCH] = Patch(original, ("forward",))
    return module
