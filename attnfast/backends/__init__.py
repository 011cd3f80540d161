"""Which backend serves a call."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from attnfast.backends.base import Backend
from attnfast.core.operands import DTYPES
from attnfast.core.torch_internals import constant_when_compiled

NAMES = ("reference", "cpu", "triton", "cuda")

# Up to this many queries a call is a decoding step, bound by reading keys and values.
FEW_QUERIES = 16

# Device type -> the order of preference (for a step, for many queries).
# For the order on GPUs, see docs/architecture.md.
PREFERENCE = {
    "cpu": (("cpu",), ("cpu",)),
    "cuda": (("cuda", "triton"), ("cuda", "triton")),
}

# The backends that serve (a step, many queries).
Choice = tuple[str, str]

loaded: dict[str, Backend] = {}


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


forced = _Forced()


def load(name: str) -> Backend:
    """Import a fused backend on first use, so that `import attnfast` stays light."""
    if name not in loaded:
        loaded[name] = importlib.import_module(f"{__name__}.{name}").create()
    return loaded[name]


def available_backends() -> dict[str, str | None]:
    """Map each backend's name to None if it is usable here, else to the reason it is not."""
    return {name: None if name == "reference" else load(name).unavailable() for name in NAMES}


def for_decoding(device_type: str) -> Backend | None:
    """The one that has `operations` on such a device, unless another is forced."""
    for name in PREFERENCE.get(device_type, ((),))[0]:
        if forced.name in (None, name):
            backend = load(name)
            if backend.operations and not backend.unavailable():
                return backend
    return None


def triton_for(device: torch.device) -> Any:
    """The backend for all of a GPU's step but attention, or None where torch must do that."""
    if forced.name == "triton" or (device.type == "cuda" and forced.name != "reference"):
        return _if_it_serves(load("triton"), device)
    return None


@functools.lru_cache(64)
def _if_it_serves(backend: Backend, device: torch.device) -> Backend | None:
    reason = backend.unavailable() or backend.supports(device)
    if reason and device.type == "cuda":
        _warn_once(f"triton, for products and the search: {reason}")
    return None if reason else backend


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's attention calls on one backend, or raise if it cannot serve them."""
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(map(repr, NAMES))}, got {name!r}")
    if name != "reference" and (reason := load(name).unavailable()):
        raise RuntimeError(f"backend {name!r} is not available: {reason}")
    previous, forced.name = forced.name, name
    try:
        yield
    finally:
        forced.name = previous


@constant_when_compiled
def choose(device: torch.device, dtype: torch.dtype, name: str | None) -> Choice | None:
    """The fused backends for such tensors, or None for the reference. name forces one."""
    return cached_choice(device, dtype, name)


@constant_when_compiled
def lacking(name: str, *features: str) -> tuple[str, ...]:
    """Those of these kernels, activations and operands that the backend does not declare."""
    declared = load(name).features
    return () if declared.issuperset(features) else tuple(x for x in features if x not in declared)


@constant_when_compiled
def refuse(name: str, features: tuple[str, ...]) -> None:
    """Raise if the backend was forced. Otherwise the caller goes on with the reference."""
    reason = f"it lacks {', '.join(features)}"
    if forced.name is not None:
        raise RuntimeError(f"backend {name!r} cannot serve this call: {reason}")
    _warn_once(f"{name}: {reason}")


@functools.cache
def cached_choice(device: torch.device, dtype: torch.dtype, name: str | None) -> Choice | None:
    if name == "reference":
        return None
    if name is not None:
        reason = _refusal(name, device)
        if dtype not in DTYPES:
            reason = f"it runs float32, float16 and bfloat16, got {dtype}"
        if reason:
            raise RuntimeError(f"backend {name!r} cannot serve this call: {reason}")
        return name, name
    if dtype not in DTYPES or device.type not in PREFERENCE:
        return None
    few, many = (
        next((name for name in order if not _refusal(name, device)), None)
        for order in PREFERENCE[device.type]
    )
    if few is None or many is None:
        _warn_once("; ".join(f"{n}: {_refusal(n, device)}" for n in PREFERENCE[device.type][0]))
        return None
    return few, many


def _refusal(name: str, device: torch.device) -> str | None:
    backend = load(name)
    return backend.unavailable() or backend.supports(device)


@functools.cache
def _warn_once(reasons: str) -> None:
    message = f"attnfast is running its slow PyTorch reference, not a fused kernel ({reasons})"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
