"""A tensor as a sum of small terms that broadcast, and what operators do to one.

A value lists its axes in row-major order, apart from its shape. A reshape therefore changes only
the shape, and the queries' axis stays known while a matrix product has it flattened into the batch.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnfast.capture.attention.recipe import Miss, Recipe

Size = Any  # an int or a torch.SymInt
Sizes = tuple[Size, ...]


class Term(NamedTuple):
    recipe: Recipe
    axes: tuple[int, ...]  # the value's axis for each dimension; it is constant along the others

    @property
    def is_bias(self) -> bool:
        return not self.axes or (self.recipe.only_parameters and len(self.axes) == 1)


# Multiplication or division, and by what: a term or a number.
Factor = tuple[Callable[..., Any], Any]


class Value(NamedTuple):
    """activation(sum of the terms), scaled by the factors, broadcast to sizes, viewed as shape."""

    shape: Sizes
    sizes: Sizes  # of the axes; none is 1
    terms: tuple[Term, ...]
    activation: tuple[str, float] | None = None  # with its negative slope
    factors: tuple[Factor, ...] = ()

    @property
    def recipes(self) -> list[Recipe]:
        scales = [x for _, x in self.factors if isinstance(x, Term)]
        return [term.recipe for term in (*self.terms, *scales)]

    @property
    def broadcasts(self) -> bool:
        return any(len(term.axes) < len(self.sizes) for term in self.terms)

    @property
    def is_broadcast_sum(self) -> bool:
        """Whether some term, not a mere bias, lacks an axis that another has."""
        spanned = len(axes_of(self.terms))
        return any(len(term.axes) < spanned and not term.is_bias for term in self.terms)

    @property
    def outgrows_its_terms(self) -> bool:
        return all(len(term.axes) < len(self.sizes) for term in self.terms)


def same(first: Size, second: Size) -> bool:
    """True only if it holds for every input that the graph accepts, so no guard is added."""
    return statically_known_true(first == second)


def axes_of(terms: Iterable[Term]) -> set[int]:
    return {axis for term in terms for axis in term.axes}


def plain(recipe: Recipe, shape: Sizes) -> Value:
    ones = [dim for dim, size in enumerate(shape) if same(size, 1)]
    sizes = tuple(size for dim, size in enumerate(shape) if dim not in ones)
    recipe = Recipe(torch.squeeze, recipe, ones) if ones else recipe
    return Value(shape, sizes, (Term(recipe, tuple(range(len(sizes)))),))


def arrange(term: Term, axes: Sequence[int]) -> Recipe:
    """The term with one dimension for each of axes, of size 1 where it is constant."""
    recipe = term.recipe
    order = [term.axes.index(axis) for axis in axes if axis in term.axes]
    if order != sorted(order):
        recipe = Recipe(torch.permute, recipe, order)
    for dim, axis in enumerate(axes):
        if axis not in term.axes:
            recipe = Recipe(torch.unsqueeze, recipe, dim)
    return recipe


def merge(term: Term, sizes: Sizes, groups: Sequence[Sequence[int]]) -> Recipe:
    """The term with one full dimension for each group of axes."""
    axes = [axis for group in groups for axis in group]
    recipe = arrange(term, axes)
    if len(term.axes) < len(axes):
        recipe = Recipe(torch.broadcast_to, recipe, [sizes[axis] for axis in axes])
    if any(len(group) != 1 for group in groups):
        shape = [math.prod(sizes[axis] for axis in group) for group in groups]
        recipe = Recipe(torch.reshape, recipe, shape)
    return recipe


def combine(function: Callable[..., Any], first: Term, second: Any) -> Term:
    """An elementwise function of a term and a term or a number."""
    if not isinstance(second, Term):
        return Term(Recipe(function, first.recipe, second), first.axes)
    axes = tuple(sorted(axes_of([first, second])))
    return Term(Recipe(function, arrange(first, axes), arrange(second, axes)), axes)


def total(terms: Iterable[Term]) -> Term:
    smallest_first = sorted(terms, key=lambda term: len(term.axes))
    return functools.reduce(functools.partial(combine, operator.add), smallest_first)


def _with_terms(value: Value, change: Callable[[Term], Term], shape: Sizes, sizes: Sizes) -> Value:
    factors = tuple((how, change(x) if isinstance(x, Term) else x) for how, x in value.factors)
    return Value(shape, sizes, tuple(map(change, value.terms)), value.activation, factors)


def _quotient(size: Size, others: Sequence[Size]) -> Size | None:
    """The size over the first of the others, if that is known to leave no remainder."""
    if same(size // others[0] * others[0], size):
        return size // others[0]
    # Sympy does not divide (a - 2) * (b - 2) by a - 2.
    rests = (math.prod(others[1:stop]) for stop in range(2, len(others) + 1))
    return next((rest for rest in rests if same(others[0] * rest, size)), None)


def _common_axes(first: Sizes, second: Sizes) -> Sizes:
    """The coarsest sizes that merge into both."""
    a, b = ([size for size in sizes if not same(size, 1)] for sizes in (first, second))
    common = []
    while a and b:
        if same(a[0], b[0]):
            a.pop(0)
        else:
            if _quotient(a[0], b) is None:
                a, b = b, a
            if (rest := _quotient(a[0], b)) is None:
                break
            a[0] = rest
        common.append(b.pop(0))
    if a or b:
        raise Miss("a reshape mixes its dimensions")
    return tuple(common)


def _runs(fine: Sizes, coarse: Sizes) -> list[range]:
    """For each coarse size, the fine ones that it is made of."""
    runs, stop = [], 0
    for size in coarse:
        start = stop
        while not same(math.prod(fine[start:stop]), size):
            stop += 1
            if stop > len(fine):
                raise Miss("a reshape mixes its dimensions")
        runs.append(range(start, stop))
    return runs


def refine(value: Value, other: Sizes) -> Value:
    """Split the axes, so that each of the other sizes is a run of them."""
    sizes = _common_axes(value.sizes, other)
    runs = _runs(sizes, value.sizes)

    def split(term: Term) -> Term:
        axes = tuple(axis for old in term.axes for axis in runs[old])
        if len(axes) == len(term.axes):
            return Term(term.recipe, axes)
        return Term(Recipe(torch.reshape, term.recipe, [sizes[axis] for axis in axes]), axes)

    return _with_terms(value, split, value.shape, sizes)


def by_dimension(value: Value) -> tuple[Value, list[range]]:
    """The same value, and the axes of each of its dimensions."""
    value = refine(value, value.shape)
    return value, _runs(value.sizes, value.shape)


def select(value: Value, order: Sequence[int], shape: Sizes, added: Sizes = ()) -> Value:
    """Put the axes in this order. Numbers past the old axes are new ones, of the added sizes."""
    sizes = tuple((*value.sizes, *added)[axis] for axis in order)
    return _with_terms(value, lambda x: Term(x.recipe, (*map(order.index, x.axes),)), shape, sizes)


def permute(value: Value, dims: Sequence[int]) -> Value:
    value, runs = by_dimension(value)
    shape = tuple(value.shape[dim] for dim in dims)
    return select(value, [axis for dim in dims for axis in runs[dim]], shape)


def tile(value: Value, shape: Sizes) -> Value:
    """Expand or repeat to shape. Either gives a dimension a new outermost axis."""
    padded = (1,) * (len(shape) - len(value.shape)) + value.shape
    value, runs = by_dimension(value._replace(shape=padded))
    order: list[int] = []
    added: Sizes = ()
    for run, old, new in zip(runs, padded, shape, strict=True):
        if not same(old, new):
            if not same(new // old * old, new):
                raise Miss("its sizes cannot be compared")
            order.append(len(value.sizes) + len(added))
            added += (new // old,)
        order += run
    return select(value, order, shape, added)


def align(first: Value, second: Value, shape: Sizes) -> tuple[Value, Value]:
    """Both broadcast to shape, over the same axes."""
    first, second = tile(first, shape), tile(second, shape)
    first = refine(first, second.sizes)
    return first, refine(second, first.sizes)


def pad(tensor: Tensor, before: int, after: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (before, after))


def concatenate(pieces: Sequence[Value], shape: Sizes) -> Value:
    """Join on the last dimension: the sum of the pieces, each padded with zeros."""
    rows = shape[:-1]
    for piece in pieces:
        refined, runs = by_dimension(piece)
        rows = _common_axes(rows, refined.sizes[: runs[-1].start])
    terms, start = [], 0
    for piece in pieces:
        width = piece.shape[-1]
        piece = refine(piece, (*rows, width))
        columns = range(len(rows), len(piece.sizes))
        for term in piece.terms:
            own = [axis for axis in term.axes if axis < len(rows)]
            recipe = merge(term, piece.sizes, [*([axis] for axis in own), columns])
            padded = Recipe(pad, recipe, start, shape[-1] - start - width)
            terms.append(Term(padded, (*own, len(rows))))
        start += width
    return Value(shape, (*rows, shape[-1]), tuple(terms))


def finish(value: Value, dtype: torch.dtype, dim_order: Sequence[int]) -> Recipe:
    """The tensor itself, with its dimensions in this order in memory."""
    whole = merge(total(value.terms), value.sizes, [[axis] for axis in range(len(value.sizes))])
    return Recipe(lay_out, whole, value.shape, dtype, dim_order)


def lay_out(tensor: Tensor, shape: Sizes, dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return tensor.to(dtype).reshape(shape).contiguous()
    stored = tensor.to(dtype).reshape(shape).permute(list(order)).contiguous()
    return stored.permute([order.index(dim) for dim in range(len(order))])
