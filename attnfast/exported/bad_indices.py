"""Finds the index that stopped a search, since a kernel only reports that there was one."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from attnfast.program.ir import Operation, Operations, View
from attnfast.program.sizes import Size, value_of


def explained(
    operations: Operations, known: Mapping[int, tuple[str, np.ndarray]], values: Mapping[str, Any]
) -> str | None:
    """What is wrong with one of the `known` buffers, each of which has a name and its contents."""
    known = dict(known)
    for operation in operations:
        if operation.kind == "arange" and operation.results[0].dtype == "int64":
            given = {"start": 0, "step": 1} | operation.arguments
            bounds = [value_of(given[name], values) for name in ("start", "end", "step")]
            ends = [*range(*bounds)[:1], *range(*bounds)[-1:]]
            known[operation.results[0].buffer] = f"the arange at {operation.line}", np.array(ends)
        for indices, size in _lookups_of(operation):
            if indices.buffer in known:
                (name, array), count = known[indices.buffer], value_of(size, values)
                if len(bad := array[(array < 0) | (array >= count)]):
                    return f"{name} must hold integers from 0 to {count - 1}, got {bad[0]}"
    return None


def _lookups_of(operation: Operation) -> Iterator[tuple[View, Size]]:
    """The indices that an operation reads, with the number of entries that they choose among."""
    call: list[Any] = [operation.kind, *operation.arguments.values()]
    match call:
        case ("embedding", table, indices, *_) | ("index", table, [indices]):
            yield indices, table.shape[0]
        case ("int8_lookup", indices, *_):
            yield indices, operation.arguments["scales"].shape[0]
        case ("gather" | "index_select" | "scatter" | "scatter_add", table, dim, indices, *_):
            yield indices, table.shape[dim]
        case ("one_hot", indices, _):
            yield indices, operation.results[0].shape[-1]
        case ("checked_lengths", lengths, keys):
            yield lengths, keys + 1
