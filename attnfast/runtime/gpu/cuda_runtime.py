"""The few calls of the CUDA runtime for which torch has no safe equivalent."""

import ctypes
import functools
import weakref
from typing import Any

import torch

from attnfast.core import torch_internals

_NON_BLOCKING = 1
_CAPTURE_MODES = ("global", "thread_local", "relaxed")
_Handle = ctypes.c_void_p


@functools.cache
def _function(name: str) -> Any:
    return getattr(ctypes.CDLL(None), f"cuda{name}")


def _call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        _function("GetLastError")()  # or torch's next launch would report it
        raise RuntimeError(f"the GPU's runtime gave error {status} in {name}")


def _made_by(name: str, *arguments: object) -> _Handle:
    _call(name, ctypes.byref(handle := _Handle()), *arguments)
    return handle


def private_stream(device: int) -> torch.cuda.Stream:
    """A new stream on the current device. Torch's own come from a pool that all threads share."""
    stream = _made_by("StreamCreateWithFlags", _NON_BLOCKING)
    return torch.cuda.ExternalStream(stream.value or 0, device)


class GraphWithoutGenerator:
    """A `torch.cuda.CUDAGraph` that leaves the random generator alone, for torches before 2.14.

    In torch 2.11, another thread's dropout raises during a capture, and for good after a failed
    one. The caller must keep the pool alive.
    """

    def capture_begin(self, pool: tuple[int, int], capture_error_mode: str) -> None:
        self._device, self._pool = torch_internals.current_cuda_device(), pool
        _call("StreamBeginCapture", self._stream(), _CAPTURE_MODES.index(capture_error_mode))
        torch_internals.begin_allocating_from(self._device, pool)

    def capture_end(self) -> None:
        torch_internals.end_allocating_from(self._device, self._pool)
        torch_internals.release_pool(self._device, self._pool)
        _call("StreamEndCapture", self._stream(), ctypes.byref(graph := _Handle()))
        try:
            self._ready = _made_by("GraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        finally:
            _function("GraphDestroy")(graph)
        weakref.finalize(self, _function("GraphExecDestroy"), self._ready).atexit = False

    def replay(self) -> None:
        if torch_internals.current_cuda_device() == self._device:
            _call("GraphLaunch", self._ready, self._stream())
        else:
            with torch.cuda.device(self._device):
                self.replay()

    def _stream(self) -> _Handle:
        return _Handle(torch_internals.current_cuda_stream(self._device))
