"""From any broadcast leading dimensions to the one batch dimension of the kernels, and back."""

import math

from torch import Tensor

Shape = tuple[int, ...]


def flatten(tensor: Tensor, batch: Shape, *trailing: int) -> Tensor:
    """Broadcast to (*batch, *trailing) and merge the batch; a view wherever strides allow."""
    shape = (*batch, *trailing)
    if tensor.shape != shape:
        tensor = tensor.expand(*shape)
    return tensor if len(batch) == 1 else tensor.reshape(math.prod(batch), *trailing)


class Fold:
    """Lays per-query tensors out as (B, n', ...), where B counts the distinct rows of keys.

    A leading dimension along which the keys do not change, such as beams, joins the queries, so
    the keys are neither copied nor read again for it.
    """

    __slots__ = ("batch", "order", "own", "queries")

    def __init__(self, key_batch: Shape, batch: Shape, queries: int) -> None:
        self.batch, self.queries = batch, queries
        self.own = batch  # the sizes of the dimensions that make up B
        self.order: list[int] | None = None  # those dimensions, then the ones that join n
        if key_batch != batch:
            aligned = (1,) * (len(batch) - len(key_batch)) + key_batch
            own = [d for d in range(len(batch)) if aligned[d] == batch[d]]
            self.own = tuple([batch[d] for d in own])
            self.order = own + [d for d in range(len(batch)) if d not in own]

    def _arrange(self, tensor: Tensor, trailing: int) -> Tensor:
        assert self.order is not None
        rank = len(self.batch) + 1 + trailing
        tensor = tensor[(None,) * (rank - tensor.dim())]
        return tensor.permute(*self.order, *range(len(self.batch), rank))

    def rows(self, tensor: Tensor, *trailing: int) -> Tensor:
        """(..., n, *trailing), which may broadcast -> (B, n', *trailing)."""
        if self.order is None:
            return flatten(tensor, self.batch, self.queries, *trailing)
        sizes = [self.batch[d] for d in self.order]
        folded = math.prod(sizes[len(self.own) :]) * self.queries
        tensor = self._arrange(tensor, len(trailing)).expand(*sizes, self.queries, *trailing)
        return tensor.reshape(math.prod(self.own), folded, *trailing)

    def masks(self, mask: Tensor, keys: int) -> tuple[Tensor, Tensor | None]:
        """The keys (B, m) that some query attends to, and the mask (B, n', m) if queries differ."""
        arranged = mask if self.order is None else self._arrange(mask, 1)
        query_dims = tuple(range(len(self.own), arranged.dim() - 1))
        if all([arranged.shape[d] == 1 for d in query_dims]):  # noqa: C419 (torch.compile)
            return flatten(arranged.squeeze(query_dims), self.own, keys), None
        return flatten(arranged.any(query_dims), self.own, keys), self.rows(mask, keys)

    def restore(self, tensor: Tensor) -> Tensor:
        """(B, n', D) -> (..., n, D)."""
        if self.order is None:
            if len(self.batch) == 1:
                return tensor
            return tensor.view(*self.batch, self.queries, tensor.shape[2])
        rank = len(self.batch)
        tensor = tensor.view(*[self.batch[d] for d in self.order], self.queries, tensor.shape[2])
        inverse = [self.order.index(d) for d in range(rank)]
        return tensor.permute(*inverse, rank, rank + 1).contiguous()
