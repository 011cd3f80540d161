"""A call's graph as a Program, whose caller gets tensors such as torch would have made.

Results that share memory there share it here, others never do, and edited inputs are edited.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from attnfast.capture.attention.replay import example
from attnfast.capture.attention.values import same
from attnfast.capture.compiler import optimise
from attnfast.capture.lowering import recorded, size_of
from attnfast.core.torch_internals import storage_of, version
from attnfast.program.ir import Operation, Program, View, product, simplified
from attnfast.program.passes.buffers import plan_buffers
from attnfast.program.sizes import function_of
from attnfast.runtime import fx_graphs
from attnfast.runtime.refusal import Refusal


class _ResultView(NamedTuple):
    """A tensor for the caller. Bases are the Program's inputs, and then its results."""

    base: int
    layout: Any  # its shape, strides and offset in the base, or None for the base itself


class _Edit(NamedTuple):
    target: int
    base: int
    bumps_version: bool  # or it was made through `.data`


class LoweredCall:
    def __init__(
        self, graph: fx.Graph, symbols: Sequence[Any], changing: Collection[fx.Node]
    ) -> None:
        """Raises a `Refusal` if no Program can say what the graph does."""
        arguments = fx_graphs.placeholders(graph)
        inputs = list(filter(fx_graphs.is_tensor, arguments))
        self.places = [arguments.index(x) for x in inputs]  # of the Program's inputs
        self._results: list[_ResultView] = []
        self._edits: list[_Edit] = []
        self._layouts: list[Any] = []  # the shape and strides of each of the Program's results
        own = {at for at, x in enumerate(inputs) if x in changing}
        program = optimise(self._lower(graph, inputs), own)
        self.program = program = plan_buffers(_with_own_results(program))
        results = [list(x) for x in self._results]
        # From the call's symbols to the Program's, to those layouts, and to what `finish` needs.
        self.sizes = function_of(symbols, [list(program.symbols), self._layouts, results])

    def finish(self, bases: list[Tensor], results: list[Any]) -> list[Tensor]:
        for target, base, bumps_version in self._edits:
            (bases[target] if bumps_version else bases[target].data).copy_(bases[base])
        return [bases[at] if x is None else _view_of(bases[at], *x) for at, x in results]

    def _lower(self, graph: fx.Graph, inputs: list[fx.Node]) -> Program:
        wanted = [example(x) for x in fx_graphs.results(graph)]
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
                    bumps_version = version(example(inputs[at])) > 0
                    self._edits.append(_Edit(at, new_base(storage, stand_in), bumps_version))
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
                self._results.append(_ResultView(base, layout))
            return recorder.program(views)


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
