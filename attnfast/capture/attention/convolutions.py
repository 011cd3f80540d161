"""A convolution of few channels as a low-rank term, and its weight folded with the next layer's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from attnfast.capture.attention import values
from attnfast.capture.attention.recipe import Recipe
from attnfast.capture.attention.scores import (
    count_of,
    factors_of,
    low_rank,
    low_rank_value,
    unshaped,
)
from attnfast.capture.attention.values import Sizes, Term, Value, lay_out

Numbers = Sequence[int]  # one for each dimension along which a filter moves


def patches(x: Tensor, taps: Numbers, stride: Numbers, pads: Numbers, dilation: Numbers) -> Tensor:
    """What a convolution multiplies at each place, as (batch, *places, channels * taps)."""
    if any(pads):
        x = functional.pad(x, [side for pad in reversed(pads) for side in (pad, pad)])
    # `functional.unfold` takes several times as long as these views and one copy.
    for dim, (count, step, gap) in enumerate(zip(taps, stride, dilation, strict=True), 2):
        x = x.unfold(dim, (count - 1) * gap + 1, step)
        x = x if gap == 1 else x[..., ::gap]
    return x.movedim(1, len(taps) + 1).flatten(len(taps) + 1)


def convolved(
    operands: Sequence[Value], settings: Sequence[Numbers], shape: Sizes, dtype: torch.dtype
) -> Value:
    """The convolution of an input, a weight and perhaps a bias. The settings are `patches`'."""
    x, weight, *bias = (values.finish(x, dtype, range(len(x.shape))) for x in operands)
    (outputs, channels, *taps), rows = operands[1].shape, (shape[0], *shape[2:])
    # Torch lets one number stand for all dimensions.
    settings = [list(each) * (len(taps) // len(each)) for each in settings]
    count = channels * math.prod(taps)
    recipes = Recipe(patches, x, taps, *settings), Recipe(torch.flatten, weight, 1), *bias
    value = low_rank_value(recipes, (*rows, count), (*rows, outputs))
    return values.permute(value, [0, len(rows), *range(1, len(rows))])


def is_convolved(term: Term) -> bool:
    recipe = unshaped(term.recipe)
    if recipe.function is not low_rank:
        return False
    while recipe.function in (low_rank, torch.broadcast_to, torch.reshape, lay_out):
        recipe = recipe.arguments[0]
    return recipe.function is patches


def folded(
    value: Value, dim: int, layer: Sequence[Recipe], shape: Sizes, dtype: torch.dtype
) -> Value | None:
    """A linear layer along a convolution's channels, with their two weights multiplied first.

    The layer has a matrix and perhaps a bias, in that dtype. None if the value is anything more.
    """
    if value.activation or not is_convolved(value.terms[0]) or values.same(shape[dim], 1):
        return None
    value, runs = values.by_dimension(value)
    (term, *biases), channels = value.terms, tuple(runs[dim])
    factors = factors_of(term, value, channels)
    if factors is None or any(x.axes != channels for x in biases):
        return None
    (features, projection), (matrix, *bias) = factors, layer
    count, inner = count_of(features), value.shape[dim]
    whole = (*[value.sizes[axis] for axis in term.axes[:-1]], count)
    rows = Recipe(lay_out, features.recipe, whole, dtype, range(len(whole)))
    columns = Recipe(lay_out, Recipe(torch.t, projection), (count, inner), dtype, (0, 1))
    # As a plain product of weights, it is hoisted like any other.
    both = Recipe(functional.linear, matrix, columns)
    if biases:
        first = Recipe(lay_out, values.total(biases).recipe, (inner,), dtype, (0,))
        bias = [Recipe(functional.linear, first, matrix, *bias)]
    product = Recipe(low_rank, Recipe(torch.broadcast_to, rows, whole), both)
    sizes = tuple(shape[dim] if at in channels else size for at, size in enumerate(value.sizes))
    return Value(shape, sizes, (Term(product, term.axes), *[Term(x, channels) for x in bias]))
