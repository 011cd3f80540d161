"""Runs one call of a method as a Program, and gives the caller the tensors that torch would."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.program import ir
from attnfast.program.ir import Program
from attnfast.program.passes.invariants import PRODUCTS, row_symbol
from attnfast.runtime.interpreter import Frame, dtype_of
from attnfast.runtime.native import NativeExecutable
from attnfast.runtime.once_cache import OnceCache
from attnfast.runtime.refusal import StepFailed
from attnfast.runtime.state import HOISTED, CaptureState, Note


class LoweredCall(NamedTuple):
    """A call as a Program. Its bases are the Program's inputs, and then its results."""

    program: Program
    places: list[int]  # of the Program's inputs, among the call's arguments
    edited: dict[int, bool]  # those that it edits, and whether that bumps their versions
    # From the call's symbols to the Program's, to the shape and strides of each of its results,
    # and to each tensor for the caller: its base, and unless it is that, `_view_of`'s arguments.
    sizes: Callable[..., list[Any]]

    def editable(self, inputs: list[Tensor]) -> list[Tensor]:
        """The inputs, with aliases that have versions of their own in place of the edited ones."""
        return [x.data if at in self.edited else x for at, x in enumerate(inputs)]

    def finish(self, bases: list[Tensor], returned: list[Any]) -> list[Tensor]:
        if self.edited:
            torch.autograd.graph.increment_version(
                [bases[at] for at, x in self.edited.items() if x]
            )
        return [bases[at] if x is None else _view_of(bases[at], *x) for at, x in returned]


def _view_of(
    base: Tensor, shape: list[int], strides: list[int], offset: int, needs: bool
) -> Tensor:
    base = base.detach() if base.requires_grad and not needs else base
    return base.as_strided(shape, strides, base.storage_offset() + offset)


class ProgramRunner:
    """Reads the inputs where they lie, and reuses `once` while those keep their bytes."""

    def __init__(self, call: LoweredCall) -> None:
        self._call, program = call, call.program
        self.executable = NativeExecutable(program)
        self._results = [(x.buffer, dtype_of(x), torch.device(x.device)) for x in program.results]
        self._hoisted = [view.buffer for view in program.hoisted]
        self._of_a_call: dict[int, Any] = dict.fromkeys(
            [
                *range(len(program.inputs)),
                *ir.written_by(program.once),
                *[x[0] for x in self._results],
            ]
        )
        # Only the elements that `once` reads are compared. A view of them all need not be made.
        read = [
            x for y in program.once for x in ir.views_in(y.arguments) if x.buffer < len(call.places)
        ]
        read = [
            y if ir.product((y := program.inputs[x.buffer]).shape) == ir.product(x.shape) else x
            for x in read
        ]
        self._compared = [(x, x == program.inputs[x.buffer]) for x in dict.fromkeys(read)]
        self._cache = _cache_for(program, read) if program.once else None

    def run(
        self, state: CaptureState, arguments: Sequence[Any], symbols: Sequence[int]
    ) -> list[Tensor]:
        if state.prepared is None or state.prepared[0] != symbols:
            state.prepared = symbols, *self._prepare(symbols)
        _, frame, own, layouts, returned = state.prepared
        bases = [arguments[at] for at in self._call.places]
        frame.buffers.update(enumerate(self._call.editable(bases) if self._call.edited else bases))
        for (buffer, dtype, device), layout in zip(self._results, layouts, strict=True):
            bases.append(result := torch.empty_strided(*layout, dtype=dtype, device=device))
            frame.buffers[buffer] = result
        try:
            if torch.is_grad_enabled():
                torch.no_grad()(self._run)(state, frame, own)
            else:
                self._run(state, frame, own)
        finally:
            frame.buffers.update(self._of_a_call)
        return self._call.finish(bases, returned)

    def _prepare(self, symbols: Sequence[int]) -> tuple[Frame, list[int], list[Any], list[Any]]:
        own, layouts, returned = self._call.sizes(*symbols)
        frame = self.executable.frame(own)
        if self.executable.has_empty_tensors(frame):
            raise StepFailed("one of its tensors is empty")
        frame.fixed, frame.replaced = {x[0] for x in self._results}, set(self._of_a_call)
        return frame, own, layouts, returned

    def _run(self, state: CaptureState, frame: Frame, symbols: list[int]) -> None:
        if cache := self._cache:
            read = [
                frame.buffers[x.buffer] if is_all else frame.tensor(x)
                for x, is_all in self._compared
            ]
            if entry := cache.find(state, read, symbols):
                frame.buffers.update(zip(self._hoisted, entry.results, strict=True))
                state.notes += cache.notes
            else:
                entry = cache.add(state, read, symbols)
                self.executable.run_once(frame)
                entry.results = [frame.buffers[buffer] for buffer in self._hoisted]
        self.executable.run_step(frame)


def _cache_for(program: Program, compared: list[ir.View]) -> OnceCache:
    rows = row_symbol(program.once, compared)
    fixed = sorted(ir.symbols_in([compared, ir.contents_of(program.once)]) - {rows})
    buffers = dict.fromkeys([view.buffer for x in program.once for view in x.views])
    alike = program.renumbered({buffer: at for at, buffer in enumerate(buffers)})
    kinds = [(x[1:], program.constants.get(x)) for x in (*compared, *program.constants)]
    order = [list(buffers).index(x.buffer) for x in program.hoisted]
    identity = repr([alike.once, kinds, order, rows, torch.is_inference_mode_enabled()])
    place = None if rows is None else program.symbols.index(rows)
    notes = [
        Note(HOISTED, x.module, "projection of the keys")
        for x in program.once
        if x.kind in PRODUCTS
    ]
    return OnceCache(identity, list(map(program.symbols.index, fixed)), place, notes)
