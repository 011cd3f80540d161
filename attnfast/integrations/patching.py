"""Swaps the class of a known layer for a subclass with a fused forward, and back."""

import functools
import inspect
import warnings
from typing import Any

from torch import nn

from attnfast.integrations.hosts import HOSTS, FusedForward


def patch(model: nn.Module) -> list[str]:
    """Make the known attention layers in model run fused, and return their names.

    It knows torchaudio's Tacotron2, SpeechBrain's `ContentBasedAttention` and
    `LocationAwareAttention`, and JoeyNMT's `BahdanauAttention`. The model is changed in place.
    Parameters, `state_dict` keys, `isinstance` and the layers' attributes stay as they were.
    """
    check_model(model)
    patched = []
    for name, module in model.named_modules():
        cls: type = type(module)
        if not isinstance(module, FusedForward) and (known := _host_of(cls)):
            if reason := _refusal(module, *known):
                where = f"{name or 'the model'} ({cls.__name__})"
                warnings.warn(f"attnfast.patch left {where} alone: {reason}", stacklevel=2)
                continue
            module.__class__ = _fused_class(cls)
        if isinstance(module, FusedForward):
            patched.append(name)
    if not patched:
        warnings.warn(
            f"attnfast.patch found no layer to patch in this {type(model).__name__}. For any "
            "other decoder, run it inside `with attnfast.fused(model):`",
            stacklevel=2,
        )
    return patched


def unpatch(model: nn.Module) -> list[str]:
    """Undo `patch`, and return the names of the layers that were patched."""
    check_model(model)
    restored = []
    for name, module in model.named_modules():
        if original := vars(type(module)).get("_unpatched"):
            module.__class__ = original
            restored.append(name)
    return restored


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _host_of(cls: type) -> tuple[Any, type[FusedForward]] | None:
    """The known class that cls is or extends. It is found by name, so nothing is imported."""
    for base in cls.__mro__:
        if fused := HOSTS.get(f"{base.__module__}.{base.__qualname__}"):
            return base, fused
    return None


def _refusal(module: nn.Module, host: Any, fused: type[FusedForward]) -> str | None:
    for method in fused._fused_methods:
        if method in vars(module) or getattr(type(module), method) is not getattr(host, method):
            return f"it overrides {method}"
    ours, theirs = (list(inspect.signature(cls.forward).parameters) for cls in (fused, host))
    if ours != theirs:
        return f"in this version of its library forward takes {theirs[1:]}, not {ours[1:]}"
    return fused._fused_obstacle(module)  # type: ignore[arg-type]


@functools.cache
def _fused_class(original: type) -> Any:
    known = _host_of(original)
    assert known is not None

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # This class cannot be imported by name, so a copy asks for it again.
        return _new_patched, (original,), self.__getstate__()

    def prepare_scriptable(self: nn.Module) -> nn.Module:
        unpatch(self)
        return self

    members = {
        "__module__": __name__,
        "__doc__": original.__doc__,
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": prepare_scriptable,
        "_unpatched": original,
    }
    return type(original)(original.__name__, (known[1], original), members)


def _new_patched(original: type) -> nn.Module:
    """Saved models refer to this function, so it keeps its name and its place."""
    return object.__new__(_fused_class(original))
