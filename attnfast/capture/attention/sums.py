"""Turns the reduction of weights times values into a matrix product."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from attnfast.capture.attention.recipe import Miss, Recipe
from attnfast.capture.attention.values import Term, Value, combine, merge, total
from attnfast.runtime.fused_operators import weighted_sum
from attnfast.runtime.fx_graphs import example, name_of

# In place of an activation. Like one, it makes a value collect its factors and wait for a sum.
WEIGHTS = ("weights", 0.0)


def merge_sums(graph: fx.Graph) -> None:
    """Make one sum of `(x * y).sum(-1).sum(-1)`, so that all the keys go into one product."""
    for inner in list(graph.nodes):
        outer = inner.next
        if list(inner.users) != [outer] or not (_summed(inner) and _summed(outer)):
            continue
        product, first = inner.all_input_nodes[0], _summed(inner)
        if name_of(product) != "mul" or len(product.users) != 1:
            continue
        rank = example(product).dim()
        keeps = example(inner).dim() == rank
        if keeps != (example(outer).dim() == example(inner).dim()):
            continue
        left = [dim for dim in range(rank) if keeps or dim not in first]
        dims = sorted({*first, *[left[dim] for dim in _summed(outer)]})
        outer.op, outer.target = "call_function", torch.sum
        outer.args, outer.kwargs = (product, tuple(dims), keeps), {}
        graph.erase_node(inner)


def _summed(node: fx.Node) -> list[int]:
    """The dimensions that the node is given to sum, if it is a plain sum of floats."""
    is_sum = node.target is torch.sum or (node.op, node.target) == ("call_method", "sum")
    if not is_sum or not node.args or not node.kwargs.keys() <= {"dim", "keepdim"}:
        return []
    given = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    dims: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    whole = example(node.all_input_nodes[0])
    is_plain = whole.is_floating_point() and whole.dim() and all(type(x) is int for x in dims)
    return [dim % whole.dim() for dim in dims] if is_plain else []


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
