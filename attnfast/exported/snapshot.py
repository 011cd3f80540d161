"""From a traced decoder to the plain data of its file: the stages, and the weights as they are."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnfast.decoding import nests
from attnfast.exported import nesting, storage
from attnfast.exported.storage import Exported
from attnfast.exported.tracing import Traced, definitions_in, symbols_in
from attnfast.program import ir
from attnfast.program.ir import Operation, Operations, Program, View
from attnfast.program.kernel_calls import calls_for
from attnfast.program.loop_plan import LoopPlan
from attnfast.program.passes.sentences import name_of, with_one_beam
from attnfast.program.passes.simplify import needed_by
from attnfast.runtime.interpreter import Executable
from attnfast.runtime.refusal import Refusal


def snapshot(traced: Traced, arguments: Sequence[Tensor], nest_of_inputs: Any) -> Exported:
    """`arguments` are the tensors that were traced as the inputs. May refuse."""
    program, count = _for_a_search(traced.program), len(traced.program.given)
    places = {id(x): at for at, x in enumerate(traced.tensors) if at >= count}
    views = [program.inputs[places[id(x)]] for x in arguments]
    brought = {x.buffer for x in views}
    program, tensors = _with_constants_folded(program, traced, {*range(count), *brought})
    program, encoder = _with_encoder_apart(_without_empty_results(program), brought)
    program = program._replace(inputs=(*program.given, *views), names=(), constants={})
    _check_has_kernels(encoder + program.operations, [*program.inputs, *program.results])
    used = ir.read_by(encoder + program.operations) | {x.buffer for x in program.results}
    weights = {
        at: (_name_of(traced, at), _array_of(tensors[at])) for at in sorted(used & {*tensors})
    }
    outputs = nests.filled(
        traced.structure_of_outputs, map(torch.empty, [0] * program.output_count)
    )
    nest_of_outputs = nesting.described(outputs, "outputs", torch.is_tensor)
    definitions = definitions_in(traced, views)
    _check_serves_fewer_rows(program, encoder, definitions)
    nests_of_both = nest_of_inputs, nest_of_outputs
    return Exported(program, encoder, weights, *nests_of_both, definitions, traced.conditions, {})


def _for_a_search(program: Program) -> Program:
    """The Program with one beam of the state that beams share, if it can run a whole search."""
    for size, what in zip(program.given[0].shape, ("sentences", "beams"), strict=True):
        if name_of(size) is None:
            raise Refusal(
                f"it is written for a fixed number of {what}, or reads a tensor with a row for "
                "each that is neither in its state nor among its inputs"
            )
    if (narrow := with_one_beam(program)) is None:
        raise Refusal("it reads each beam's copy of a tensor that it never changes")
    return narrow


def _check_serves_fewer_rows(
    program: Program, encoder: Operations, definitions: dict[str, str]
) -> None:
    """A definition is evaluated once for a search, whose sentences then leave."""
    rows, stale = ir.symbols_in(program.given[0].shape), set[str]()
    for name, text in definitions.items():
        if symbols_in(text) & (rows | stale):
            stale.add(name)
    if stale & ir.symbols_in(program.operations) or not LoopPlan(program, True, encoder).follows:
        raise Refusal("its step depends on how many sentences or beams it is given")


def _with_constants_folded(
    program: Program, traced: Traced, varying: set[int]
) -> tuple[Program, dict[int, Tensor]]:
    """Compute now what follows from the weights alone. Returns all that is constant, by buffer."""
    for _ in program.once:  # an edit in place may make an earlier operation's result vary
        for x in program.once:
            if ir.symbols_in(x) or (x.reads | x.writes) & varying:
                varying |= x.writes
    folded = tuple([x for x in program.once if not x.writes & varying])
    executable = Executable(program._replace(symbols=tuple(traced.values)))
    frame = executable.frame(list(traced.values.values()), traced.tensors)
    executable.run(frame, folded)
    once = tuple([x for x in program.once if x.writes & varying])
    return program._replace(once=once), {a: b for a, b in frame.buffers.items() if a not in varying}


def _without_empty_results(program: Program) -> Program:
    """No kernel takes an empty tensor, and none needs to write one."""

    def kept(operations: Operations) -> Operations:
        return tuple([x for x in operations if x.has_effects or any(y.extent for y in x.results)])

    return program._replace(once=kept(program.once), step=kept(program.step))


def _with_encoder_apart(program: Program, inputs: set[int]) -> tuple[Program, Operations]:
    """Move to the encoder all that the inputs lead to before there is a state or a beam."""
    states = len(program.given) - 1
    results, firsts = (
        (program.results[:-states], program.results[-states:]) if states else (program.results, ())
    )
    beams, encoded = ir.symbols_in(program.given[0].shape[1]), set(inputs)
    late = set(range(len(program.given)))
    for _ in range(2):  # as an edit in place makes an earlier operation late
        for x in program.once:
            if (x.reads | x.writes) & late or ir.symbols_in(x) & beams:
                late |= x.writes
            elif x.reads & encoded:
                encoded |= x.writes
    if any(x.buffer in late or x.buffer in ir.written_by(program.step) for x in firsts):
        raise Refusal("its first state is random")
    encoder = list(needed_by(encoded - late | {x.buffer for x in firsts}, program.once))
    once = tuple([x for x in program.once if not any(x is y for y in encoder)])
    if _sentence_numbers(program, encoded | late) & ir.read_by(once + program.step):
        raise Refusal("it numbers its sentences with arange, but their places change as they leave")
    for first, given in zip(firsts, program.given[1:], strict=True):
        if first.extent != 0:
            encoder.append(ir.copy_of(first, first._replace(buffer=given.buffer, offset=0)))
    count = program.output_count - states
    return program._replace(once=once, results=results, output_count=count), tuple(encoder)


def _sentence_numbers(program: Program, others: set[int]) -> set[int]:
    """The buffers but `others` that follow from an `arange` of the sentences.

    One of `encode` must stay with its sentence and one of the step must not. Here they look alike.
    """
    batch, numbers = ir.symbols_in(program.given[0].shape[0]), set[int]()
    for x in program.once:
        if x.reads & numbers or (x.kind == "arange" and batch & ir.symbols_in(x)):
            numbers |= x.writes - others
    return numbers


def _check_has_kernels(operations: Sequence[Operation], views: Sequence[View]) -> None:
    for view in [*views, *ir.views_in(operations)]:
        if view.device != "cpu" or view.dtype not in storage.DTYPES:
            wanted = "move the model and the example to the CPU, in float32 or int8"
            raise Refusal(f"it has a tensor of {view.dtype} on {view.device}: {wanted}")
    operations = [x._replace(is_past_retry=False) for x in operations]  # or a draw bars lookups
    if lacking := [x for x in operations if x.has_effects or calls_for(x) is None]:
        raise Refusal("no CPU kernel serves " + "; ".join(dict.fromkeys(map(_described, lacking))))


def _described(operation: Operation) -> str:
    dtypes = {x.dtype for x in ir.views_in(operation)} - {"float32", "int64", "bool", "int8"}
    text = " in ".join([operation.kind.strip("_"), *sorted(dtypes)[:1]])
    text += " (which is random: is the model in eval mode?)" * operation.draws
    return text + (f", at {operation.line}" if operation.line else "")


def _name_of(traced: Traced, buffer: int) -> str:
    """A weight's number, and its path among its model's modules if it has one."""
    source = "".join(traced.program.names[buffer : buffer + 1])
    path = re.findall(r"_(?:modules|parameters|buffers)\['([^']*)'\]", source)
    return ".".join([str(buffer), *path])


def _array_of(tensor: Tensor) -> np.ndarray:
    """A copy of a tensor's memory from its first element to its last, as a buffer is."""
    if not tensor.is_contiguous():
        tensor = tensor.as_strided([ir.extent(tensor.shape, tensor.stride())], [1])
    return tensor.numpy(force=True).copy()
