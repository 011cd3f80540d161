"""Turns the reduction of weights times values into a matrix product."""

import operator
from collections.abc import Sequence

import torch

from attnfast.capture.attention.recipe import Miss, Recipe
from attnfast.capture.attention.values import Term, Value, combine, merge, total
from attnfast.runtime.fused_operators import weighted_sum

# In place of an activation. Like one, it makes a value collect its factors and wait for a sum.
WEIGHTS = ("weights", 0.0)


def reduce_weighted(value: Value, keys: Sequence[int], dtype: torch.dtype) -> Term:
    """The sum of value over the axes in keys."""
    weights, summed = total(value.terms), None
    for how, factor in value.factors:
        if not isinstance(factor, Term) or set(factor.axes) <= set(weights.axes):
            weights = combine(how, weights, factor)
        elif summed is None and how is operator.mul:
            summed = factor
        else:
            raise Miss("its weights are multiplied by more than the values")
    if summed is None or not set(keys) <= set(weights.axes) & set(summed.axes):
        raise Miss("it is not summed over the keys")
    batch = sorted(set(weights.axes) & set(summed.axes) - set(keys))
    queries, width = (sorted(set(side.axes) - {*batch, *keys}) for side in (weights, summed))
    left = merge(weights, value.sizes, [batch, queries, keys])
    product = Recipe(weighted_sum, left, merge(summed, value.sizes, [batch, keys, width]), dtype)
    product.fusion = "weighted sum"
    axes = (*batch, *queries, *width)
    return Term(Recipe(torch.reshape, product, [value.sizes[axis] for axis in axes]), axes)
