"""Records work on a GPU as a graph, through the runtime's own calls.

torch.cuda.CUDAGraph would put the default generator into a state in which another thread's dropout
raises, and leave it so if the capture failed. It also records on a stream that others may be given.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from attnfast.core import torch_internals
from attnfast.engine.refusal import Refusal, StepFailed

_NON_BLOCKING = 1
# Under a stricter mode the collector could spoil a capture, by freeing some other graph.
_RELAXED = 2
_Handle = ctypes.c_void_p
_pool_was_released = threading.Event()


@functools.cache
def _function(name: str) -> Any:
    return getattr(ctypes.CDLL(None), f"cuda{name}")


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        _function("GetLastError")()  # or torch's next launch would report it
        raise RuntimeError(f"the GPU's runtime gave error {status} in {name}")


def _made_by(name: str, *arguments: Any) -> _Handle:
    _call(name, ctypes.byref(handle := _Handle()), *arguments)
    return handle


def _release(device: int, pool: Any) -> None:
    torch_internals.release_pool(device, pool)
    _pool_was_released.set()


def free_released_pools() -> None:
    """Give the device back the pools that have no graph left.

    Torch keeps them reserved and allocates nothing from them. It is not done as a pool goes, since
    the collector may run in the middle of a capture.
    """
    if _pool_was_released.is_set():
        _empty_cache()


def _empty_cache() -> None:
    with torch_internals.delaying_device_waits():  # it waits for the device
        _pool_was_released.clear()
        torch.cuda.empty_cache()


class Pool:
    """Memory that only graphs use. `nbytes` is what torch has reserved for it."""

    def __init__(self, device: int) -> None:
        self.device, self.id, self.nbytes = device, torch.cuda.graph_pool_handle(), 0
        torch_internals.begin_allocating_from(device, self.id)
        torch_internals.end_allocating_from(device, self.id)
        weakref.finalize(self, _release, device, self.id).atexit = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        torch_internals.begin_allocating_from(self.device, self.id)
        try:
            yield
        finally:
            torch_internals.end_allocating_from(self.device, self.id)
            torch_internals.release_pool(self.device, self.id)
            self.nbytes = sum(map(len, self._segments()))

    def is_used_by_allocator(self) -> bool:
        """Without its cache, torch would free a graph's memory at once."""
        with self.in_use():
            probe = torch.empty(1, device=torch.device("cuda", self.device))
        return any(probe.data_ptr() in segment for segment in self._segments())

    def _segments(self) -> list[range]:
        segments = torch.cuda.memory_snapshot(self.id, include_traces=False)
        return [range(x["address"], x["address"] + x["total_size"]) for x in segments]


class Graph:
    """It is replayed in the stream that was current when it was recorded."""

    def __init__(self, graph: _Handle, pool: Pool, stream: int) -> None:
        self.pool, self._stream = pool, _Handle(stream)
        self._ready = _made_by("GraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        weakref.finalize(self, _function("GraphExecDestroy"), self._ready).atexit = False

    def replay(self) -> None:
        if torch_internals.current_cuda_device() != self.pool.device:
            with torch.cuda.device(self.pool.device):
                self.replay()
        elif torch_internals.is_profiling():
            with torch_internals.profiled_as_operator("attnfast graph"):
                _call("GraphLaunch", self._ready, self._stream)
        else:
            _call("GraphLaunch", self._ready, self._stream)


class _StreamCapture:
    """For the graphs of one stream. They run one after another, and so can share their pool."""

    def __init__(self, device: int, stream: int) -> None:
        self._device, self._replays_in = device, stream
        self._own = _made_by("StreamCreateWithFlags", _NON_BLOCKING)
        self._stream = torch.cuda.ExternalStream(self._own.value or 0, device)
        # Torch keeps a cuBLAS workspace for each stream, outlasting graphs, and anyone may drop it.
        self._workspaces = Pool(device)
        self._pool: Callable[[], Pool | None] = lambda: None

    def record(self, work: Callable[[], None], shares_pool: bool) -> Graph:
        if not self._workspaces.is_used_by_allocator():
            raise RuntimeError("torch's caching allocator is not in use")
        self._use_cublas()  # which makes this thread's handle
        with self._captured(self._use_cublas, self._workspaces):
            pass  # so that the workspace lies in that pool, and no kernel has touched it
        if shares_pool:
            pool = self._pool() or Pool(self._device)
            self._pool = weakref.ref(pool)
        else:
            pool = Pool(self._device)
        with self._captured(work, pool) as graph:
            return Graph(graph, pool, self._replays_in)

    def _use_cublas(self) -> None:
        square = torch.empty(16, 16, dtype=torch.float32, device=self._stream.device)
        functional.linear(square @ square, square, square[0])

    @contextlib.contextmanager
    def _captured(self, work: Callable[[], None], pool: Pool) -> Iterator[_Handle]:
        graph = _Handle()
        try:
            with torch.cuda.stream(self._stream), pool.in_use():
                _call("StreamBeginCapture", self._own, _RELAXED)
                try:
                    work()
                finally:
                    _call("StreamEndCapture", self._own, ctypes.byref(graph))
            yield graph
        finally:
            if graph:
                _function("GraphDestroy")(graph)


_recorder = functools.cache(_StreamCapture)


def record(work: Callable[[], None], device: torch.device, shares_pool: bool) -> Graph:
    """A graph of the work, none of which is done now. It must have run once, to load its kernels.

    After a `Refusal`, all is as it was.
    """
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        raise Refusal(f"torch's allocator is {allocator}, which has no private pools")
    try:
        # A wait for the whole device is an error during any capture, in whichever thread.
        with torch_internals.delaying_device_waits(), torch.cuda.device(device):
            stream = torch_internals.current_cuda_stream(device.index)
            recorder = _recorder(device.index, stream)
            try:
                return recorder.record(work, shares_pool)
            except (torch.OutOfMemoryError, StepFailed) as error:
                if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
                    raise
            _empty_cache()  # which torch would do itself, except in a capture
            return recorder.record(work, shares_pool)
    except (AttributeError, RuntimeError, StepFailed) as error:
        raise Refusal(f"its capture failed ({error.__context__ or error!r:.200})") from None
