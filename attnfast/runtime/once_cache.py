"""Keeps the results of `once` between calls, for as long as its inputs keep their bytes.

An address or a version proves nothing: NumPy, `.data` and a CUDA graph all write without a trace.
"""

import functools
import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.core import events
from attnfast.core.copies import snapshot
from attnfast.program.ir import Operation, Program, View, symbols_in, views_in
from attnfast.program.passes.invariants import PRODUCTS, row_symbol
from attnfast.program.sizes import value_of
from attnfast.runtime import fx_graphs
from attnfast.runtime.state import HOISTED, CaptureState, Note, Symbols, hoisted

_PRODUCTS = PRODUCTS | fx_graphs.PRODUCTS
_OF_A_LAYER = re.compile(r"\._modules\[.*\._(parameters|buffers)\[")
_INTEGERS = {x.itemsize: x for x in (torch.uint8, torch.int16, torch.int32, torch.int64)}


class Entry:
    """Private copies of the inputs of one evaluation. The caller fills in what it computes."""

    def __init__(self, inputs: Sequence[Tensor], rows: int, fixed: list[int]) -> None:
        self.copies, self.rows, self.fixed = [snapshot(x.detach()) for x in inputs], rows, fixed
        backend: Any = all(x.is_cpu for x in inputs) and backends.for_decoding("cpu")
        self.same_bytes = backend.same_bytes if backend else same_bytes_in_torch
        self.results: Any = None
        self.symbols: dict[OnceCache, Symbols] = {}  # the latest that were found to fit
        self.has_lasting_inputs = False  # they came again, and not just equal ones


class OnceCache:
    def __init__(self, program: Program, compared: list[View], row_wise: set[str]) -> None:
        """A cache for the Program's `once`. `row_wise` has the kinds that keep rows apart."""
        once, places = program.once, program.symbols.index
        self.row_symbol = rows = row_symbol(once, compared, row_wise)
        self._rows = None if rows is None else places(rows)
        self._fixed = list(map(places, sorted(symbols_in([compared, once]) - {rows})))
        self.notes, self._symbols = _notes_on(program), program.symbols
        check = Operation("freshness check", {"inputs": compared, "copies": compared}, ())
        self._check = check.with_origin_of(next((x for x in once if x.kind in _PRODUCTS), once[0]))
        # Two captures whose `once` gives the same results get the same identity.
        buffers = list(dict.fromkeys([view.buffer for view in views_in(once)]))
        alike = program.renumbered({buffer: at for at, buffer in enumerate(buffers)})
        kinds = [(x[1:], program.constants.get(x)) for x in (*compared, *program.constants)]
        order = [buffers.index(x.buffer) for x in program.hoisted]
        modes = torch.is_inference_mode_enabled(), backends.forced.name
        self.identity = repr([alike.once, kinds, order, rows, modes])

    def rows_in(self, symbols: Symbols) -> int:
        return 1 if self._rows is None else symbols[self._rows]

    def find(self, state: CaptureState, inputs: list[Tensor], symbols: Symbols) -> Entry | None:
        slot, storages = state.shared.get(self.identity, ((), ()))
        for entry in slot[:]:
            if entry.results is None:
                continue
            if symbols != entry.symbols.get(self):
                fixed = [symbols[at] for at in self._fixed]
                if self.rows_in(symbols) > entry.rows or fixed != entry.fixed:
                    continue
                entry.symbols[self] = symbols
            if events.is_profiling():
                values = dict(zip(self._symbols, symbols, strict=True))
                with events.current.operation(
                    self._check, functools.partial(value_of, values=values)
                ):
                    is_same = entry.same_bytes(inputs, entry.copies)
            else:
                is_same = entry.same_bytes(inputs, entry.copies)
            if is_same:
                if not entry.has_lasting_inputs:
                    pairs = zip(storages, inputs, strict=True)
                    entry.has_lasting_inputs = all(a() is b.untyped_storage() for a, b in pairs)
                return entry
        return None

    def add(self, state: CaptureState, inputs: list[Tensor], symbols: Symbols) -> Entry:
        """Replace the entry. The new one is freed with its inputs, if those ever come again."""
        state.shared.pop(self.identity, None)  # which frees the last one first
        slot = [Entry(inputs, self.rows_in(symbols), [symbols[at] for at in self._fixed])]

        def expire(_: object) -> None:
            slot[:] = [entry for entry in slot if not entry.has_lasting_inputs]

        storages = [weakref.ref(x.untyped_storage(), expire) for x in inputs]
        state.shared[self.identity] = slot, storages
        return slot[0]


def _notes_on(program: Program) -> list[Note]:
    of_layers = {at for at, name in enumerate(program.names) if _OF_A_LAYER.search(name)}
    notes = []
    for x in program.once:
        if is_folded := x.reads <= of_layers:
            of_layers |= x.writes
        if x.kind in _PRODUCTS:
            notes += (
                [Note(HOISTED, x.module, "product of weights")]
                if is_folded
                else hoisted([x.module])
            )
    return notes


def same_bytes_in_torch(tensors: list[Tensor], copies: list[Tensor]) -> bool:
    """Compare tensors with their copies, which may have more rows. It waits for one flag."""
    differs: Any = False
    for pair in zip(tensors, copies, strict=True):
        own, kept = ((x if x.dim() else x[None]).view(_INTEGERS[x.itemsize]) for x in pair)
        differs = (own != kept[: len(own)]).any() | differs
    return not differs
