"""From any broadcast leading dimensions to the one batch dimension of the kernels, and back."""

import math

from torch import Tensor

Shape = tuple[int, ...]


def same_shape(first: Shape, second: Shape) -> bool:
    # Tuples compare their items before their lengths, which export would record as constraints.
    return len(first) == len(second) and first == second


def broadcast(first: Shape, second: Shape) -> Shape | None:
    """None if the shapes do not broadcast. torch's own takes as long as a small decoding step."""
    if not second or same_shape(first, second):
        return first
    first = (1,) * (len(second) - len(first)) + first
    second = (1,) * (len(first) - len(second)) + second
    merged = []
    for a, b in zip(first, second, strict=True):
        if a != 1 and b != 1 and a != b:
            return None
        merged.append(b if a == 1 else a)
    return tuple(merged)


def flatten(tensor: Tensor, batch: Shape, *trailing: int) -> Tensor:
    """Broadcast to (*batch, *trailing) and merge the batch; a view wherever strides allow."""
    shape = (*batch, *trailing)
    if tensor.dim() != len(shape) or tensor.shape != shape:
        tensor = tensor.expand(*shape)
    return tensor if len(batch) == 1 else tensor.reshape(math.prod(batch), *trailing)


class Fold:
    """Lays per-query tensors out as (B, n', ...), where B counts the distinct rows of keys.

    A leading dimension along which the keys do not change, such as beams, joins the queries, so
    the keys are neither copied nor read again for it. Otherwise a single step stays without n.
    """

    def __init__(self, key_batch: Shape, batch: Shape, queries: Shape, keys: int) -> None:
        """queries is (n,), or () for a single step."""
        self.batch, self.queries = batch, queries
        self.weights_shape = (*batch, *queries, keys)
        self.own = batch  # the sizes of the dimensions that make up B
        self.folded = queries  # (n',), or ()
        self.order: list[int] | None = None  # the dimensions of B, then those of n'
        if not same_shape(key_batch, batch):
            aligned = (1,) * (len(batch) - len(key_batch)) + key_batch
            own = [d for d in range(len(batch)) if aligned[d] == batch[d]]
            others = [d for d in range(len(batch) + len(queries)) if d not in own]
            self.own = tuple([batch[d] for d in own])
            self.folded = (math.prod([self.weights_shape[d] for d in others]),)
            self.order = own + others

    def _arrange(self, tensor: Tensor, trailing: int) -> Tensor:
        assert self.order is not None
        rank = len(self.order) + trailing
        tensor = tensor[(None,) * (rank - tensor.dim())]
        return tensor.permute(*self.order, *range(len(self.order), rank))

    def rows(self, tensor: Tensor, *trailing: int) -> Tensor:
        """(..., n, *trailing), which may broadcast -> (B, n', *trailing)."""
        if self.order is None:
            return flatten(tensor, self.batch, *self.queries, *trailing)
        sizes = [self.weights_shape[d] for d in self.order]
        tensor = self._arrange(tensor, len(trailing)).expand(*sizes, *trailing)
        return tensor.reshape(math.prod(self.own), *self.folded, *trailing)

    def restore(self, tensor: Tensor | None) -> Tensor | None:
        """(B, n', D) -> (..., n, D)."""
        if tensor is None or (self.order is None and len(self.batch) == 1):
            return tensor
        if self.order is None:
            return tensor.view(*self.batch, *self.queries, tensor.shape[-1])
        rank = len(self.order)
        tensor = tensor.view(*[self.weights_shape[d] for d in self.order], tensor.shape[-1])
        return tensor.permute(*[self.order.index(d) for d in range(rank)], rank).contiguous()
