"""From a caller's tensors to what kernels read: one batch dimension, one dtype, dense rows."""

import torch
from torch import Tensor

from attnfast import backends
from attnfast.backends.base import laid_out
from attnfast.core.arguments import Keys
from attnfast.core.batch_dimensions import Fold, Shape, broadcast, flatten
from attnfast.core.operands import KINDS, Operands
from attnfast.core.routing import COMPILED, Route

_IN_FLOAT32 = ("score_vector", "group_vectors", "dropout")


def operands_of(keys: Keys, attends: bool = True) -> Operands:
    """In the caller's shapes. Scores alone read neither values nor padding."""
    key, value, score_vector, padding = keys[:4]
    operands = {"key": key}
    if score_vector is not None:
        operands["score_vector"] = score_vector
    if attends and value is not None:
        operands["value"] = value
    if attends and padding is not None:
        operands["live"] = padding
    return operands


def distinct_rows(keys: Keys, backend: str, route: Route) -> Shape:
    """The keys' batch as a kernel gets it.

    Heads that differ only in their score vector are left out of it, if the backend can give each
    group of queries a vector. Their keys and values are then neither copied nor read again.
    """
    key, value, score_vector, padding, batch, _, _ = keys
    if score_vector is None or score_vector.dim() == 1 or route is COMPILED:
        return batch
    if backends.lacking(backend, "group_vectors"):
        return batch
    rows: Shape | None = (1,) * len(batch)
    for tensor, trailing in ((key, 2), (value, 2), (padding, 1)):
        if tensor is not None and rows is not None:
            rows = broadcast(rows, tuple(tensor.shape)[:-trailing])
    return rows or batch


def in_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """dtype is the call's. Masks keep theirs, and some operands are always float32."""
    if name in _IN_FLOAT32:
        dtype = torch.float32
    return tensor if tensor.dtype is dtype or tensor.dtype is torch.bool else tensor.to(dtype)


def of_keys(name: str, tensor: Tensor, rows: Shape, count: int) -> Tensor:
    """An operand of the keys' side, with these rows as its batch. count is the number of keys."""
    if name == "live":
        return laid_out(name, flatten(tensor, rows, count))
    tensor = laid_out(name, tensor)  # before it is expanded
    if name == "score_vector":
        return tensor if tensor.dim() == 1 else flatten(tensor, rows, tensor.shape[-1])
    return flatten(tensor, rows, count, tensor.shape[-1])


def of_call(name: str, tensor: Tensor, fold: Fold, width: int) -> Tensor:
    """Any operand. width is H."""
    axes, count = KINDS[name].axes, fold.weights_shape[-1]
    if name == "group_vectors":
        tensor = fold.groups(tensor)
    elif "n" in axes:
        # An axis that the keys lack does not broadcast.
        sizes, last = {"m": count, "H": width}, range(2 - len(axes), 0)
        tensor = fold.rows(tensor, *[sizes.get(axes[at], tensor.shape[at]) for at in last])
    elif axes[0] == "B":
        return of_keys(name, tensor, fold.key_batch, count)
    return laid_out(name, tensor)
