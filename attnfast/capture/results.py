"""Lowers a call so that its caller gets the tensors that torch would have made.

Results that share memory there share it here, others never do, and edited inputs are edited.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from attnfast.capture.attention.values import same
from attnfast.capture.lowering import recorded
from attnfast.core.torch_internals import storage_of, version
from attnfast.program.ir import Program, View, product, written_by
from attnfast.program.passes.buffers import copy_of, edit_in_place, share_buffers
from attnfast.program.sizes import symbol
from attnfast.runtime import fx_graphs
from attnfast.runtime.calls import LoweredCall
from attnfast.runtime.fx_graphs import example, size_of
from attnfast.runtime.refusal import Refusal


class CallLowering:
    """Its Program's results are the caller's new tensors, and then the edited inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        """Raise a `Refusal` if no Program can say what the graph does."""
        arguments, wanted = (
            fx_graphs.placeholders(graph),
            list(map(example, fx_graphs.results(graph))),
        )
        self.inputs = inputs = list(filter(fx_graphs.is_tensor, arguments))
        self._places = list(map(arguments.index, inputs))
        if not all(
            isinstance(x, Tensor) and not (x.requires_grad and torch.is_grad_enabled())
            for x in wanted
        ):
            raise Refusal("it returns a size, or a tensor that needs a gradient")
        self._layouts: list[Any] = []  # see `LoweredCall.sizes`
        self._returned: list[Any] = []
        with recorded(graph, inputs, len(inputs)) as (recorder, results):
            if any(
                _layout(x) != _layout(example(y))
                for x, y in zip(recorder.stand_ins, inputs, strict=True)
            ):
                raise Refusal("it reshapes an input in place")
            bases = {storage_of(x): (at, x) for at, x in enumerate(recorder.stand_ins)}
            views: list[View] = []
            for result, like in zip(results, wanted, strict=True):
                pairs = zip(like.shape, like.stride(), result.stride(), strict=True)
                if not all(same(size, 1) or same(ours, theirs) for size, theirs, ours in pairs):
                    raise Refusal("a result would be laid out otherwise")
                held, whole = recorder.contents[storage := storage_of(result)]
                if storage not in bases:
                    own = recorder.view(result)
                    is_all = own.extent == product(own.shape) == recorder.view(whole).extent
                    bases[storage] = len(inputs) + len(views), result if is_all else whole
                    views.append(held)
                    self._layouts.append(_layout(like if is_all else whole))
                base, itself = bases[storage]
                offset = size_of(result.storage_offset() - whole.storage_offset())
                view = None if result is itself else [*_layout(like), offset, like.requires_grad]
                self._returned.append([base, view])
        self._edited = recorder.edited_inputs()
        self._overwritten = {
            at for at in self._edited if storage_of(recorder.stand_ins[at]) in recorder.overwritten
        }
        self.program = recorder.program([*views, *self._edited.values()])

    def finish(self, program: Program, symbols: Sequence[sympy.Symbol]) -> LoweredCall:
        """From its Program, optimised. symbols are those of the fx graph."""
        count = len(self._layouts)
        homes = {at: count + place for place, at in enumerate(self._edited)}
        program = edit_in_place(_with_own_results(program, count), homes)
        left = {
            at: program.results[place]
            for at, place in homes.items()
            if program.results[place].buffer != at
        }
        if not self._overwritten.issuperset(left):
            raise Refusal("it edits a part of an input, and still needs the input as it was")
        copies = [
            copy_of(x, program.inputs[at])._replace(is_in_place=True, is_past_retry=True)
            for at, x in left.items()
        ]
        program = program._replace(
            step=(*program.step, *copies), results=program.results[:count], output_count=count
        )
        sizes = fx_graphs.function_of(
            symbols, [[*map(symbol, program.symbols)], self._layouts, self._returned]
        )
        edited = {at: version(example(self.inputs[at])) > 0 for at in self._edited}
        return LoweredCall(share_buffers(program), self._places, edited, sizes)


def _layout(tensor: Tensor) -> list[list[Any]]:
    return [list(map(size_of, tensor.shape)), list(map(size_of, tensor.stride()))]


def _with_own_results(program: Program, count: int) -> Program:
    """Each of the first results fills a buffer that the step writes, and no other result has."""
    free, step, results = written_by(program.step), list(program.step), list(program.results)
    for view in results[count:]:
        free.pop(view.buffer, None)
    for at, view in enumerate(results[:count]):
        if view.offset != 0 or getattr(free.pop(view.buffer, None), "extent", None) != view.extent:
            results[at] = view._replace(buffer=program.new_buffer() + at, offset=0)
            step.append(copy_of(view, results[at]))
    return program._replace(step=tuple(step), results=tuple(results))
