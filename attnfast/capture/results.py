"""Lowers a call so that its caller gets the tensors that torch would have made.

Results that share memory there share it here, others never do, and edited inputs are edited.
"""

from collections.abc import Sequence

import sympy
import torch
from torch import Tensor, fx

from attnfast.capture.attention.values import same
from attnfast.capture.lowering import recorded
from attnfast.core.torch_internals import storage_of, version
from attnfast.program.ir import Program, View, copy_of, product, written_by
from attnfast.program.passes.buffers import edit_in_place, share_buffers
from attnfast.program.sizes import Size, symbol
from attnfast.runtime import fx_graphs
from attnfast.runtime.calls import LoweredCall
from attnfast.runtime.fx_graphs import example, size_of
from attnfast.runtime.refusal import Refusal


def lower_call(graph: fx.Graph, symbols: Sequence[sympy.Symbol]) -> LoweredCall:
    """Lower a call to a Program, which returns the new tensors and then the edited inputs."""
    inputs, wanted = fx_graphs.tensor_inputs(graph), list(map(example, fx_graphs.results(graph)))
    records = torch.is_grad_enabled()
    if not all(isinstance(x, Tensor) and not (records and x.requires_grad) for x in wanted):
        raise Refusal("it returns a size, or a tensor that needs a gradient")
    views, layouts, returned = list[View](), [], []  # see `LoweredCall.sizes`
    with recorded(graph, inputs, len(inputs)) as (recorder, results):
        if list(map(_layout, recorder.stand_ins)) != [_layout(example(x)) for x in inputs]:
            raise Refusal("it reshapes an input in place")
        bases = {storage_of(x): (at, x) for at, x in enumerate(recorder.stand_ins)}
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
                layouts.append(_layout(like if is_all else whole))
            base, itself = bases[storage]
            offset = size_of(result.storage_offset() - whole.storage_offset())
            view = None if result is itself else [_layout(like), offset, like.requires_grad]
            returned.append([base, view])
    edited = recorder.edited_inputs()
    program = recorder.program([*views, *edited.values()])._replace(output_count=len(views))
    sizes = fx_graphs.function_of(symbols, [[*map(symbol, program.symbols)], layouts, returned])
    places = list(map(fx_graphs.placeholders(graph).index, inputs))
    bumps = {at: version(example(inputs[at])) > 0 for at in edited}
    return LoweredCall(program, places, bumps, recorder.overwritten, sizes)


def with_results_in_place(call: LoweredCall) -> LoweredCall:
    """Make an optimised call write its edits into its inputs, and return only new tensors."""
    count = call.program.output_count
    homes = {at: count + place for place, at in enumerate(call.edited)}
    program = edit_in_place(_with_own_results(call.program, count), homes)
    ends = {at: program.results[place] for at, place in homes.items()}
    if any(x.buffer != at and at not in call.overwritten for at, x in ends.items()):
        raise Refusal("it edits a part of an input, and still needs the input as it was")
    copies = [copy_of(x, program.inputs[at]) for at, x in ends.items() if x.buffer != at]
    step = *program.step, *[x._replace(is_in_place=True, is_past_retry=True) for x in copies]
    program = program._replace(step=step, results=program.results[:count])
    return call._replace(program=share_buffers(program))


def _layout(tensor: Tensor) -> list[list[Size]]:
    return [list(map(size_of, tensor.shape)), list(map(size_of, tensor.stride()))]


def _with_own_results(program: Program, count: int) -> Program:
    """Give each of the first `count` results a buffer of its own that the step writes."""
    free, step, results = written_by(program.step), list(program.step), list(program.results)
    for view in results[count:]:
        free.pop(view.buffer, None)
    for at, view in enumerate(results[:count]):
        if view.offset != 0 or getattr(free.pop(view.buffer, None), "extent", None) != view.extent:
            results[at] = view._replace(buffer=program.new_buffer() + at, offset=0)
            step.append(copy_of(view, results[at]))
    return program._replace(step=tuple(step), results=tuple(results))
