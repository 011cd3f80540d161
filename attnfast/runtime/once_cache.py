"""Keeps the results of `once` between calls, for as long as its inputs keep their bytes.

An address or a version proves nothing: NumPy, `.data` and a CUDA graph all write without a trace.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast import backends
from attnfast.memory import snapshot
from attnfast.runtime.state import CaptureState, Note

_INTEGERS = {x.itemsize: x for x in (torch.uint8, torch.int16, torch.int32, torch.int64)}


class Entry:
    """Private copies of the inputs of one evaluation. The caller fills in what it computes."""

    def __init__(self, inputs: Sequence[Tensor], rows: int, fixed: list[int]) -> None:
        self.copies, self.rows, self.fixed = [snapshot(x.detach()) for x in inputs], rows, fixed
        backend: Any = all(x.is_cpu for x in inputs) and backends.for_decoding("cpu")
        self.same_bytes = backend.same_bytes if backend else same_bytes_in_torch
        self.results: Any = None
        self.has_lasting_inputs = False  # they came again, and not just equal ones


class OnceCache(NamedTuple):
    identity: str  # the same for two captures whose `once` gives the same results
    fixed: list[int]  # the places of the symbols that it depends on, other than `rows`
    rows: int | None  # the place of a symbol for whose smaller values the first rows will do
    notes: list[Note]

    def rows_in(self, symbols: Sequence[int]) -> int:
        return 1 if self.rows is None else symbols[self.rows]

    def find(
        self, state: CaptureState, inputs: list[Tensor], symbols: Sequence[int]
    ) -> Entry | None:
        slot, storages = state.shared.get(self.identity, ((), ()))
        for entry in slot[:]:
            fits = self.rows_in(symbols) <= entry.rows and entry.results is not None
            fits = fits and [symbols[at] for at in self.fixed] == entry.fixed
            if fits and entry.same_bytes(inputs, entry.copies):
                if not entry.has_lasting_inputs:
                    own = map(Tensor.untyped_storage, inputs)
                    entry.has_lasting_inputs = all(
                        a() is b for a, b in zip(storages, own, strict=True)
                    )
                return entry
        return None

    def add(self, state: CaptureState, inputs: list[Tensor], symbols: Sequence[int]) -> Entry:
        """The new entry goes with its inputs, unless each step brings new copies of those."""
        state.shared.pop(self.identity, None)  # which frees the last one first
        slot = [Entry(inputs, self.rows_in(symbols), [symbols[at] for at in self.fixed])]

        def expire(_: object) -> None:
            slot[:] = [entry for entry in slot if not entry.has_lasting_inputs]

        state.shared[self.identity] = (
            slot,
            [weakref.ref(x.untyped_storage(), expire) for x in inputs],
        )
        return slot[0]


def same_bytes_in_torch(tensors: list[Tensor], copies: list[Tensor]) -> bool:
    """Compares on the device, and waits for one flag. A copy may have more rows."""
    differs: Any = False
    for pair in zip(tensors, copies, strict=True):
        own, kept = (torch.atleast_1d(x.detach()).view(_INTEGERS[x.itemsize]) for x in pair)
        differs = (own != kept[: len(own)]).any() | differs
    return not differs
