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
        self.key_batch, self.batch, self.queries = key_batch, batch, queries
        self.weights_shape = (*batch, *queries, keys)
        self.folded = queries  # (n',), or ()
        self._order: list[int] | None = None  # the dimensions of B, then those of n'
        if not same_shape(key_batch, batch):
            aligned = (1,) * (len(batch) - len(key_batch)) + key_batch
            own = [d for d in range(len(batch)) if aligned[d] == batch[d]]
            others = [d for d in range(len(batch) + len(queries)) if d not in own]
            self.folded = (math.prod([self.weights_shape[d] for d in others]),)
            self._order, self._flat_shape = own + others, (math.prod(key_batch), *self.folded)
        self.is_in_order = self._order is None or self._order == sorted(self._order)
        # Whether the kernels' results have the call's shapes already.
        if self._order is None:
            self.is_flat = len(batch) == 1
        else:
            self.is_flat = self.is_in_order and len(self._order) == 2 and len(own) == 1

    @property
    def pairs(self) -> int:
        """Of a query and a key."""
        return math.prod(self.weights_shape)

    def rows(self, tensor: Tensor, *trailing: int) -> Tensor:
        """(..., n, *trailing), which may broadcast -> (B, n', *trailing)."""
        if self._order is not None:
            return self._folded(tensor, self._order, self._flat_shape, trailing)
        shape = (*self.queries, *trailing)
        if len(self.batch) > 1 and tensor.dim() >= len(shape):
            # The batch first, since merging may copy it.
            own = tuple(tensor.shape)[tensor.dim() - len(shape) :]
            tensor = flatten(tensor, self.batch, *own)
            return tensor if own == shape else tensor.expand(-1, *shape)
        return flatten(tensor, self.batch, *shape)

    def groups(self, tensor: Tensor) -> Tensor:
        """(..., H), which is the same for all n -> (B, G, H), where n' is G * n."""
        assert self._order is not None
        order = self._order[: len(self.batch)]
        flat = self._flat_shape[0], self.folded[0] // math.prod(self.queries)
        return self._folded(tensor, order, flat, (tensor.shape[-1],))

    def _folded(self, tensor: Tensor, order: list[int], flat: Shape, trailing: Shape) -> Tensor:
        whole = (*self.weights_shape[: len(order)], *trailing)
        if not same_shape(tensor.shape, whole):
            tensor = tensor.expand(*whole)
        if not self.is_in_order:
            tensor = tensor.permute(*order, *range(len(order), len(whole)))
        shape = (*flat, *trailing)
        return tensor if same_shape(tensor.shape, shape) else tensor.reshape(*shape)

    def restore(self, tensor: Tensor | None) -> Tensor | None:
        """(B, n', D) -> (..., n, D)."""
        if tensor is None:
            return None
        if self.is_in_order:
            return tensor.view(*self.batch, *self.queries, tensor.shape[-1])
        assert self._order is not None
        rank = len(self._order)
        tensor = tensor.view(*[self.weights_shape[d] for d in self._order], tensor.shape[-1])
        return tensor.permute(*[self._order.index(d) for d in range(rank)], rank).contiguous()
