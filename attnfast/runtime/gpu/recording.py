"""Records work on a GPU as a CUDA graph, without harm to the process if that fails."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from attnfast.core import events, torch_internals
from attnfast.runtime.gpu import cuda_runtime
from attnfast.runtime.refusal import Refusal, StepFailed

_new_graph: Any = (
    torch.cuda.CUDAGraph if torch.__version__ >= "2.14" else cuda_runtime.GraphWithoutGenerator
)
_pool_was_released = threading.Event()


def _release(device: int, pool: tuple[int, int]) -> None:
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

    def is_used_by_allocator(self) -> bool:
        """Whether torch caches memory. Otherwise it would free a graph's at once."""
        torch_internals.begin_allocating_from(self.device, self.id)
        try:
            probe = torch.empty(1, device=torch.device("cuda", self.device))
        finally:
            torch_internals.end_allocating_from(self.device, self.id)
            torch_internals.release_pool(self.device, self.id)
        return any(probe.data_ptr() in segment for segment in self.segments())

    def segments(self) -> list[range]:
        segments = torch.cuda.memory_snapshot(self.id, include_traces=False)
        return [range(x["address"], x["address"] + x["total_size"]) for x in segments]


class Graph:
    """Work captured in the current stream, with its temporary tensors in the pool."""

    def __init__(self, work: Callable[[], None], pool: Pool) -> None:
        self._graph, self.pool = _new_graph(), pool
        # Under a stricter mode the collector could spoil a capture, by freeing some other graph.
        self._graph.capture_begin(pool.id, capture_error_mode="relaxed")
        try:
            work()
        finally:
            self._graph.capture_end()
            pool.nbytes = sum(map(len, pool.segments()))

    def replay(self, work: Callable[[], object]) -> None:
        """`work` is what it has recorded, which a profile runs in its place to see the parts."""
        if events.is_profiling():
            events.current.replay(self._graph.replay, work)
        else:
            self._graph.replay()


class _Recorder:
    """Records the graphs of one stream. They run one after another, and so can share their pool.

    Torch takes a pool for a further capture only while a graph in it lives.
    """

    def __init__(self, device: int, _stream: int) -> None:
        self._device, self._stream = device, cuda_runtime.private_stream(device)
        # Torch keeps a cuBLAS workspace for each stream, outlasting graphs, and anyone may drop it.
        self._workspaces = Pool(device)
        self._sharing: weakref.WeakSet[Graph] = weakref.WeakSet()

    def record(self, work: Callable[[], None], shares_pool: bool) -> Graph:
        if not self._workspaces.is_used_by_allocator():
            raise RuntimeError("torch's caching allocator is not in use")
        self._use_cublas()  # which makes this thread's handle
        sibling = next(iter(self._sharing), None) if shares_pool else None
        with torch.cuda.stream(self._stream):
            # So that the workspace lies in that pool. This graph is never replayed.
            self._in_workspaces = Graph(self._use_cublas, self._workspaces)
            graph = Graph(work, sibling.pool if sibling else Pool(self._device))
        if shares_pool:
            self._sharing.add(graph)
        return graph

    def _use_cublas(self) -> None:
        square = torch.empty(16, 16, dtype=torch.float32, device=self._stream.device)
        functional.linear(square @ square, square, square[0])


_recorder = functools.cache(_Recorder)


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
