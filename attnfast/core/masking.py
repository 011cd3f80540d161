"""Keeps NaN in padding out of torch's operators, in which 0 * NaN is NaN. Kernels skip it.

Zeroing copies a tensor, and adds a node to the backward. On a CPU it is cheaper to look first.
"""

import math

import torch
from torch import Tensor

from attnfast import reference
from attnfast.core import torch_internals
from attnfast.core.routing import DIRECT, route_of


def _may_look_at(tensor: Tensor) -> bool:
    # A checkpoint must save the same tensors when it runs again, whatever is watching then.
    return (
        route_of(tensor) is DIRECT
        and tensor.is_cpu
        and not torch_internals.has_saved_tensor_hooks()
    )


def is_known_finite(tensor: Tensor) -> bool:
    """False also where reading values would wait for a device, or fix a branch in a graph."""
    return _may_look_at(tensor) and math.isfinite(tensor.detach().sum().item())


def each_row_has_a_key(allowed: Tensor) -> bool:
    """Of a mask (..., m). False also where that cannot be known, as in `is_known_finite`."""
    return _may_look_at(allowed) and bool(allowed.any(-1).all())


def hide_unused(rows: Tensor, used: Tensor) -> Tensor:
    """A copy of rows (..., r, D) with zeros where used (..., r) is False, in the same shape."""
    # A row that several batch entries share stays one row, and is used if any of them uses it.
    while used.dim() >= rows.dim():
        used = used.any(0)
    for dim in range(-used.dim(), 0):
        if rows.shape[dim - 1] == 1 and used.shape[dim] != 1:
            used = used.any(dim, keepdim=True)
    return reference.hide(rows, used)


def joined(mask: Tensor | None, padding: Tensor | None, is_step: bool) -> Tensor | None:
    """A call's mask and the keys' padding as one mask. It may be the caller's own tensor."""
    if padding is None:
        return mask
    padding = padding if is_step else padding.unsqueeze(-2)
    return padding if mask is None else padding & mask


def without_rows_of_no_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    """The rows that a weight multiplied, zeroed where the product's gradient is all 0."""
    if is_known_finite(rows):
        return rows
    return torch.where(gradient.any(-1, keepdim=True), rows, 0)
