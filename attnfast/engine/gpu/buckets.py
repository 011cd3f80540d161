"""Keeps the graphs of each shape, with the tensors that they work on.

A graph holds addresses. It reads weights where they lie, so their addresses are in its key, and it
goes when one of them is freed. All else is copied into the bucket's own tensors.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.core import torch_internals
from attnfast.engine.gpu import recording
from attnfast.engine.interpreter import span_of
from attnfast.engine.refusal import Refusal

# For the buckets of a process, with the pools of their graphs.
MOST_BYTES, MOST_BUCKETS = 512 << 20, 256
_MOST_ATTEMPTS = 3

_kept: dict[Hashable, "Bucket"] = {}
_uses = itertools.count()


class Replay:
    """Work that is the same at every run: it is done directly, until it has been recorded."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._attempts, self.failure = device, 0, ""
        self.graph: recording.Graph | None = None

    @property
    def is_out_of_attempts(self) -> bool:
        return self.graph is None and self._attempts == _MOST_ATTEMPTS

    def record(self, work: Callable[[], None]) -> None:
        """It may raise a `Refusal`. Other devices have no graphs, and go on working directly."""
        if self.is_out_of_attempts:
            raise Refusal(self.failure)
        if self._device.type == "cuda":
            self._attempts += 1
            try:
                self.graph = recording.record(work, self._device)
            except Refusal as refusal:
                self.failure = str(refusal)
                raise
            _trim()


class Bucket:
    """It holds none of the user's tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.nbytes, self.last_use = device, 0, next(_uses)
        self.once, self.step = Replay(device), Replay(device)
        self.in_use = threading.Lock()
        self._watches: list[Any] = []

    def new(self, shape: Sequence[int], dtype: torch.dtype, device: Any = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device or self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def new_for(self, tensor: Tensor) -> Tensor:
        """A buffer of a Program, to be given its `memory_of`."""
        return self.new(memory_of(tensor).shape, tensor.dtype, tensor.device)

    def keep(self, key: Hashable, weights: Iterable[Tensor]) -> None:
        storages = [x.untyped_storage() for x in weights]
        self._watches = [weakref.ref(x, lambda _: _kept.pop(key, None)) for x in storages]
        _kept[key] = self
        _trim()


def memory_of(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else span_of(tensor)


def setting_of(device: torch.device) -> Hashable:
    """What a graph depends on, and Dynamo's guards do not know of."""
    if device.type != "cuda":
        return None
    cudnn: Any = torch.backends.cudnn
    precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    return device.index, torch_internals.current_cuda_stream(device.index), precisions


def find(key: Hashable) -> Bucket | None:
    if (bucket := _kept.get(key)) is not None:
        bucket.last_use = next(_uses)
    return bucket


def kept_bytes() -> int:
    buckets = list(_kept.copy().values())
    graphs = [x.graph for bucket in buckets for x in (bucket.once, bucket.step)]
    pools = {graph.pool for graph in graphs if graph}
    return sum([x.nbytes for x in buckets]) + sum([x.nbytes for x in pools])


def _trim() -> None:
    """One that is too large by itself goes first, and then those that were used longest ago."""
    ages = {key: (x.nbytes <= MOST_BYTES, x.last_use) for key, x in _kept.copy().items()}
    for key in sorted(ages, key=ages.__getitem__):
        if len(_kept) <= MOST_BUCKETS and kept_bytes() <= MOST_BYTES:
            return
        _kept.pop(key, None)


def made(make: Callable[[], Any]) -> Any:
    """A bucket's tensors come on top of what the step needs as written."""
    try:
        with torch.inference_mode(False), torch.no_grad():  # or only that mode could write to them
            return make()
    except torch.OutOfMemoryError:
        _kept.clear()
        raise Refusal("the device has no memory for a graph's own tensors") from None
