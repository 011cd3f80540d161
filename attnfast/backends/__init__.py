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
from attnfast.core.operands import DOT, DTYPES
from attnfast.core.torch_internals import constant_when_compiled

NAMES = ("reference", "cpu", "triton", "cuda")

# Device type -> the order of preference. For the order on GPUs, see docs/internals/gpu.md.
PREFERENCE = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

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
    for name in PREFERENCE.get(device_type, ()):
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
    with forcing(name):
        yield


@contextlib.contextmanager
def forcing(name: str | None) -> Iterator[None]:
    """As `use_backend`, unchecked. None lets each call choose again."""
    previous, forced.name = forced.name, name
    try:
        yield
    finally:
        forced.name = previous


@constant_when_compiled
def choose(device: torch.device, dtype: torch.dtype, name: str | None) -> str | None:
    """The fused backend for such tensors, or None for the reference. name forces one."""
    return cached_choice(device, dtype, name)


@constant_when_compiled
def choose_for_dot_scores(device: torch.device, dtype: torch.dtype, name: str | None) -> str | None:
    """As `choose`. Torch is fast at these too, so it takes over without a word."""
    for own in PREFERENCE.get(device.type, ()) if dtype in DTYPES else ():
        if name in (None, own) and DOT in load(own).activations and not _refusal(own, device):
            return own
    return None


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
def cached_choice(device: torch.device, dtype: torch.dtype, name: str | None) -> str | None:
    if name == "reference":
        return None
    if name is not None:
        reason = _refusal(name, device)
        if dtype not in DTYPES:
            reason = f"it runs float32, float16 and bfloat16, got {dtype}"
        if reason:
            raise RuntimeError(f"backend {name!r} cannot serve this call: {reason}")
        return name
    if dtype not in DTYPES or device.type not in PREFERENCE:
        return None
    order = PREFERENCE[device.type]
    chosen = next((name for name in order if not _refusal(name, device)), None)
    if chosen is None:
        _warn_once("; ".join(f"{name}: {_refusal(name, device)}" for name in order))
    return chosen


def _refusal(name: str, device: torch.device) -> str | None:
    backend = load(name)
    return backend.unavailable() or backend.supports(device)


@functools.cache
def _warn_once(reasons: str) -> None:
    message = f"attnfast is running its slow PyTorch reference, not a fused kernel ({reasons})"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
