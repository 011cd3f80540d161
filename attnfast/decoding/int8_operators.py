"""The products of int8 layers as registered operators, so that a graph has one node for each.

Their arguments have the names of the kernels' operands. Each runs the kernel where one serves, and
otherwise the definition.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnfast.core import cells, kernels, products
from attnfast.core.operands import Tensors
from attnfast.core.operators import define_operator

# A line of a stored weight, as csrc/cpu/decoding/call.h has it.
_LINE_OUTPUTS, _LINE_INPUTS = 16, 4
WEIGHT = ("weight_int8", "scales", "bias")
HIDDEN_WEIGHT = tuple([f"hidden_{name}" for name in WEIGHT])


def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, and a scale for each row: NaN unless the row is finite."""
    rows = rows.detach().float()
    largest = rows.abs().amax(-1, keepdim=True)
    whole = (rows / largest * 127).round().nan_to_num(0)
    return whole, torch.where(largest.isfinite(), largest / 127, torch.nan)


def to_lines(whole: Tensor) -> Tensor:
    outputs, inputs = whole.shape
    whole = functional.pad(whole, (0, -inputs % _LINE_INPUTS, 0, -outputs % _LINE_OUTPUTS))
    lines = whole.unflatten(1, (-1, _LINE_INPUTS)).unflatten(0, (-1, _LINE_OUTPUTS))
    return lines.transpose(1, 2).flatten(2).to(torch.int8)


def from_lines(lines: Tensor, outputs: int, inputs: int) -> Tensor:
    matrix = lines.unflatten(2, (_LINE_OUTPUTS, _LINE_INPUTS)).transpose(1, 2)
    return matrix.flatten(2).flatten(0, 1)[:outputs, :inputs]


def first_row(lines: Tensor, inputs: int) -> Tensor:
    return lines[0, :, :_LINE_INPUTS].reshape(1, -1)[:, :inputs]


def multiply_in_torch(rows: Tensor, lines: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """The definition. In float64 the sums are exact, as the kernels' are."""
    matrix = from_lines(lines, len(scales), rows.shape[-1])
    whole, row_scales = round_rows(rows)
    product = (whole.double() @ matrix.double().T).float() * (row_scales * scales)
    return product if bias is None else product + bias.float()


def by_name(names: Sequence[str], weights: Sequence[Any]) -> Tensors:
    return {name: x for name, x in zip(names, weights, strict=True) if x is not None}


def linear(rows: Tensor, *weight: Any) -> Tensor:
    if kernels.can_read(rows):
        return products.multiply(rows, by_name(WEIGHT, weight), weight[1].shape[0])
    return multiply_in_torch(rows, *weight).to(rows.dtype)


def cell(rows: Tensor, state: Sequence[Tensor], *weights: Any) -> list[Tensor]:
    if kernels.can_read(rows, *state):
        tensors = by_name(WEIGHT + HIDDEN_WEIGHT, weights) | {"input": rows.contiguous()}
        return list(cells.step(tensors, tuple(state)))
    from_input = multiply_in_torch(rows, *weights[:3])
    new = cells.apply_gates(from_input, multiply_in_torch(state[0], *weights[3:]), tuple(state))
    return [x.to(state[0].dtype) for x in new]


def _declared(names: Sequence[str]) -> str:
    return "Tensor {}, Tensor {}, Tensor? {}".format(*names)


linear_operator = define_operator(
    f"int8_linear(Tensor input, {_declared(WEIGHT)}) -> Tensor",
    linear,
    lambda rows, _, scales, __: rows.new_empty((*rows.shape[:-1], int(scales.shape[0]))),
)
cell_operator = define_operator(
    f"int8_cell(Tensor input, Tensor[] state, {_declared(WEIGHT)}, {_declared(HIDDEN_WEIGHT)})"
    " -> Tensor[]",
    cell,
    lambda _, state, *__: [x.new_empty(x.shape) for x in state],
)
