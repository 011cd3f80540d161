"""Runs one call of a method as a Program, and gives the caller the tensors that torch would."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from attnfast import heuristics
from attnfast.program.ir import Program, product, views_in, written_by
from attnfast.program.passes.invariants import ROW_WISE
from attnfast.runtime.interpreter import Executable, dtype_of
from attnfast.runtime.native import NativeExecutable, picker
from attnfast.runtime.once_cache import OnceCache
from attnfast.runtime.refusal import StepFailed
from attnfast.runtime.state import CaptureState, Symbols

# The Program's results, and how the caller's tensors are made: see `LoweredCall.sizes`.
Computed = tuple[list[Tensor], list[Any]]
_CPU = torch.device("cpu")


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

    def __init__(self, call: LoweredCall) -> None:
        self.call, self._inputs_among = call, picker(call.places)

    def run(self, state: CaptureState, arguments: Sequence[Any], symbols: Symbols) -> list[Tensor]:
        edited, compute = self.call.edited, self.compute
        inputs = bases = self._inputs_among(arguments)
        if edited:  # these aliases have versions of their own
            inputs = [x.data if at in edited else x for at, x in enumerate(bases)]
        compute = torch.no_grad()(compute) if torch.is_grad_enabled() else compute
        results, returned = compute(state, inputs, symbols)
        if edited:
            increment_version([bases[at] for at, bumps in edited.items() if bumps])
        bases += results
        return [bases[at] if x is None else _view_of(bases[at], *x) for at, x in returned]

    @abstractmethod
    def compute(self, state: CaptureState, inputs: list[Tensor], symbols: Symbols) -> Computed: ...


def _view_of(base: Tensor, layout: list[list[int]], offset: int, needs_gradient: bool) -> Tensor:
    base = base.detach() if base.requires_grad and not needs_gradient else base
    return base.as_strided(layout[0], layout[1], base.storage_offset() + offset)


class _Prepared:
    """What serves the calls of one set of sizes: scratch buffers, and the results' layouts."""

    def __init__(self, runner: "NativeRunner", symbols: Symbols) -> None:
        executable, results = runner.executable, runner.call.program.results
        self.symbols = symbols
        self.own, layouts, self.returned, self.frame = runner.call.checked_sizes(
            executable, symbols
        )
        self.frame.fixed, self.frame.replaced = {x.buffer for x in results}, set(runner.of_a_call)
        self.new_results = [
            functools.partial(
                torch.empty_strided, *map(tuple, layout), dtype=dtype_of(x), device=_CPU
            )
            for x, layout in zip(results, layouts, strict=True)
        ]
        for x in results:  # each call brings its own
            self.frame.buffers.pop(x.buffer, None)
        scratch = sum([x.nbytes for x in self.frame.buffers.values()])
        self.is_small = scratch <= heuristics.MOST_KEPT_SCRATCH
        self.run_step = executable.step_on(self.frame, runner.brought)


class NativeRunner(CallRunner):
    """Reads the inputs where they lie, and reuses `once` while those keep their bytes."""

    def __init__(self, call: LoweredCall) -> None:
        super().__init__(call)
        program, inputs = call.program, call.program.inputs
        self.executable = NativeExecutable(program)
        self._hoisted = [view.buffer for view in program.hoisted]
        self.brought = [*range(len(inputs)), *[x.buffer for x in program.results], *self._hoisted]
        self.of_a_call: dict[Any, Any] = dict.fromkeys([*self.brought, *written_by(program.once)])
        # Only the elements that `once` reads are compared. A view of them all need not be made.
        pairs = [(x, inputs[x.buffer]) for x in views_in(program.once) if x.buffer < len(inputs)]
        read = [whole if product(whole.shape) == product(x.shape) else x for x, whole in pairs]
        compared = list(dict.fromkeys(read))
        self._compared_among = picker([x.buffer for x in compared])
        self._parts = [(at, x) for at, x in enumerate(compared) if x != inputs[x.buffer]]
        self._cache = OnceCache(program, read, ROW_WISE) if program.once else None
        self._idle: dict[Symbols, _Prepared] = {}  # small ones, which no thread is using

    def compute(self, state: CaptureState, inputs: list[Tensor], symbols: Symbols) -> Computed:
        if (
            prepared := self._idle.pop(symbols, None) or state.prepared
        ) is None or prepared.symbols != symbols:
            state.prepared = prepared = None  # which may free large buffers
            prepared = _Prepared(self, symbols)
        try:
            results = [new() for new in prepared.new_results]
            hoisted = (
                self._results_of_once(self._cache, state, prepared, inputs) if self._cache else []
            )
            prepared.run_step(inputs + results + hoisted)
        finally:
            if not prepared.is_small:
                state.prepared = prepared
            elif len(self._idle) < heuristics.MOST_KEPT_SIZES:
                self._idle[symbols] = prepared
            else:
                self._idle = {symbols: prepared}
        return results, prepared.returned

    def _results_of_once(
        self, cache: OnceCache, state: CaptureState, prepared: _Prepared, inputs: list[Tensor]
    ) -> list[Tensor]:
        read, frame = self._compared_among(inputs), prepared.frame
        for at, view in self._parts:
            read[at] = frame.tensor(view, read[at])
        if entry := cache.find(state, read, prepared.own):
            state.notes += cache.notes
            return entry.results
        entry = cache.add(state, read, prepared.own)
        frame.buffers.update(enumerate(inputs))
        try:
            self.executable.run_once(frame)
            entry.results = [frame.buffers[buffer] for buffer in self._hoisted]
        finally:
            frame.buffers.update(self.of_a_call)
        return entry.results
