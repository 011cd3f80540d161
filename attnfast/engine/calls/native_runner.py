"""Runs a call's graph as a Program, and hands its caller tensors such as torch would have made.

Results that share memory there share it here, others never do, and edited inputs are edited.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from attnfast.backends.base import Backend
from attnfast.core.torch_internals import edit_count, storage_of
from attnfast.engine.calls import graphs
from attnfast.engine.calls.state import State
from attnfast.engine.compiler import optimise
from attnfast.engine.lowering import recorded, size_of
from attnfast.engine.native import NativeProgram, NativeRunner
from attnfast.engine.passes.attention.replay import example
from attnfast.engine.passes.attention.values import same
from attnfast.engine.passes.buffers import plan_buffers
from attnfast.engine.program import Operation, Program, View, product, simplified
from attnfast.engine.refusal import Refusal, StepFailed
from attnfast.engine.sizes import function_of

_CPU = torch.device("cpu")


class _Result(NamedTuple):
    """A tensor for the caller. Bases are the Program's inputs, and then its results."""

    base: int
    layout: Any  # its shape, strides and offset in the base, or None for the base itself


class _Edit(NamedTuple):
    target: int
    base: int
    is_counted: bool  # or it was made through `.data`


class ProgramRunner:
    def __init__(self, graph: fx.Graph, symbols: Sequence[Any], backend: Backend) -> None:
        """Raises a `Refusal` if no Program can say what the graph does."""
        arguments = graphs.placeholders(graph)
        inputs = list(filter(graphs.is_tensor, arguments))
        self._places = [arguments.index(x) for x in inputs]
        self._results: list[_Result] = []
        self._edits: list[_Edit] = []
        self._layouts: list[Any] = []  # the shape and strides of each of the Program's results
        own = {at for at, x in enumerate(inputs) if "remembered" not in x.meta}
        program = optimise(self._lower(graph, inputs), own)
        self.program = program = plan_buffers(_with_own_results(program))
        self._native, self._backend = NativeProgram(program, backend), backend
        self._buffers = [*range(len(inputs)), *[x.buffer for x in program.results]]
        self._dtypes = [x.dtype for x in program.results]
        results = [list(x) for x in self._results]
        self._sizes = function_of(symbols, [list(program.symbols), self._layouts, results])

    def _lower(self, graph: fx.Graph, inputs: list[fx.Node]) -> Program:
        wanted = [example(x) for x in graphs.results(graph)]
        if not all(isinstance(x, Tensor) for x in wanted):
            raise Refusal("it returns a size")
        with recorded(graph, inputs, len(inputs)) as (recorder, results):
            bases = {storage_of(x): (at, x) for at, x in enumerate(recorder.stand_ins)}
            views: list[View] = []

            def new_base(storage: int | None, layout: Tensor) -> int:
                views.append(recorder.contents[storage][0])
                self._layouts.append(_layout(layout))
                return len(inputs) + len(views) - 1

            for at, stand_in in enumerate(recorder.stand_ins):
                if _layout(stand_in) != _layout(example(inputs[at])):
                    raise Refusal("it reshapes an input in place")
                if recorder.contents[storage := storage_of(stand_in)][0] != recorder.inputs[at]:
                    is_counted = edit_count(example(inputs[at])) > 0
                    self._edits.append(_Edit(at, new_base(storage, stand_in), is_counted))
            for result, like in zip(results, wanted, strict=True):
                pairs = zip(like.shape, like.stride(), result.stride(), strict=True)
                if not all(same(size, 1) or same(ours, theirs) for size, theirs, ours in pairs):
                    raise Refusal("a result would be laid out otherwise")
                whole = recorder.contents[storage := storage_of(result)][1]
                offset = simplified(size_of(result.storage_offset() - whole.storage_offset()))
                if storage not in bases:
                    own = recorder.view(result)
                    is_all = own.extent == product(own.shape) == recorder.view(whole).extent
                    base = new_base(storage, like if is_all else whole)
                    bases[storage] = base, result if is_all else whole
                base, itself = bases[storage]
                layout = None if result is itself else [*_layout(like), offset]
                self._results.append(_Result(base, layout))
            return recorder.program(views)

    def run(self, state: State, arguments: Sequence[Any], symbols: Sequence[int]) -> list[Tensor]:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.run(state, arguments, symbols)
        bases = [arguments[at] for at in self._places]
        if state.runner is None or state.runner[0] != symbols:
            state.runner = symbols, *self._prepare(bases, symbols)
        _, runner, layouts, results = state.runner
        for (shape, strides), dtype in layouts:
            bases.append(torch.empty_strided(shape, strides, dtype=dtype, device=_CPU))
        runner.run_on(bases)
        for target, base, is_counted in self._edits:
            (bases[target] if is_counted else bases[target].data).copy_(bases[base])
        return [bases[at] if x is None else _view_of(bases[at], *x) for at, x in results]

    def _prepare(self, inputs: list[Tensor], symbols: Sequence[int]) -> tuple[Any, ...]:
        """All that stays the same while the sizes and the results of `once` do."""
        own, layouts, results = self._sizes(*symbols)
        if 0 in self._native.table.evaluate(*own):
            raise StepFailed("one of its tensors is empty")
        runner = NativeRunner(self._native, self._backend, inputs, own, {}, self._buffers)
        return runner, list(zip(layouts, self._dtypes, strict=True)), results


def _layout(tensor: Tensor) -> list[list[Any]]:
    return [list(map(size_of, tensor.shape)), list(map(size_of, tensor.stride()))]


def _view_of(base: Tensor, shape: list[int], strides: list[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _with_own_results(program: Program) -> Program:
    """Each result fills a buffer that the step writes, and that no other result has."""
    free = {view.buffer: view.extent for x in program.step for view in x.results}
    copies: list[Operation] = []
    results = []
    for view in program.results:
        if view.offset != 0 or free.pop(view.buffer, None) != view.extent:
            own = view._replace(buffer=program.new_buffer() + len(copies), offset=0)
            copies.append(Operation("copy", {"source": view}, (own,)))
            view = own
        results.append(view)
    return program._replace(step=(*program.step, *copies), results=tuple(results))
