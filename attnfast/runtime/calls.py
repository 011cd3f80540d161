"""Runs one call of a method as a Program, and gives the caller the tensors that torch would."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from attnfast.program.ir import Program, product, views_in, written_by
from attnfast.program.passes.invariants import ROW_WISE
from attnfast.runtime.interpreter import Executable, Frame, dtype_of
from attnfast.runtime.native import NativeExecutable
from attnfast.runtime.once_cache import OnceCache
from attnfast.runtime.refusal import StepFailed
from attnfast.runtime.state import CaptureState, Symbols

# The Program's results, and how the caller's tensors are made: see `LoweredCall.sizes`.
Computed = tuple[list[Tensor], list[Any]]


class LoweredCall(NamedTuple):
    """A call as a Program. Its bases are the Program's inputs, and then its results."""

    program: Program
    places: list[int]  # of the Program's inputs, among the call's arguments
    edited: dict[int, bool]  # those that it edits, and whether that bumps their versions
    overwritten: set[int]  # those that one edit writes wholly
    # From the call's symbols to the Program's, to the shape and strides of each of its results,
    # and to each tensor for the caller: its base, and unless it is that, `_view_of`'s arguments.
    sizes: Callable[..., list[Any]]

    def checked_sizes(self, executable: Executable, symbols: Symbols) -> list[Any]:
        """The three lists of `sizes`, and a frame. Raise `StepFailed` if a tensor is empty."""
        own, layouts, returned = self.sizes(*symbols)
        if executable.has_empty_tensors(frame := executable.frame(own)):
            raise StepFailed("one of its tensors is empty")
        return [own, layouts, returned, frame]


class CallRunner(ABC):
    """Gives the caller the tensors that torch would, whichever backend computes them."""

    call: LoweredCall

    def run(self, state: CaptureState, arguments: Sequence[Any], symbols: Symbols) -> list[Tensor]:
        call, compute = self.call, self.compute
        inputs = bases = [arguments[at] for at in call.places]
        if call.edited:  # these aliases have versions of their own
            inputs = [x.data if at in call.edited else x for at, x in enumerate(bases)]
        compute = torch.no_grad()(compute) if torch.is_grad_enabled() else compute
        results, returned = compute(state, inputs, symbols)
        if call.edited:
            increment_version([bases[at] for at, bumps in call.edited.items() if bumps])
        bases += results
        return [bases[at] if x is None else _view_of(bases[at], *x) for at, x in returned]

    @abstractmethod
    def compute(self, state: CaptureState, inputs: list[Tensor], symbols: Symbols) -> Computed: ...


def _view_of(base: Tensor, layout: list[list[int]], offset: int, needs_gradient: bool) -> Tensor:
    base = base.detach() if base.requires_grad and not needs_gradient else base
    return base.as_strided(layout[0], layout[1], base.storage_offset() + offset)


class NativeRunner(CallRunner):
    """Reads the inputs where they lie, and reuses `once` while those keep their bytes."""

    def __init__(self, call: LoweredCall) -> None:
        self.call, program, inputs = call, call.program, call.program.inputs
        self.executable = NativeExecutable(program)
        self._results = [(x.buffer, dtype_of(x), torch.device(x.device)) for x in program.results]
        self._hoisted = [view.buffer for view in program.hoisted]
        own = *range(len(inputs)), *written_by(program.once), *[x[0] for x in self._results]
        self._of_a_call: dict[Any, Any] = dict.fromkeys(own)
        # Only the elements that `once` reads are compared. A view of them all need not be made.
        pairs = [(x, inputs[x.buffer]) for x in views_in(program.once) if x.buffer < len(inputs)]
        read = [whole if product(whole.shape) == product(x.shape) else x for x, whole in pairs]
        self._compared = [(x, x == inputs[x.buffer]) for x in dict.fromkeys(read)]
        self._cache = OnceCache(program, read, ROW_WISE) if program.once else None

    def compute(self, state: CaptureState, inputs: list[Tensor], symbols: Symbols) -> Computed:
        if state.prepared is None or state.prepared[0] != symbols:
            *_, frame = state.prepared = symbols, *self.call.checked_sizes(self.executable, symbols)
            frame.fixed, frame.replaced = {x[0] for x in self._results}, set(self._of_a_call)
        (_, own, layouts, returned, frame), results = state.prepared, []
        frame.buffers.update(enumerate(inputs))
        for (buffer, dtype, device), layout in zip(self._results, layouts, strict=True):
            results.append(result := torch.empty_strided(*layout, dtype=dtype, device=device))
            frame.buffers[buffer] = result
        try:
            if self._cache:
                self._run_once(self._cache, state, frame, own)
            self.executable.run_step(frame)
        finally:
            frame.buffers.update(self._of_a_call)
        return results, returned

    def _run_once(
        self, cache: OnceCache, state: CaptureState, frame: Frame, symbols: Symbols
    ) -> None:
        buffers = frame.buffers
        read = [buffers[x.buffer] if is_all else frame.tensor(x) for x, is_all in self._compared]
        if entry := cache.find(state, read, symbols):
            buffers.update(zip(self._hoisted, entry.results, strict=True))
            state.notes += cache.notes
        else:
            entry = cache.add(state, read, symbols)
            self.executable.run_once(frame)
            entry.results = [buffers[buffer] for buffer in self._hoisted]
