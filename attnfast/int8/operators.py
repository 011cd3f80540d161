"""The work of int8 layers, also as registered operators, so that a graph has one node for each.

Their arguments have the names of the kernels' operands. Each runs the kernel where one serves, and
otherwise the definition.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnfast.core import cells, kernels, products, sequences
from attnfast.core.operands import DTYPES, HIDDEN_INT8_WEIGHT, INT8_WEIGHT, Tensors
from attnfast.core.operators import define_operator
from attnfast.int8 import floats, rounding

_BOTH = INT8_WEIGHT + HIDDEN_INT8_WEIGHT
_SPLIT = len(INT8_WEIGHT)


def by_name(names: Sequence[str], weights: Sequence[Tensor | None]) -> Tensors:
    return {name: x for name, x in zip(names, weights, strict=True) if x is not None}


def _linear(rows: Tensor, *weight: Any) -> Tensor:
    if kernels.can_read(rows):
        return products.multiply(rows, by_name(INT8_WEIGHT, weight), weight[1].shape[0])
    return rounding.multiply(rows, *weight).to(rows.dtype)


def _cell(rows: Tensor, state: Sequence[Tensor], *weights: Any) -> list[Tensor]:
    if kernels.can_read(rows, *state):
        tensors = by_name(_BOTH, weights) | {"input": rows.contiguous()}
        return list(cells.step(tensors, tuple(state)))
    from_input = rounding.multiply(rows, *weights[:_SPLIT])
    from_hidden = rounding.multiply(state[0], *weights[_SPLIT:])
    new = cells.apply_gates(from_input, from_hidden, tuple([x.detach() for x in state]))
    return [x.to(state[0].dtype) for x in new]


def _input_gates(rows: Tensor, *weight: Any) -> Tensor:
    if kernels.can_read(rows):
        return sequences.input_gates(rows, by_name(INT8_WEIGHT, weight), len(weight[1]))
    return rounding.multiply(rows, *weight)


def _sequence(
    gates: Tensor, places: Tensor, state: Sequence[Tensor], reverse: bool, *weight: Any
) -> list[Tensor]:
    operands = by_name(HIDDEN_INT8_WEIGHT, weight) if kernels.can_read(gates) else None
    return sequences.recur(
        gates, places, state, reverse, operands, lambda x: rounding.multiply(x, *weight)
    )


def _lookup(indices: Tensor, *arguments: Any) -> Tensor:
    *weight, dtype = arguments
    if not (dtype in DTYPES and indices.numel() and kernels.can_read(*weight[1:])):
        return rounding.look_up(indices, *weight).to(dtype)
    embedded = _new_embedded(indices, *arguments)
    given = {"picks": indices.long().contiguous().view(1, -1), "embedded": embedded}
    kernels.launch("int8_lookup", by_name(INT8_WEIGHT[:-1], weight) | given)
    return embedded


def _new_embedded(indices: Tensor, _: Any, __: Any, balance: Tensor, dtype: torch.dtype) -> Tensor:
    return balance.new_empty((*indices.shape, int(balance.shape[0])), dtype=dtype)


def _with_fixed_weights(fake: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo gives the sizes of a network's buffers symbols, which this makes constants."""

    def run(*arguments: Any) -> Any:
        for weight in arguments[-_SPLIT:-1]:
            tuple(map(int, weight.shape))
        return fake(*arguments)

    return run


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "a quantized model is for inference, and has no gradients: "
        "train the original model, then call attnfast.quantize again"
    )


def _declared(names: Sequence[str]) -> str:
    return ", ".join([f"Tensor{'?' * name.endswith('bias')} {name}" for name in names])


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls the operator while torch compiles, and otherwise `run`."""

    def checked(*arguments: Any) -> Any:
        for argument in arguments if floats.read else ():
            floats.check_is_unedited(argument)
        return run(*arguments)

    operator = define_operator(schema, checked, fake)

    def call(*arguments: Any) -> Any:
        if not torch.compiler.is_compiling():
            return run(*arguments)
        return operator(*map(_without_gradient, arguments))

    return call


def _without_gradient(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_without_gradient, argument))
    tracks = isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled()
    return argument.detach() if tracks else argument


_ROUNDED = _declared(INT8_WEIGHT[:-1])
linear = _define(
    f"int8_linear(Tensor input, {_declared(INT8_WEIGHT)}) -> Tensor",
    _linear,
    lambda rows, _, scales, *__: rows.new_empty((*rows.shape[:-1], int(scales.shape[0]))),
)
cell = _define(
    f"int8_cell(Tensor input, Tensor[] state, {_declared(_BOTH)}) -> Tensor[]",
    _cell,
    lambda _, state, *__: [x.new_empty(x.shape) for x in state],
)
input_gates = _define(
    f"int8_input_gates(Tensor input, {_declared(INT8_WEIGHT)}) -> Tensor",
    _input_gates,
    _with_fixed_weights(lambda rows, _, scales, *__: sequences.new_gates(rows, len(scales))),
)
sequence = _define(
    f"int8_sequence({sequences.RECURRENCE}, {_declared(HIDDEN_INT8_WEIGHT)}) -> Tensor[]",
    _sequence,
    _with_fixed_weights(sequences.new_states),
)
lookup = _define(
    f"int8_lookup(Tensor indices, {_ROUNDED}, ScalarType dtype) -> Tensor", _lookup, _new_embedded
)
as_floats = _define(
    f"int8_as_floats({_ROUNDED}, ScalarType dtype) -> Tensor",
    lambda *given: rounding.as_floats(*given).contiguous(),
    lambda _, scales, balance, dtype: scales.new_empty(*scales.shape, *balance.shape, dtype=dtype),
)
# An operator, so that a compiled backward raises when it runs, and not when it is compiled.
refuse_gradient = _define(
    "int8_refuse_gradient(Tensor gradient) -> Tensor", _refuse_gradient, lambda x: x.new_empty(())
)
