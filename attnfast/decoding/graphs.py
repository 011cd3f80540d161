"""Replays a search's whole step as a CUDA graph, and keeps graphs for later searches.

A graph holds addresses and numbers, and runs no Python. Whether that is right for a user's step is
proved, not assumed: a step is run while its operators are recorded, with the addresses of all
tensors that it did not make. It is captured once two steps in a row have the same record, and an
earlier search's graph is replayed only if it has this search's record.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnfast.core import torch_internals
from attnfast.core.arguments import Keys
from attnfast.decoding import repeats, state
from attnfast.decoding.search import Search
from attnfast.memory import Memory

_MOST_KEPT = 16
_LONGEST_PATH = 4096  # under a graph, each step looks for n-grams in the longest possible output
_ARRAYS = ("beams", "clock", "permitted", "paths", "state")


class Obstacle(Exception):
    """Why a step cannot be a graph."""


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """What replays the device's part of work(), which is not done now."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
    return graph.replay


def can_capture_on(device: torch.device) -> bool:
    return device.type == "cuda"


class _Record(torch_internals.DispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.calls: list[tuple[Any, ...]] = []
        self.obstacle: str | None = None
        # An empty tensor is for a kernel that is no operator, and that may read anything.
        self.is_complete = True
        self._made: dict[int, int] = {}
        self._held: list[Tensor] = []  # so that no id and no address comes twice

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = torch_internals.tree_leaves((args, kwargs))
        self.calls.append((op, *map(self._described, given)))
        result = op(*args, **(kwargs or {}))
        made = [x for x in torch_internals.tree_leaves(result) if isinstance(x, Tensor)]
        tensors = [x for x in given if isinstance(x, Tensor)]
        if any(x.device != self.device for x in tensors + made):
            self.obstacle = f"its {op} uses a tensor that is not on {self.device}"
        elif _waits(op, tensors):
            self.obstacle = f"its {op} waits for the device"
        self.is_complete &= "empty" not in str(op)
        for tensor in made:
            self._made[id(tensor)] = len(self._held)
            self._held.append(tensor)
        self._held += tensors
        return result

    def _described(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return repr(argument)  # in which NaN equals NaN, and 1 differs from 1.0
        if id(argument) in self._made:
            return self._made[id(argument)]
        if torch_internals.storage_of(argument) is None:
            return object()  # it has no one address, so it equals nothing
        return argument.data_ptr(), argument.shape, argument.stride(), argument.dtype


def _waits(op: Any, tensors: list[Tensor]) -> bool:
    if op is torch.ops.aten.index.Tensor or "index_put" in str(op):
        return any(index.dtype == torch.bool for index in tensors[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


@dataclass
class _Bucket:
    """Fixed tensors for the searches of one shape, and the graph that works on them."""

    buffers: list[Tensor]
    calls: list[tuple[Any, ...]] | None = None
    replay: Callable[[], None] | None = None


# A search takes its bucket out while it runs, so no two share one.
_kept: OrderedDict[Any, _Bucket] = OrderedDict()
_lock = threading.Lock()


def _memory_tensors(memory: Any) -> list[Tensor]:
    if not isinstance(memory, Memory):
        raise Obstacle(f"its state holds a {type(memory).__name__}")
    return [x for x in memory._current_plan().keys[:4] if x is not None]


def _layout(arrays: Any) -> list[Any]:
    """A memory is never written to, so it must stay the same object."""
    pairs = state.leaves(arrays)
    return [(name, (x.shape, x.dtype) if isinstance(x, Tensor) else id(x)) for name, x in pairs]


class Replayer:
    """Takes over a search that has made its first step. The batch grows to a power of two."""

    def __init__(self, search: Search) -> None:
        self.search = search
        if search.paths is not None and max(search.limits) > _LONGEST_PATH:
            raise Obstacle(f"no_repeat_ngram needs a max_length of at most {_LONGEST_PATH:,}")
        for _, leaf in state.leaves(search.state):
            if state.is_memory(leaf):
                _memory_tensors(leaf)
        self._pad()
        tensors = [
            tensor
            for _, leaf in state.leaves(self._arrays())
            for tensor in ([leaf] if isinstance(leaf, Tensor) else _memory_tensors(leaf))
        ]
        self._key = (
            getattr(search.step, "__code__", type(search.step)),
            search.rules,
            search.device,
            torch.is_inference_mode_enabled(),
            *[(x.shape, x.dtype) for x in tensors],
        )
        with _lock:
            kept = _kept.pop(self._key, None)
        self._bucket = kept or _Bucket([x.new_empty(x.shape) for x in tensors])
        self._move_into(self._bucket.buffers)
        self._last: _Record | None = None
        self._is_proven, self._is_reusable = False, True

    def advance(self) -> None:
        """One step. It has been made even if this raises an Obstacle."""
        bucket, search = self._bucket, self.search
        if not self._is_proven:
            return self._prove()
        if bucket.replay is None:
            with _Record(search.device):  # so that each call takes the route that was proved
                bucket.replay = capture(self._advance_in_place, search.device)
        else:
            search.steps += 1
        bucket.replay()

    def release(self) -> None:
        if self._is_reusable:
            with _lock:
                _kept[self._key] = self._bucket
                while len(_kept) > _MOST_KEPT:
                    _kept.popitem(last=False)

    def _prove(self) -> None:
        bucket, last = self._bucket, self._last
        with _Record(self.search.device) as record:
            self._advance_in_place()
        if record.obstacle:
            raise Obstacle(record.obstacle)
        if last is not None and last.calls != record.calls:
            raise Obstacle("its operators, numbers or outside tensors change from step to step")
        if record.calls != bucket.calls:
            bucket.calls, bucket.replay = record.calls, None
        self._is_proven = last is not None or bucket.replay is not None
        self._last = None if self._is_proven else record
        self._is_reusable = record.is_complete

    def _advance_in_place(self) -> None:
        search = self.search
        fixed = search.paths, search.state
        search.advance()
        new = search.paths, search.state
        if _layout(new) != _layout(fixed):
            raise Obstacle("its state changes in shape, in dtype or in its memories")
        for (_, buffer), (_, part) in zip(state.leaves(fixed), state.leaves(new), strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(part)
        search.paths, search.state = fixed

    def _arrays(self) -> list[Any]:
        return [getattr(self.search, name) for name in _ARRAYS]

    def _pad(self) -> None:
        """Add stopped copies of the first sentence, and give every slot a state of its own."""
        search = self.search
        count = len(search.limits)
        if padding := (1 << (count - 1).bit_length()) - count:
            search.keep([*range(count), *[0] * padding])
            search.beams.widths[count:].zero_()
        origins = search.beams.origins
        search.paths, search.state = (
            state.followed(x, origins, search.stepped) for x in (search.paths, search.state)
        )
        if search.paths is not None:
            search.paths = repeats.with_room(search.paths, max(search.limits))
        origins.copy_(torch.arange(origins.numel(), device=search.device).view_as(origins))
        search.stepped = tuple(origins.shape)  # type: ignore[assignment]

    def _move_into(self, buffers: list[Tensor]) -> None:
        free = iter(buffers)

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return next(free).copy_(leaf)
            keys = leaf._current_plan().keys
            # Not `reused`: all that derives from the keys is then made inside the graph.
            return leaf._with_keys(Keys(*state.mapped(keys[:4], move), *keys[4:]), reused=False)

        for name, moved in zip(_ARRAYS, state.mapped(self._arrays(), move), strict=True):
            setattr(self.search, name, moved)
