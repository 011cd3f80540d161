"""The functions that a rewritten fx graph calls, none less precise than what it replaces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from attnfast.core import operators
from attnfast.core.once import attend_once
from attnfast.runtime.fx_graphs import example

# What attnfast's own layers call. Like `fused_scores`, each takes the query and then the key.
OPERATORS = (operators.scores, operators.attend)


def scoring_dtype(first: Tensor, second: Tensor, least: torch.dtype) -> torch.dtype:
    return torch.promote_types(torch.promote_types(first.dtype, second.dtype), least)


def without_autocast(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turn autocast off in a function, on the device of its second argument."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Tensor:
        if not torch.is_autocast_enabled(device := arguments[1].device.type):
            return function(*arguments)
        with torch.autocast(device, enabled=False):
            return function(*arguments)

    return run


@without_autocast
def fused_scores(
    query: Tensor,
    key: Tensor,
    weight: Tensor,
    activation: str,
    slope: float,
    least: torch.dtype,
    *term: Tensor,
) -> Tensor:
    """Additive scores. term is a low-rank term's features and projection, or nothing."""
    dtype = scoring_dtype(query, key, least)
    names = "query", "key", "score_vector", "key_features", "key_projection"
    given = zip(names, (query, key, weight, *term), strict=False)
    return attend_once({name: x.to(dtype) for name, x in given}, activation, slope, 0.0, True)[1]


@without_autocast
def weighted_sum(weights: Tensor, values: Tensor, least: torch.dtype) -> Tensor:
    """(B, n, m) @ (B, m, Dv)."""
    dtype = scoring_dtype(weights, values, least)
    return torch.bmm(weights.to(dtype), values.to(dtype))


def is_stack_of_cells(weights: Sequence[Any], *settings: Any) -> bool:
    """Whether a GRU or an LSTM with these arguments of torch's is one, on a single position.

    The weights are tensors, or nodes of an fx graph.
    """
    has_biases, layers, dropout, train, bidirectional, _ = settings
    is_plain = not bidirectional and len(weights) == layers * (4 if has_biases else 2)
    first = example(weights[0]) if isinstance(weights[0], fx.Node) else weights[0]
    # On a CPU torch calls `dropout` between the layers. cuDNN draws from a state of its own.
    return is_plain and (first.is_cpu or not (train and dropout and layers > 1))


def stack_of_cells(
    cell: Callable[..., Sequence[Tensor]], rows: Tensor, state: Any, weights: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """`torch.gru` or `torch.lstm`, by cell(rows, the parts of its state, *its weights)."""
    has_biases, layers, dropout, train, _, batch_first = settings
    parts, time = [state] if isinstance(state, Tensor) else state, int(batch_first)
    rows, each, new = rows.squeeze(time), 4 if has_biases else 2, []
    for layer in range(layers):
        if layer and train and dropout:
            rows = torch.ops.aten.dropout.default(rows, dropout, True)
        own = weights[layer * each : (layer + 1) * each]
        new.append(cell(rows, [x[layer] for x in parts], *own))
        rows = new[-1][0]
    return rows.unsqueeze(time).clone(), *[torch.stack(x) for x in zip(*new, strict=True)]
