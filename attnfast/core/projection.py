"""A query's projection, which in training shares one autograd node with its attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attnfast import reference
from attnfast.core import masking, products, torch_internals
from attnfast.core.deferred import weights as deferred_weights
from attnfast.core.deferred.matrices import DeferredGradient, outer_product
from attnfast.core.deferred.tokens import Grads
from attnfast.core.deferred.weights import Tokens
from attnfast.core.routing import DIRECT, route_of


def _product_without_unused_rows(left: Tensor, right: Tensor, _: torch.Size) -> Tensor:
    """A query without an allowed key may hold NaN."""
    return outer_product(left, masking.without_rows_of_no_gradient(left, right))


class Derivative(NamedTuple):
    """What the backward needs to know of a projection, besides its rows and its weight."""

    on_kernel: bool
    deferred: DeferredGradient | None
    may_lack_keys: bool

    def recompute(self, rows: Tensor, weight: Tensor, attention: Tensor | None) -> Tensor:
        """The projected query, for a backward that is itself differentiated."""
        with torch.enable_grad():
            if attention is not None:
                rows = reference.hide(rows, attention.any(-1))
            return functional.linear(rows, weight)

    def gradients(self, rows: Tensor, weight: Tensor, grad_query: Tensor) -> Grads:
        """Those of `Projection.inputs`."""
        multiply = _product_without_unused_rows if self.may_lack_keys else outer_product
        token, grad_weight, _ = deferred_weights.weight_gradients(
            self.deferred, rows, grad_query, False, multiply
        )
        return products.input_gradient(grad_query, weight, self.on_kernel), grad_weight, token


class Projection(NamedTuple):
    result: Tensor  # it has no gradient
    inputs: tuple[Tensor, Tensor, Tensor | None]  # rows, weight, and the weight's token
    derivative: Derivative
    # Gives the result with a node of its own, for a call that no kernel takes as it comes.
    as_written: Callable[[], Tensor]


def project(
    rows: Tensor,
    weight: Tensor,
    tokens: Tokens,
    may_lack_keys: bool,
    as_written: Callable[[], Tensor],
) -> Projection | None:
    """rows @ weight.T, or None where it must be a node of its own. The steps share the tokens."""
    if not (
        rows.requires_grad
        and weight.requires_grad
        and route_of(rows, weight) is DIRECT
        and torch_internals.autocast_state() is None
        # A checkpoint must save the same tensors when it runs again, whatever is watching then.
        and not torch_internals.has_saved_tensor_hooks()
    ):
        return None
    deferred, token = deferred_weights.NOT_DEFERRED
    # On a GPU saving a step's share takes fewer launches than adding it, whatever the size.
    if rows.is_cuda or deferred_weights.pays(rows, weight):
        deferred, token = deferred_weights.token_in(
            tokens, rows, weight, _product_without_unused_rows
        )
    plain = rows.detach(), weight.detach()
    if on_kernel := products.suits_kernel(*plain, None):
        result = products.multiply(plain[0], {"weight": plain[1]}, len(weight))
    else:
        result = functional.linear(*plain)
    derivative = Derivative(on_kernel, deferred, may_lack_keys)
    return Projection(result, (rows, weight, token), derivative, as_written)
