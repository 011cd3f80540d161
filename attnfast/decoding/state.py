"""A decoder's state: tensors and memories, in any nest of lists, tuples and dicts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from attnfast.core.operands import DTYPES
from attnfast.decoding import products
from attnfast.memory import Memory


def mapped(state: Any, change: Callable[[Any], Any]) -> Any:
    """The same nest, with each tensor and memory changed."""
    if isinstance(state, Tensor):
        return change(state)
    if isinstance(state, list | tuple):
        parts = [mapped(part, change) for part in state]
        return type(state)(*parts) if hasattr(state, "_fields") else type(state)(parts)
    if isinstance(state, dict):
        return {key: mapped(part, change) for key, part in state.items()}
    return None if state is None else change(state)


def leaves(state: Any, name: str = "state") -> Iterator[tuple[str, Any]]:
    if isinstance(state, list | tuple | dict):
        for key, part in state.items() if isinstance(state, dict) else enumerate(state):
            yield from leaves(part, f"{name}[{key!r}]")
    elif state is not None:
        yield name, state


def is_memory(leaf: Any) -> bool:
    """A pointer layer's memory is no `Memory`, but selects its rows like one."""
    return not isinstance(leaf, Tensor) and hasattr(leaf, "select")


def _check_leaf(name: str, leaf: Any) -> None:
    if not isinstance(leaf, Tensor) and not is_memory(leaf):
        raise TypeError(
            f"{name} must be a tensor, a memory or None, or a list, tuple or dict of them, "
            f"got {type(leaf).__name__}"
        )


def sentences_in(state: Any) -> tuple[int, torch.device]:
    """How many there are, and where, in the state that the caller gave."""
    first: tuple[str, int, torch.device] | None = None
    for name, leaf in leaves(state):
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
            raise ValueError(
                f"{name} must have a row for each sentence, {first[1]} as {first[0]} has, "
                f"got shape {shape}"
            )
        if device != first[2]:
            raise ValueError(f"{name} must be on {first[2]}, as {first[0]} is, got {device}")
    if first is None:
        raise ValueError("state must hold a tensor or a memory with a row for each sentence")
    return first[1:]


def with_beams(state: Any) -> Any:
    return mapped(state, lambda x: x.unsqueeze(1) if isinstance(x, Tensor) else x)


def of_sentences(state: Any, rows: list[int]) -> Any:
    """Only the memories lose rows here. `followed` picks those of the tensors."""
    return mapped(state, lambda x: x.select(rows) if is_memory(x) else x)


def _is_plain(leaf: Tensor) -> bool:
    return type(leaf) is Tensor and leaf.dtype in DTYPES and leaf.is_cpu and leaf.is_contiguous()


def followed(state: Any, origins: Tensor, stepped: tuple[int, ...], native: bool = False) -> Any:
    """Tensors (*stepped, ...) -> (B, beams, ...): each beam gets the row that it goes on from."""

    def follow(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and (shape := leaf.shape)[:2] == stepped:
            if native and len(shape) == 3 and shape[2] and _is_plain(leaf):
                return products.gather(leaf, origins)
            rows = leaf.flatten(0, 1).index_select(0, origins.flatten())
            return rows.view(*origins.shape, *shape[2:])
        if is_memory(leaf):
            return leaf
        name = next(name for name, other in leaves(state) if other is leaf)
        _check_leaf(f"the step's new {name}", leaf)
        raise ValueError(
            f"the step's new {name} must start with the (B, beams) of its tokens, "
            f"{tuple(stepped)}, got shape {tuple(leaf.shape)}"
        )

    return mapped(state, follow)
