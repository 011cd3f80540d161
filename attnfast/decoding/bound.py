"""A decoder's layers as functions, for a loop that records no gradients.

Checking whether a kernel may stand in for a layer takes as long as a small kernel runs, so here it
is done once. `like` has the type, dtype and device of all inputs to come. Without it, or if no
kernel can serve, the function calls the layer. Weights are still read in place at each call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnfast.core.operands import Tensors
from attnfast.core.parts import is_unobserved, weights_of
from attnfast.decoding import cells, kernels, products
from attnfast.decoding.cells import State
from attnfast.decoding.int8 import Int8Cell, Int8Linear
from attnfast.decoding.kernels import Options

# Up to three tensors that stand for their concatenation along the last dimension.
Parts = tuple[Tensor, ...]
_PART_NAMES = ("input", "input_2", "input_3")


def joined(parts: Parts) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _with_parts(operands: Tensors, parts: Parts) -> Tensors:
    tensors = operands.copy()
    for name, part in zip(_PART_NAMES, parts, strict=False):
        tensors[name] = part.contiguous()
    return tensors


def _can_serve(like: Tensor | None, *weights: Tensor | None) -> bool:
    return (
        like is not None
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and kernels.can_read(like, *weights)
        and all(x is None or (x.is_contiguous() and x.numel() > 0) for x in weights)
    )


def product_of(layer: Any, like: Tensor | None) -> tuple[Tensors, int, int] | None:
    """A linear layer's operands for a kernel, and its numbers of inputs and outputs."""
    if type(layer) is Int8Linear and is_unobserved(layer, Int8Linear) and _can_serve(like):
        assert like is not None
        return layer.operands(like.dtype), layer.in_features, layer.out_features
    if like is not None and isinstance(layer, nn.Linear) and is_unobserved(layer, nn.Linear):
        weight, bias = weights_of(layer, "weight", "bias")
        if _can_serve(like, weight, bias):
            return products.operands_of(weight, bias), weight.shape[1], weight.shape[0]
    return None


def _on_kernel(
    kernel: str, result: str, operands: Tensors, width: int
) -> Callable[[Parts], Tensor]:
    def run(parts: Parts) -> Tensor:
        tensors = _with_parts(operands, parts)
        tensors[result] = output = parts[0].new_empty(*parts[0].shape[:-1], width)
        kernels.launch(kernel, tensors)
        return output

    return run


def linear(layer: Any, like: Tensor | None) -> Callable[[Parts], Tensor]:
    if product := product_of(layer, like):
        return _on_kernel("linear", "output", product[0], product[2])
    return lambda parts: products.call_linear(layer, joined(parts))


def maxout(layer: Any, like: Tensor | None) -> Callable[[Parts], Tensor]:
    """The larger of the two halves of the layer's output."""
    if product := product_of(layer, like):
        return _on_kernel("maxout", "maxima", product[0], product[2] // 2)
    return lambda parts: torch.maximum(*products.call_linear(layer, joined(parts)).chunk(2, -1))


def cell(layer: Any, like: Tensor | None) -> Callable[[Parts, State], State]:
    operands = None
    if type(layer) is Int8Cell and is_unobserved(layer, Int8Cell) and _can_serve(like):
        assert like is not None
        operands = layer.operands(like.dtype)
    elif like is not None and any(is_unobserved(layer, x) for x in (nn.GRUCell, nn.LSTMCell)):
        weights = weights_of(layer, *cells.WEIGHT_NAMES)
        operands = cells.operands_of_cell(weights) if _can_serve(like, *weights) else None
    if operands is None:
        return lambda parts, state: cells.call_cell(layer, joined(parts), state)
    return lambda parts, state: cells.step(_with_parts(operands, parts), state)


def embedding(table: Any, scale: float, like: Tensor | None) -> Callable[[Tensor], Tensor]:
    """table(tokens) * scale. For a kernel, the tokens are (B, beams)."""
    if like is not None and is_unobserved(table, nn.Embedding) and table.max_norm is None:
        weight, options = table.weight, Options(scale=scale)
        if _can_serve(like, weight):
            return lambda tokens: products.gather(weight, tokens, options)
    return lambda tokens: table(tokens) * scale
