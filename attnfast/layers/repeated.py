"""A layer's step without gradients, when it is just like the one before it on the same memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast.backends import forced
from attnfast.core import products
from attnfast.core.modules import weights_of_linear
from attnfast.core.operands import Outputs
from attnfast.core.plan import Repeater
from attnfast.core.routing import DIRECT, route_of
from attnfast.core.torch_internals import autocast_state


def signature_of_step(query: Any, mask: Any, *options: bool) -> tuple[Any, ...] | None:
    """As `signature_of`, in half its time. None unless the step is plain and has no gradients."""
    if torch.is_grad_enabled() or route_of(query, mask) is not DIRECT:
        return None
    try:
        of_query: tuple[Any, ...] = (
            query.shape,
            query.stride(),
            query.dtype,
            query.device,
            query.layout,
        )
        if mask is not None:
            of_query += mask.shape, mask.stride(), mask.dtype, mask.device, mask.layout
    except (AttributeError, RuntimeError):  # no dense tensor, as the checks will say
        return None
    return of_query, options, forced.name, autocast_state()


class RepeatedStep:
    """All that is left of such a step: a product and a kernel."""

    def __init__(
        self,
        signature: tuple[Any, ...],
        query: Tensor,
        projection: nn.Module | None,
        attend: Repeater | None,
    ) -> None:
        """Without `attend`, it records that steps of this signature must go the long way."""
        self.signature, self._projection, self._attend = signature, projection, attend
        weights = None if projection is None else weights_of_linear(projection)
        on_kernel = weights is not None and products.suits_kernel(query, *weights)
        self._multiply = products.small_linear if on_kernel else functional.linear

    def run(self, query: Tensor, mask: Tensor | None) -> Outputs | None:
        """None if the step must go the long way. The caller has found the memory fresh."""
        if self._attend is None:
            return None
        if self._projection is not None:
            if (weights := weights_of_linear(self._projection)) is None:
                return None
            query = self._multiply(query, weights[0], weights[1])
        return self._attend(query, mask)
