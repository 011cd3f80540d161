"""Brings the many spellings of an operation down to the few that passes and kernels know.

These run on fake tensors while `lowering` records. Each returns NotImplemented to have its operator
recorded as it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from attnfast.core import sequences
from attnfast.core.operands import DTYPES
from attnfast.runtime.fused_operators import is_stack_of_cells, stack_of_cells

aten = torch.ops.aten

# Torch's own decompositions serve for these. Any other operator stays whole, and so is one call.
BY_TORCH = """
    __and__ __or__ concat concatenate contiguous einsum flatten log_softmax matmul max min
    repeat_interleave reshape reshape_as softmax tensordot tile to type_as where
    """.split()  # noqa: SIM905


def _has_dense_rows(x: Tensor) -> bool:
    return known(x.stride(-1) == 1) or known(x.shape[-1] == 1)


def _dense(x: Tensor) -> Tensor:
    return x if _has_dense_rows(x) else x.clone(memory_format=torch.contiguous_format)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Bring a linear map to two matrices with dense rows, and a bias for each output."""
    has_plain_bias = bias is None or (bias.dim() == 1 and known(bias.shape[0] == weight.shape[0]))
    if not (weight.dim() == 2 and _has_dense_rows(weight) and has_plain_bias):
        return x @ weight.t() if bias is None else x @ weight.t() + bias
    if x.dim() == 2 and _has_dense_rows(x):
        return NotImplemented
    rows = _dense(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))
    return aten.linear(rows, weight, bias).view(*x.shape[:-1], weight.shape[0])


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if _has_dense_rows(right.t()):
        return aten.linear(left, right.t())
    return torch.bmm(left[None], right[None])[0]


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return aten.linear(left, right.t(), bias) if beta == alpha == 1 else NotImplemented


def _bmm(left: Tensor, right: Tensor) -> Any:
    if not _has_dense_rows(right.mT):
        return NotImplemented if _has_dense_rows(right) else torch.bmm(left, _dense(right))
    is_shared = known(right.shape[0] == 1) or known(right.stride(0) == 0)
    return aten.linear(left, right[0].t()) if is_shared else NotImplemented


def _repeat(x: Tensor, repeats: Sequence[Any]) -> Tensor:
    x = x[(None,) * (len(repeats) - x.dim())]
    pairs = list(zip(repeats, x.shape, strict=True))
    tiled = x[(None, slice(None)) * x.dim()].expand([size for pair in pairs for size in pair])
    return tiled.clone(memory_format=torch.contiguous_format).view([a * b for a, b in pairs])


def _embedding(weight: Tensor, indices: Tensor, *options: Any) -> Any:
    if indices.is_contiguous():
        return NotImplemented
    return aten.embedding(weight, indices.contiguous(), *options)


def _cell(operator: Any, x: Tensor, state: Any, *weights: Tensor) -> Any:
    parts = [state] if isinstance(state, Tensor) else state
    if all(map(_has_dense_rows, (x, *parts))):
        return NotImplemented
    state = _dense(state) if isinstance(state, Tensor) else [_dense(part) for part in parts]
    return operator(_dense(x), state, *weights)


def _network(x: Tensor, state: Any, weights: Sequence[Tensor], *settings: Any) -> Any:
    def cell(rows: Tensor, parts: Sequence[Tensor], *own: Tensor) -> Sequence[Tensor]:
        is_gru = len(parts) == 1
        return [aten.gru_cell(rows, *parts, *own)] if is_gru else aten.lstm_cell(rows, parts, *own)

    if is_stack_of_cells(weights, *settings) and known(x.shape[int(settings[-1])] == 1):
        return stack_of_cells(cell, x, state, weights, *settings)
    return _whole_sequences(x, [state] if isinstance(state, Tensor) else state, weights, *settings)


def _whole_sequences(
    x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], *settings: Any
) -> Any:
    """Bring a GRU or an LSTM to a product and a recurrence for each layer and direction."""
    has_biases, layers, dropout, train, bidirectional, batch_first = settings
    each, directions = 4 if has_biases else 2, 1 + bidirectional
    has_projections = len(weights) != layers * directions * each
    if has_projections or (train and dropout and layers > 1):
        return NotImplemented
    if not (x.is_cpu and x.dtype in DTYPES and all(y.dtype == x.dtype for y in (*state, *weights))):
        return NotImplemented
    own = sequences.float_layers([weights[at : at + each] for at in range(0, len(weights), each)])
    places = sequences.places_in(x.shape, batch_first)
    rows, *last = sequences.through_layers(own, directions, _dense(x.flatten(0, 1)), places, state)
    return rows.view(*x.shape[:2], rows.shape[-1]), *last


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    filled = [x for x in tensors if not known(x.numel() == 0) or x.dtype != tensors[0].dtype]
    if filled and len(filled) < len(tensors) and filled[0].dtype == tensors[0].dtype:
        return torch.cat(filled, dim)
    is_copy = len(tensors) == 1 and tensors[0].is_contiguous()
    return tensors[0].clone() if is_copy else NotImplemented


OURS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.mm.default: _mm,
    aten.mv.default: lambda matrix, vector: _mm(matrix, vector[:, None])[:, 0],
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten.cat.default: _cat,
    aten.stack.default: lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    aten.repeat.default: _repeat,
    aten.dropout.default: lambda x, p, train: NotImplemented if train and p else x,
    aten.embedding.default: _embedding,
    aten.gru_cell.default: functools.partial(_cell, aten.gru_cell),
    aten.lstm_cell.default: functools.partial(_cell, aten.lstm_cell),
    aten.gru.input: _network,
    aten.lstm.input: _network,
}
