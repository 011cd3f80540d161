"""A decoder's state: tensors and memories, in any nest of lists, tuples and dicts."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from attnfast.core import kernels
from attnfast.core.operands import DTYPES
from attnfast.memory import Memory

_MOVED_NATIVELY = (*DTYPES, torch.int64, torch.bool)
_TENSOR = "tensor"
# Made once: building a union takes longer than the test.
_SEQUENCES, _NESTS = (list, tuple), (list, tuple, dict)


def mapped(state: Any, change: Callable[[Any], Any]) -> Any:
    """The same nest, with each tensor and memory changed."""
    if isinstance(state, Tensor):
        return change(state)
    if isinstance(state, _SEQUENCES):
        parts = [mapped(part, change) for part in state]
        return type(state)(*parts) if hasattr(state, "_fields") else type(state)(parts)
    if isinstance(state, dict):
        return {key: mapped(part, change) for key, part in state.items()}
    return None if state is None else change(state)


def tensors_in(state: Any) -> list[Tensor]:
    if isinstance(state, _NESTS):
        parts = state.values() if isinstance(state, dict) else state
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [state] if isinstance(state, Tensor) else []


def outline_of(state: Any) -> Any:
    """The nest with its memories, and a mark in place of each tensor."""
    return mapped(state, lambda x: _TENSOR if isinstance(x, Tensor) else x)


def filled(outline: Any, tensors: Iterable[Tensor]) -> Any:
    free = iter(tensors)
    return mapped(outline, lambda x: next(free) if isinstance(x, str) else x)


def has_outline(state: Any, outline: Any) -> bool:
    if isinstance(outline, dict):
        is_alike = isinstance(state, dict) and list(state) == list(outline)
        return is_alike and has_outline(list(state.values()), list(outline.values()))
    if isinstance(outline, list | tuple):
        is_alike = type(state) is type(outline) and len(state) == len(outline)
        return is_alike and all([has_outline(*x) for x in zip(state, outline, strict=True)])  # noqa: C419
    return isinstance(state, Tensor) if isinstance(outline, str) else state is outline


def leaves(state: Any, name: str = "state") -> Iterator[tuple[str, Any]]:
    if isinstance(state, _NESTS):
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
    state: Any,
    origins: Tensor,
    stepped: tuple[int, ...],
    native: bool = False,
    left: Container[int] = (),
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
        name = next(name for name, other in leaves(state) if other is leaf)
        _check_leaf(f"the step's new {name}", leaf)
        raise ValueError(
            f"the step's new {name} must start with the (B, beams) of its tokens, "
            f"{tuple(stepped)}, got shape {tuple(leaf.shape)}"
        )

    return mapped(state, follow)
