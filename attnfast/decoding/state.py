"""A decoder's state: a nest of tensors, which move with their beams, and memories."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.decoding.nests import is_memory, leaves, mapped
from attnfast.memory import Memory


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


def size_of_a_beam(state: Any) -> int:
    """The elements that a step reads for each beam, of tensors (B, beams, ...) and of memories."""
    parts = [x._keys.key[:, None] if isinstance(x, Memory) else x for _, x in leaves(state, "")]
    return 1 + sum([math.prod(x.shape[2:]) for x in parts if isinstance(x, Tensor)])


def with_memories_of(state: Any, rows: Sequence[int]) -> Any:
    """The state with these sentences' rows of its memories. Its tensors stay as they are."""
    return mapped(state, lambda x: x.select(list(rows)) if is_memory(x) else x)


def followed(
    state: Any, origins: Tensor | None, stepped: tuple[int, ...], staying: Sequence[Tensor | None]
) -> tuple[Any, list[Tensor]]:
    """Tensors (*stepped, ...) -> (B, beams, ...): each beam gets a copy of the row it goes on from.

    Without origins, that is its own row. A tensor that has its own place in `staying`, as
    `tensors_in` counts them, stays as it is. Returns the new state, and its tensors.
    """
    tensors: list[Tensor] = []
    (batch, beams), others = stepped, iter(staying)

    def follow(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            shape = leaf.shape
            if len(shape) > 1 and shape[0] == batch and shape[1] == beams:
                if leaf is next(others, None):
                    pass
                elif origins is None:
                    leaf = leaf.clone(memory_format=torch.contiguous_format)
                else:
                    rows = leaf.flatten(0, 1).index_select(0, origins.flatten())
                    leaf = rows.view(*origins.shape, *shape[2:])
                tensors.append(leaf)
                return leaf
        elif is_memory(leaf):
            return leaf
        name = next(name for name, other in leaves(state, "state") if other is leaf)
        _check_leaf(f"the step's new {name}", leaf)
        wanted = f"start with the (B, beams) of its tokens, {tuple(stepped)}"
        raise ValueError(f"the step's new {name} must {wanted}, got shape {tuple(leaf.shape)}")

    return mapped(state, follow), tensors
