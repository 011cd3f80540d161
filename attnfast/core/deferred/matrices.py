"""The gradient of a matrix that many steps multiply by, as one product at the end of the pass.

Each step's share is left.T @ right, of two thin matrices. Autograd would write and add a whole
matrix for each. For an embedding, left would be one-hot, so its column of words stands for it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from attnfast.core import kernels, torch_internals
from attnfast.core.deferred.tokens import PassBuffers, Token, used_on_this_stream
from attnfast.core.routing import DIRECT, backward_route_of

# For each matrix. What is saved beyond this is multiplied out, and added to a running sum.
MOST_SAVED_BYTES = 32 << 20

# From what was saved, and the matrix's shape, to its gradient.
Product = Callable[[Tensor, Tensor, torch.Size], Tensor]


class PassBuffer:
    """What was saved for one matrix during one backward pass."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self.saved_bytes = 0
        self.sums: list[Tensor] = []

    def add_up(self, shape: torch.Size, multiply: Product, has_bias: bool) -> list[Tensor]:
        """The gradients of the matrix and, if it has one, of its bias."""

        def joined(steps: tuple[Tensor, ...]) -> Tensor:
            steps = tuple(map(used_on_this_stream, steps))
            if len(shape) == 3:  # a step may have read only the first rows of the batch
                pad = torch.nn.functional.pad
                steps = tuple(pad(x, (0, 0, 0, 0, 0, shape[0] - len(x))) for x in steps)
            return torch.cat(steps, -2)

        sums = self.sums
        if self.pairs:
            left, right = map(joined, zip(*self.pairs, strict=True))
            new = [multiply(left, right, shape), *([left.sum(0)] if has_bias else [])]
            sums = [used_on_this_stream(x).add_(y) for x, y in zip(sums, new, strict=False)] or new
        self.clear()
        assert sums
        return sums


def _suits_kernel(left: Tensor, right: Tensor) -> bool:
    return (
        backward_route_of(left, right) is DIRECT
        and left.dim() == 2
        and kernels.can_read(left, right)
        and kernels.outrun_blas(left, left.shape[1] * right.shape[1])
    )


def outer_product(left: Tensor, right: Tensor, _: torch.Size | None = None) -> Tensor:
    if _suits_kernel(left, right):
        gradient = left.new_empty(left.shape[1], right.shape[1])
        given = {"grad_output": left.contiguous(), "input": right.contiguous()}
        kernels.launch("weight_gradient", {**given, "grad_weight": gradient})
        return gradient
    if torch_internals.autocast_state() is None and left.dtype is right.dtype:
        return left.mT @ right
    with torch.autocast(left.device.type, enabled=False):
        return left.mT @ right.to(left.dtype)


def one_hot_product(tokens: Tensor, right: Tensor, shape: torch.Size) -> Tensor:
    # Unlike index_add, it adds in a fixed order on a GPU too.
    return torch.ops.aten.embedding_dense_backward(right, tokens[:, 0], shape[0], -1, False)


class DeferredGradient:
    """For a matrix (P, Q), or a batch of them. Each step must take the token as an input."""

    def __init__(self, shape: torch.Size, multiply: Product, has_bias: bool) -> None:
        self.shape, self.multiply, self.has_bias = shape, multiply, has_bias
        self.buffers = PassBuffers()

    @classmethod
    def with_token(
        cls, matrix: Tensor, multiply: Product = outer_product, *bias: Tensor
    ) -> tuple["DeferredGradient", Tensor]:
        """The token also stands for a bias (P), whose gradient is the sum of the left rows."""
        deferred = cls(*(form := (matrix.shape, multiply, bool(bias))))
        return deferred, Token.apply(deferred.buffers, lambda x: x.add_up(*form), matrix, *bias)

    def save(self, left: Tensor, right: Tensor, owns_left: bool = False) -> Tensor | None:
        """left (r, P) and right (r, Q). Returns the token's gradient, or None if it cannot wait."""
        is_in_pass = torch_internals.current_backward_pass() >= 0
        if not is_in_pass or backward_route_of(left, right) is not DIRECT:
            return None
        buffer = self.buffers.current(PassBuffer)
        # Copies, since a hook may edit either one before the pass ends.
        buffer.pairs.append((left if owns_left else left.clone(), right.clone()))
        buffer.saved_bytes += left.nbytes + right.nbytes
        if buffer.saved_bytes > MOST_SAVED_BYTES:
            sums = buffer.add_up(self.shape, self.multiply, self.has_bias)
            buffer.sums = [x.float() for x in sums]
        return left.new_empty(0, dtype=torch.float32)
