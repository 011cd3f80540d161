"""Keeps the CUDA graphs of each shape, with the tensors that they work on.

A graph holds addresses. It reads weights where they lie, so their addresses are in its key, and it
goes when one of them is freed. All else is copied into the bucket's own tensors.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnfast.core import events, torch_internals
from attnfast.program.ir import View, extent, views_in, written_by
from attnfast.runtime import definitions
from attnfast.runtime.gpu import recording
from attnfast.runtime.gpu.stages import GraphExecutable
from attnfast.runtime.interpreter import Frame, dtype_of
from attnfast.runtime.refusal import Refusal
from attnfast.runtime.state import Symbols

# For the buckets of a process, with all that torch has reserved for the pools of their graphs.
MOST_BYTES, MOST_BUCKETS = 512 << 20, 256
# A pool never shrinks, so work with more temporary bytes than this gets one that goes with it.
MOST_SHARED_SCRATCH = MOST_BYTES // 8
_MOST_ATTEMPTS = 3

Inputs = Mapping[int, Tensor]  # by their buffers
_kept: dict[Hashable, "Bucket"] = {}
_uses = itertools.count()
_Made = TypeVar("_Made", bound="Bucket")


class Replay:
    """Work that is the same at every run: it is done directly, until it has been recorded."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._attempts, self.failure = device, 0, ""
        self.graph: recording.Graph | None = None
        self.scratch_bytes = 0  # of the work's temporary tensors, as far as they are known

    @property
    def is_out_of_attempts(self) -> bool:
        return self.graph is None and self._attempts == _MOST_ATTEMPTS

    @property
    def shares_pool(self) -> bool:
        return self.scratch_bytes <= MOST_SHARED_SCRATCH

    def record(self, work: Callable[[], None]) -> None:
        """Record work that has been done directly before, or raise a `Refusal`."""
        if self.is_out_of_attempts:
            raise Refusal(self.failure)
        self._attempts += 1
        try:
            self.graph = recording.record(work, self._device, self.shares_pool)
        except Refusal as refusal:
            self.failure = str(refusal)
            raise


class Bucket:
    """A Program's tensors at fixed addresses, for one set of sizes, and the graphs that use them.

    It holds none of the user's tensors.
    """

    def __init__(
        self, executable: GraphExecutable, symbols: Symbols, copied: Inputs, kept: Sequence[View]
    ) -> None:
        """Make buffers for inputs like those `copied`, and for `kept` results of a replay."""
        self.executable, self.device, self._symbols = executable, executable.device, symbols
        self.nbytes, self.last_use, self.in_use = 0, next(_uses), threading.Lock()
        self.once, self.step = Replay(self.device), Replay(self.device)
        self.buffers = {at: self.new_for(x) for at, x in copied.items()}
        frame, program = executable.frame(symbols), executable.program
        for replay, part in ((self.once, program.once), (self.step, program.step)):
            replay.scratch_bytes = frame.bytes_in(written_by(part).values())
        drawn = views_in(executable.draws)
        for view in (*kept, *drawn):
            length = frame.size(view.offset) + extent(*frame.layout(view))
            self.buffers[view.buffer] = self.new([length], dtype_of(view), view.device)
        for view in drawn:
            self.buffers[view.buffer].fill_(1)
        frame.buffers |= self.buffers
        self._draws = [(x.name, *frame.bound(x)) for x in executable.draws]

    def frame(self, weights: Inputs | None = None) -> Frame:
        frame = self.executable.frame(self._symbols)
        frame.buffers |= {**(weights or {}), **self.buffers}
        frame.fixed = set(self.buffers)
        return frame

    def draw(self) -> None:
        for name, arguments, results in self._draws:
            drawn = definitions.function_of(name)(results[0].clone, arguments)
            for result, numbers in zip(results, drawn, strict=True):
                result.copy_(numbers)

    def new(self, shape: Sequence[int], dtype: torch.dtype, device: object = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=str(device or self.device))
        self.nbytes += tensor.nbytes
        return tensor

    def new_for(self, tensor: Tensor) -> Tensor:
        """A buffer into which the `memory_of` such a tensor can be copied."""
        return self.new(memory_of(tensor).shape, tensor.dtype, tensor.device)

    def keep(self, key: Hashable, weights: Iterable[Tensor]) -> None:
        storages = [x.untyped_storage() for x in weights]
        self._watches = [weakref.ref(x, lambda _: _kept.pop(key, None)) for x in storages]
        _kept[key] = self

    def is_worth_recording(self, replay: Replay) -> bool:
        """Whether the graph's own pool could be kept. Larger work keeps a GPU busy anyway."""
        return replay.shares_pool or self.nbytes + replay.scratch_bytes <= MOST_BYTES


def memory_of(tensor: Tensor) -> Tensor:
    """A tensor's memory from its first element to its last, as a Program's buffer is."""
    is_dense = tensor.is_contiguous()
    return tensor if is_dense else tensor.as_strided([extent(tensor.shape, tensor.stride())], [1])


def setting_of(device: torch.device) -> Hashable:
    """What a graph depends on, and Dynamo's guards do not know of."""
    cudnn: Any = torch.backends.cudnn
    precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    return device.index, torch_internals.current_cuda_stream(device.index), precisions


def find(key: Hashable) -> Bucket | None:
    if (bucket := _kept.get(key)) is not None:
        bucket.last_use = next(_uses)
        if events.is_profiling():
            events.current.note_memory(bucket.nbytes)
    return bucket


def _bytes_of(*buckets: Bucket, with_shared_pools: bool = True) -> int:
    replays = [x for bucket in buckets for x in (bucket.once, bucket.step)]
    pools = {x.graph.pool for x in replays if x.graph and (with_shared_pools or not x.shares_pool)}
    return sum([x.nbytes for x in buckets]) + sum([x.nbytes for x in pools])


def kept_bytes() -> int:
    return _bytes_of(*_kept.copy().values())


def _is_within_bounds() -> bool:
    return len(_kept) <= MOST_BUCKETS and kept_bytes() <= MOST_BYTES


def _is_oversized(bucket: Bucket) -> bool:
    takes_half = _bytes_of(bucket, with_shared_pools=False) > MOST_BYTES // 2
    return takes_half or not bucket.is_worth_recording(bucket.step)


def trim() -> None:
    """Evict buckets down to the bounds: first any oversized one, then the least recently used."""
    if not _is_within_bounds():
        ranks = {key: (not _is_oversized(x), x.last_use) for key, x in _kept.copy().items()}
        for key in sorted(ranks, key=ranks.__getitem__):
            _kept.pop(key, None)
            if _is_within_bounds():
                break
    recording.free_released_pools()


def made(make: Callable[[], _Made]) -> _Made:
    """Make a bucket, or refuse: its tensors come on top of what the step needs as written."""
    try:
        with torch.inference_mode(False), torch.no_grad():  # or only that mode could write to them
            return make()
    except torch.OutOfMemoryError:
        _kept.clear()
        raise Refusal("the device has no memory for a graph's own tensors") from None
