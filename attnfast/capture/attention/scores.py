"""Turns the reduction of an activated sum into a fused call."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from attnfast.capture.attention import values
from attnfast.capture.attention.recipe import Miss, Recipe
from attnfast.capture.attention.values import Sizes, Term, Value, axes_of, combine, merge, total
from attnfast.runtime.fused_operators import fused_scores


def low_rank(features: Tensor, projection: Tensor) -> Tensor:
    """A linear map of few features. Its own function, so that its recipe can be told apart."""
    return torch.nn.functional.linear(features, projection)


def low_rank_value(recipes: Sequence[Recipe], features_shape: Sizes, shape: Sizes) -> Value:
    """A narrow input's projection, from the features, the weight and perhaps a bias."""
    features, projection, *bias = recipes
    whole = Recipe(torch.broadcast_to, features, features_shape)
    value = values.plain(Recipe(low_rank, whole, projection), shape)
    return value._replace(terms=(*value.terms, *[Term(x, (len(value.sizes) - 1,)) for x in bias]))


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def ones(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_ones(shape, dtype=torch.float32)


def _sides(value: Value, width: set[int], weighted: set[int]) -> tuple[list[Term], list[Term]]:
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
    return min(candidates, key=lambda sides: sorted([len(axes_of(s)) for s in sides])[::-1])


def unshaped(recipe: Recipe) -> Recipe:
    while recipe.function in (torch.squeeze, torch.reshape):
        recipe = recipe.arguments[0]
    return recipe


def factors_of(term: Term, value: Value, width: Sequence[int]) -> tuple[Term, Recipe] | None:
    """A low-rank term's features, whose last axis takes the width's number, and its projection."""
    recipe = unshaped(term.recipe)
    if recipe.function is not low_rank or list(term.axes[-1:]) != list(width):
        return None
    features, projection = recipe.arguments
    *rows, _ = features.arguments[1]
    sizes = [value.sizes[axis] for axis in term.axes[:-1]]
    if math.prod(rows) != math.prod(sizes):
        return None
    return Term(Recipe(torch.reshape, features, [*sizes, -1]), term.axes), projection


def count_of(features: Term) -> int:
    """How many features `factors_of` has found."""
    return features.recipe.arguments[0].arguments[1][-1]


def _score_vector(value: Value, width: Sequence[int], like: Recipe) -> Term:
    factors = list(value.factors)
    how, first = factors[0] if factors else (None, None)
    if how is operator.mul and isinstance(first, Term) and set(width) <= set(first.axes):
        weight, factors = Term(Recipe(widen, first.recipe), first.axes), factors[1:]
    else:
        weight = Term(Recipe(ones, like, [value.sizes[axis] for axis in width]), tuple(width))
    for how, factor in factors:
        weight = combine(how, weight, factor)
    return weight


def reduce_activated(value: Value, width: Sequence[int], dtype: torch.dtype) -> Term:
    """The sum of value over the axes in width."""
    assert value.activation is not None
    weighted = axes_of(x for _, x in value.factors if isinstance(x, Term))
    if outputs := weighted - axes_of(value.terms) - set(width):
        count = math.prod(value.sizes[axis] for axis in outputs)
        raise Miss(f"it is multiplied by a matrix with {count} outputs, not by a vector")
    query_terms, key_terms = _sides(value, set(width), weighted)
    factored = None
    for term in key_terms:
        others = [other for other in key_terms if other is not term]
        # The term may differ between queries, as the coverage of each beam does.
        is_covered = set(term.axes) <= axes_of(others) | (axes_of(query_terms) - set(width))
        if is_covered and (factored := factors_of(term, value, width)):
            key_terms = others
            break
    query, key = total(query_terms), total(key_terms)
    batch = sorted(set(query.axes) & set(key.axes) - set(width))
    queries, keys = (sorted(set(side.axes) - {*batch, *width}) for side in (query, key))

    weight, terms = _score_vector(value, width, key.recipe), []
    if factored is not None:
        count = count_of(factored[0])
        sizes = tuple(count if axis in width else size for axis, size in enumerate(value.sizes))
        terms = [merge(factored[0], sizes, [batch, queries, keys, width]), factored[1]]
    vector = merge(weight, value.sizes, [batch, width] if weighted - set(width) else [width])
    sides = [merge(x, value.sizes, [batch, y, width]) for x, y in ((query, queries), (key, keys))]
    scores = Recipe(fused_scores, *sides, vector, *value.activation, dtype, *terms)
    groups = {"B": batch, "n": queries, "m": keys, "H": width}
    counts = (f"{name} {math.prod(value.sizes[a] for a in axes)}" for name, axes in groups.items())
    what = "scores and a low-rank term" if terms else "scores"
    scores.fusion = f"{value.activation[0]} {what} with {', '.join(counts)}"
    axes = (*batch, *queries, *keys)
    return Term(Recipe(torch.reshape, scores, [value.sizes[axis] for axis in axes]), axes)
