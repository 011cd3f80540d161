"""Turns the reduction of an activated sum into a fused call."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnfast.functional import additive_scores
from attnfast.integrations.fusion.recipe import Miss, Recipe
from attnfast.integrations.fusion.values import Term, Value, axes_of, combine, merge, total


def fused_scores(
    query: Tensor, key: Tensor, weight: Tensor, activation: str, slope: float, least: torch.dtype
) -> Tensor:
    """What the graph calls. It is never less precise than the operators that it replaces."""
    dtype = torch.promote_types(torch.promote_types(query.dtype, key.dtype), least)
    query, key, weight = query.to(dtype), key.to(dtype), weight.to(dtype)
    if not torch.is_autocast_enabled(key.device.type):
        return additive_scores(query, key, weight, activation=activation, negative_slope=slope)
    with torch.autocast(key.device.type, enabled=False):
        return fused_scores(query, key, weight, activation, slope, least)


def ones(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_ones(shape, dtype=torch.float32)


def _sides(value: Value, width: set[int], weighted: set[int]) -> tuple[Term, Term]:
    """Share the terms between the query and the key, keeping both as small as can be."""
    candidates = []
    for axis in sorted(axes_of(value.terms) - width, reverse=True):
        query = [term for term in value.terms if axis not in term.axes]
        key = [term for term in value.terms if axis in term.axes]
        if not all(term.is_bias for term in query):
            candidates.append((query, key))
    if not candidates:
        raise Miss("its input is not a query and a key added by broadcasting", bool(weighted))
    candidates = [(q, k) for q, k in candidates if width <= axes_of(q) & axes_of(k)]
    if not candidates:
        raise Miss("it is summed over the queries or the keys, not over the width that they share")
    candidates = [(q, k) for q, k in candidates if weighted <= axes_of(q) & axes_of(k)]
    if not candidates:
        raise Miss("its weight differs between queries or between keys")
    query, key = min(candidates, key=lambda sides: sorted([len(axes_of(s)) for s in sides])[::-1])
    return total(query), total(key)


def reduce_activated(value: Value, width: Sequence[int], dtype: torch.dtype) -> Term:
    """The sum of value over the axes in width."""
    assert value.activation is not None
    weighted = axes_of(x for _, x in value.factors if isinstance(x, Term))
    if outputs := weighted - axes_of(value.terms) - set(width):
        count = math.prod(value.sizes[axis] for axis in outputs)
        raise Miss(f"it is multiplied by a matrix with {count} outputs, not by a vector")
    query, key = _sides(value, set(width), weighted)
    batch = sorted(set(query.axes) & set(key.axes) - set(width))
    queries, keys = (sorted(set(side.axes) - {*batch, *width}) for side in (query, key))

    weight = Term(Recipe(ones, key.recipe, [value.sizes[axis] for axis in width]), tuple(width))
    for how, factor in value.factors:
        weight = combine(how, weight, factor)
    scores = Recipe(
        fused_scores,
        merge(query, value.sizes, [batch, queries, width]),
        merge(key, value.sizes, [batch, keys, width]),
        merge(weight, value.sizes, [batch, width] if weighted - set(width) else [width]),
        *value.activation,
        dtype,
    )
    groups = {"B": batch, "n": queries, "m": keys, "H": width}
    sizes = (f"{name} {math.prod(value.sizes[a] for a in group)}" for name, group in groups.items())
    scores.fusion = f"{value.activation[0]} scores with {', '.join(sizes)}"
    axes = (*batch, *queries, *keys)
    return Term(Recipe(torch.reshape, scores, [value.sizes[axis] for axis in axes]), axes)
