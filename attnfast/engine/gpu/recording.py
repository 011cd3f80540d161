"""Records work on a GPU as a graph, through the runtime's own calls.

torch.cuda.CUDAGraph would put the default generator into a state in which another thread's dropout
raises, and leave it so if the capture failed. It also records on a stream that others may be given.
"""

import contextlib
import ctypes
import functools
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


@functools.cache
def _function(name: str) -> Any:
    return getattr(ctypes.CDLL(None), ("hip" if torch.version.hip else "cuda") + name)


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        _function("GetLastError")()  # or torch's next launch would report it
        raise RuntimeError(f"the GPU's runtime gave error {status} in {name}")


def _made_by(name: str, *arguments: Any) -> _Handle:
    _call(name, ctypes.byref(handle := _Handle()), *arguments)
    return handle


class Pool:
    """Memory that only graphs use. Torch may free it once this object has gone."""

    def __init__(self, device: int) -> None:
        self.device, self.id, self.nbytes = device, torch.cuda.graph_pool_handle(), 0
        torch_internals.begin_allocating_from(device, self.id)
        torch_internals.end_allocating_from(device, self.id)
        weakref.finalize(self, torch_internals.release_pool, device, self.id).atexit = False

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
        if torch_internals.current_cuda_device() == self.pool.device:
            _call("GraphLaunch", self._ready, self._stream)
        else:
            with torch.cuda.device(self.pool.device):
                self.replay()


class _StreamCapture:
    """For the graphs of one stream. They run one after another, and so can share their pool."""

    def __init__(self, device: int, stream: int) -> None:
        self._device, self._replays_in = device, stream
        self._own = _made_by("StreamCreateWithFlags", _NON_BLOCKING)
        self._stream = torch.cuda.ExternalStream(self._own.value or 0, device)
        # Torch keeps a cuBLAS workspace for each stream, outlasting graphs, and anyone may drop it.
        self._workspaces = Pool(device)
        self._pool: Callable[[], Pool | None] = lambda: None

    def record(self, work: Callable[[], None]) -> Graph:
        if not self._workspaces.is_used_by_allocator():
            raise RuntimeError("torch's caching allocator is not in use")
        self._use_cublas()  # which makes this thread's handle
        with self._captured(self._use_cublas, self._workspaces):
            pass  # so that the workspace lies in that pool, and no kernel has touched it
        pool = self._pool() or Pool(self._device)
        self._pool = weakref.ref(pool)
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


def record(work: Callable[[], None], device: torch.device) -> Graph:
    """None of the work is done now. It must have run once, so that its kernels are loaded.

    After a `Refusal`, all is as it was.
    """
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        raise Refusal(f"torch's allocator is {allocator}, which has no private pools")
    try:
        # A wait for the whole device is an error during any capture, in whichever thread.
        with torch_internals.delaying_device_waits(), torch.cuda.device(device):
            stream = torch_internals.current_cuda_stream(device.index)
            return _recorder(device.index, stream).record(work)
    except (AttributeError, RuntimeError, StepFailed) as error:
        raise Refusal(f"its capture failed ({error.__context__ or error!r:.200})") from None
