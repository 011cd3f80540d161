"""A decoder's state: a nest of tensors, which move with their beams, and memories."""

import itertools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from attnfast.core import kernels
from attnfast.core.operands import DTYPES
from attnfast.decoding.nests import is_memory, leaves, mapped
from attnfast.memory import Memory

_MOVED_NATIVELY = (*DTYPES, torch.int64, torch.bool)


def _check_leaf(name: str, leaf: object) -> None:
    if not isinstance(leaf, Tensor) and not is_memory(leaf):
        wanted = "a tensor, a memory or None, or a list, tuple, dict or dataclass of them"
        raise TypeError(f"{name} must be {wanted}, got {type(leaf).__name__}")


def sentences_in(state: Any) -> tuple[int, torch.device]:
    """Check the caller's state, and return its number of sentences and its device."""
    first: tuple[str, int, torch.device] | None = None
    for name, leaf in leaves(state, "state"):
        _check_leaf(name, leaf)
        if isinstance(leaf, Tensor):
            shape, device = tuple(leaf.shape), leaf.device
        elif isinstance(leaf, Memory):
            shape, device = leaf._keys.batch, leaf._keys.key.device
        else:
            continue
        if not shape:
            raise ValueError(f"{name} must have a row for each sentence, got no batch dimension")
        first = first or (name, shape[0], device)
        if shape[0] != first[1]:
            wanted = f"a row for each sentence, {first[1]} as {first[0]} has"
            raise ValueError(f"{name} must have {wanted}, got shape {shape}")
        if device != first[2]:
            raise ValueError(f"{name} must be on {first[2]}, as {first[0]} is, got {device}")
    if first is None:
        raise ValueError("state must hold a tensor or a memory with a row for each sentence")
    return first[1:]


def _gathered(leaf: Tensor, origins: Tensor, native: bool) -> Tensor:
    is_plain = type(leaf) is Tensor and leaf.dtype in _MOVED_NATIVELY and leaf.is_cpu
    if not (native and is_plain and leaf.dim() > 2 and leaf.numel() and leaf.is_contiguous()):
        rows = leaf.flatten(0, 1).index_select(0, origins.flatten())
        return rows.view(*origins.shape, *leaf.shape[2:])
    picked = leaf.new_empty(*origins.shape, *leaf.shape[2:])
    table, rows = (leaf, picked) if leaf.dim() == 3 else (leaf.flatten(2), picked.flatten(2))
    kernels.launch("gather", {"table": table, "picks": origins, "picked": rows})
    return picked


def followed(
    state: Any, origins: Tensor, stepped: tuple[int, ...], native: bool, left: Container[int]
) -> Any:
    """Tensors (*stepped, ...) -> (B, beams, ...): each beam gets the row that it goes on from.

    Those at the places in `left`, as `tensors_in` counts them, stay as they are.
    """
    places = itertools.count()

    def follow(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.shape[:2] == stepped:
            return leaf if next(places) in left else _gathered(leaf, origins, native)
        if is_memory(leaf):
            return leaf
        name = next(name for name, other in leaves(state, "state") if other is leaf)
        _check_leaf(f"the step's new {name}", leaf)
        wanted = f"start with the (B, beams) of its tokens, {tuple(stepped)}"
        raise ValueError(f"the step's new {name} must {wanted}, got shape {tuple(leaf.shape)}")

    return mapped(state, follow)
