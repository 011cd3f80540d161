"""A scope in which the weights that a loop uses at every step get their gradients at the end."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnfast import backends, heuristics
from attnfast.core import torch_internals
from attnfast.core.deferred.matrices import (
    DeferredGradient,
    Product,
    one_hot_product,
    outer_product,
)
from attnfast.core.deferred.tokens import Grads
from attnfast.core.operands import DTYPES
from attnfast.core.routing import DIRECT, route_of

# By a weight's use (it may be tied) and the ids of it and its bias: those tensors, what the weight
# was like, its gradient and its token.
Tokens = dict[tuple[Any, ...], tuple[Any, tuple[Any, ...], DeferredGradient, Tensor]]
Deferred = tuple[DeferredGradient, Tensor] | tuple[None, None]
NOT_DEFERRED = (None, None)


class _Deferral(threading.local):
    tokens: Tokens | None = None


scope = _Deferral()


@contextlib.contextmanager
def deferring(tokens: Tokens) -> Iterator[None]:
    """Steps that are given the same dict share their tokens."""
    outer, scope.tokens = scope.tokens, tokens
    try:
        yield
    finally:
        scope.tokens = outer


def is_open() -> bool:
    # A checkpoint must save the same tensors when it runs again, perhaps outside the scope.
    return (
        not torch.compiler.is_compiling()
        and scope.tokens is not None
        and backends.forced.name != "reference"
        and not torch_internals.has_saved_tensor_hooks()
    )


def pays(rows: Tensor, weight: Tensor, largest: int = 0) -> bool:
    """Whether a step would save less than the gradient that it would otherwise write.

    A cell's smaller weight counts as its largest, since the cell has our node anyway.
    """
    outputs, inputs = weight.shape
    size = outputs * inputs
    return (
        max(size, largest) >= heuristics.SMALLEST_DEFERRED_WEIGHT
        and rows.numel() // inputs * (outputs + inputs) < size
    )


def token_for(rows: Tensor, weight: Tensor, bias: Tensor | None, largest: int) -> Deferred:
    if not (weight.requires_grad and is_open() and pays(rows, weight, largest)):
        return NOT_DEFERRED
    if type(bias) is torch.nn.Parameter and bias.requires_grad and bias.is_leaf:
        return token_in(scope.tokens, rows, weight, outer_product, bias)
    return token_in(scope.tokens, rows, weight, outer_product)


def token_in(
    tokens: Tokens | None, rows: Tensor, weight: Tensor, use: Product, *bias: Tensor
) -> Deferred:
    """A token stands for no values, so it stays right however the weight is edited."""
    if not weight.is_leaf:
        return NOT_DEFERRED
    # Under autocast, each step would have to cast the weight, where torch casts it once.
    if torch.is_autocast_enabled(rows.device.type) or route_of(rows, weight) is not DIRECT:
        return NOT_DEFERRED
    if weight.dtype not in DTYPES or weight.layout is not torch.strided or rows.is_nested:
        return NOT_DEFERRED
    assert tokens is not None
    name = use, id(weight), *map(id, bias)
    kind, known = (weight.shape, weight.dtype, weight.device), tokens.get(name)
    # Autograd runs old nodes last, and FSDP needs a gradient before the pass leaves its module.
    if known is None or known[1] != kind or known[2].buffers.were_used:
        if not isinstance(weight, torch.nn.Parameter):  # such may be new at every step
            return NOT_DEFERRED
        new = DeferredGradient.with_token(weight, use, *bias)
        known = tokens[name] = (weight, *bias), kind, *new
    return known[2:]


def weight_gradients(
    deferred: DeferredGradient | None,
    rows: Tensor | None,
    grad_output: Tensor,
    needs_bias: bool,
    multiply: Product = outer_product,
    owns_gradient: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of a product's token, weight and bias. rows is None if the weight needs none.

    owns_gradient says that nobody else can reach grad_output, and so edit it.
    """
    if grad_output.dim() != 2:
        grad_output = grad_output.reshape(-1, grad_output.shape[-1])
    token = weight = None
    if rows is not None:
        rows = rows if rows.dim() == 2 else rows.reshape(-1, rows.shape[-1])
        if deferred is None:
            weight = multiply(grad_output, rows, torch.Size())
        else:
            token, weight = _saved_or_multiplied(deferred, grad_output, rows, owns_gradient)
            needs_bias = needs_bias and not (weight is None and deferred.has_bias)
    return token, weight, grad_output.sum(0) if needs_bias else None


def _saved_or_multiplied(
    deferred: DeferredGradient, left: Tensor, right: Tensor, owns_left: bool = False
) -> Grads:
    """The gradients of the token and of the weight."""
    if (token := deferred.save(left, right, owns_left)) is not None:
        return token, None
    if torch_internals.in_compiled_autograd():
        token = right.new_empty(0, dtype=torch.float32)  # such a pass cannot add None
    return token, deferred.multiply(left, right, deferred.shape)


def look_up(words: Tensor, table: Tensor, padding: int | None) -> Tensor | None:
    """`functional.embedding` with the table's gradient deferred, or None if it cannot be."""
    if not (table.requires_grad and is_open() and 0 < 4 * words.numel() < len(table)):
        return None
    deferred, token = token_in(scope.tokens, words, table, one_hot_product)
    return None if deferred is None else _Lookup.apply(token, table, words, padding, deferred)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Any, table: Tensor, words: Tensor, *options: Any) -> Tensor:
        ctx.padding, ctx.deferred = options
        ctx.save_for_backward(words)
        # Detached, because torch may return a view here, which the caller then could not edit.
        return functional.embedding(words, table, ctx.padding).detach()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Grads:
        words = ctx.saved_tensors[0].reshape(-1, 1).long()
        rows = grad_outputs[0].reshape(len(words), -1)
        if ctx.padding is not None:
            rows = rows.masked_fill(words == ctx.padding % ctx.deferred.shape[0], 0)
        return *_saved_or_multiplied(ctx.deferred, words, rows), None, None, None
