"""What each ATen operator does to values. Every spelling in Python comes down to these."""

import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.capture.attention import values
from attnfast.capture.attention.recipe import Miss, Recipe
from attnfast.capture.attention.scores import reduce_activated, widen
from attnfast.capture.attention.sums import WEIGHTS, reduce_weighted
from attnfast.capture.attention.values import Sizes, Term, Value, combine, same

# An unrolled recurrence such as x = x + x / 2 would double them at every step.
MOST_TERMS = 16
# Terms that are scaled apart are rounded apart, and the scale magnifies what their sum then loses.
MOST_GAIN = 16.0


class ResultInfo(NamedTuple):
    """What is known of an operator's result."""

    shape: Sizes
    dtype: torch.dtype


def _linear(value: Value, use: str) -> Value:
    if value.activation is not None:
        raise Miss(f"it is {use} before it is reduced")
    return value


def _reshape(result: ResultInfo, value: Value, *_: Any, **__: Any) -> Value:
    if not same(math.prod(value.shape), math.prod(result.shape)):
        raise Miss("only a part of it is used")
    return value._replace(shape=result.shape)


def _transpose(result: ResultInfo, value: Value, first: int = 0, second: int = -1) -> Value:
    dims = list(range(len(value.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return values.permute(value, dims)


def _cat(result: ResultInfo, pieces: Sequence[Value], dim: int = 0) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    if dim not in (-1, len(result.shape) - 1) or not any(piece.broadcasts for piece in pieces):
        raise Miss("it is concatenated")
    return values.concatenate([_linear(piece, "concatenated") for piece in pieces], result.shape)


def _scale(how: Callable[..., Any], result: ResultInfo, value: Any, by: Any) -> Value:
    if isinstance(by, Value):
        if how is operator.mul and (by.activation or len(by.terms) > len(value.terms)):
            value, by = (by, value) if not value.activation else (value, by)
        value, by = values.align(value, by, result.shape)
        by = values.total(_linear(by, "multiplied by another activation").terms)
    if value.activation is not None:
        return value._replace(factors=(*value.factors, (how, by)))
    if isinstance(by, Term) and any(not set(by.axes) <= set(term.axes) for term in value.terms):
        raise Miss("the sum is multiplied by a tensor that its terms would have to grow to")
    return value._replace(terms=tuple(_scale_term(how, term, by, value) for term in value.terms))


def _scale_term(how: Callable[..., Any], term: Term, by: Any, whole: Value) -> Term:
    if len(whole.terms) == 1:
        return combine(how, term, by)
    if isinstance(by, Term):
        raise Miss("the sum is multiplied by a tensor, which may magnify its rounding errors", True)
    # In half precision two terms could overflow, to opposite infinities, where their sum does not.
    scaled, size = combine(how, Term(Recipe(widen, term.recipe), term.axes), by), abs(float(by))
    scaled.recipe.gain *= size if how is operator.mul else 1 / size if size else math.inf
    if not scaled.recipe.gain <= MOST_GAIN:
        raise Miss(f"the sum is magnified more than {MOST_GAIN:.0f} times", is_worth_logging=True)
    return scaled


def _mul(result: ResultInfo, value: Value, by: Any) -> Value:
    return _scale(operator.mul, result, value, by)


def _div(result: ResultInfo, value: Value, by: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Miss("it is rounded")
    return _scale(operator.truediv, result, value, by)


def _add(result: ResultInfo, first: Value, second: Any, alpha: Any = 1) -> Value:
    _linear(first, "added to something")
    if not isinstance(second, Value):
        smallest, *others = sorted(first.terms, key=lambda term: len(term.axes))
        return first._replace(terms=(combine(operator.add, smallest, second * alpha), *others))
    if not same(alpha, 1):
        second = _mul(result, second, alpha)
    first, second = values.align(first, _linear(second, "added to something"), result.shape)
    if len(first.terms) + len(second.terms) > MOST_TERMS:
        raise Miss(f"it has more than {MOST_TERMS} terms")
    return first._replace(terms=first.terms + second.terms)


def _activate(value: Value, name: str, slope: Any = 0.0) -> Value:
    if not math.isfinite(slope := float(slope)):
        raise Miss(f"the slope is {slope}")
    return _linear(value, "activated twice")._replace(activation=(name, slope))


def _drop(value: Value, axes: Sequence[int], terms: Sequence[Term], shape: Sizes) -> Value:
    kept = [axis for axis in range(len(value.sizes)) if axis not in axes]
    return values.select(Value(shape, value.sizes, tuple(terms)), kept, shape)


def _sum(result: ResultInfo, value: Value, dims: Any = None, *_: Any, **__: Any) -> Value:
    value, runs = values.by_dimension(value)
    axes = sorted(axis for dim in dims or range(len(runs)) for axis in (runs[dim] if runs else ()))
    if not axes:
        return value._replace(shape=result.shape)
    if value.activation is None:
        raise Miss("it is summed without an activation")
    reduce = reduce_weighted if value.activation == WEIGHTS else reduce_activated
    return _drop(value, axes, [reduce(value, axes, result.dtype)], result.shape)


def _mean(result: ResultInfo, value: Value, *arguments: Any, **options: Any) -> Value:
    count = math.prod(value.shape) // math.prod(result.shape)
    if value.activation is None and not same(count, 1):  # before the division fixes a size
        raise Miss("it is summed without an activation")
    return _sum(result, _div(result, value, count), *arguments, **options)


def project(equation: str, tensor: Tensor, matrix: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, matrix.dtype)
    return torch.einsum(equation, tensor.to(dtype), matrix.to(dtype))


def _project(term: Term, matrix: Term, inner: Sequence[int]) -> Term:
    if not set(inner) <= set(matrix.axes):
        raise Miss("it is multiplied by a constant matrix")
    if term.recipe.function is values.pad and list(term.axes[-1:]) == list(inner):
        # A piece of a concatenation meets only its own rows of the matrix.
        piece, before, after = term.recipe.arguments
        rows = Recipe(crop, matrix.recipe, matrix.axes.index(inner[0]), before, after)
        term, matrix = Term(piece, term.axes), Term(rows, matrix.axes)
    axes = tuple(sorted(values.axes_of([term, matrix]) - set(inner)))
    a, b, c = ("".join(string.ascii_letters[i] for i in x) for x in (term.axes, matrix.axes, axes))
    return Term(Recipe(project, f"{a},{b}->{c}", term.recipe, matrix.recipe), axes)


def crop(tensor: Tensor, dim: int, before: int, after: int) -> Tensor:
    return tensor.narrow(dim, before, tensor.shape[dim] - before - after)


def _worth_projecting(value: Value) -> bool:
    """Whether multiplying each term by a matrix is less work than multiplying their sum."""
    joined = any(term.recipe.function is values.pad for term in value.terms)
    return joined or value.outgrows_its_terms


def _matmul(result: ResultInfo, left: Value, right: Value, *_: Any) -> Value:
    """A product of (..., r, 1, k) and (..., 1, c, k), summed over k."""
    if not any(x.activation or _worth_projecting(x) for x in (left, right)):
        raise Miss("it is multiplied by a matrix before the activation")
    if len(right.shape) == 1:
        right = right._replace(shape=(*right.shape, 1))
    right = _transpose(result, right, -2, -1)
    *batch, columns, inner = right.shape
    rows = left.shape[-2] if len(left.shape) > 1 else 1
    left = left._replace(shape=(*batch, rows, 1, inner))
    right = right._replace(shape=(*batch, 1, columns, inner))
    product = ResultInfo((*batch, rows, columns, inner), result.dtype)
    if left.activation or right.activation:
        return _sum(result, _mul(product, left, right), [-1])
    if len(right.terms) > len(left.terms) or not _worth_projecting(left):
        left, right = right, left
    left, right = values.align(left, right, product.shape)
    axes, matrix = values.by_dimension(left)[1][-1], values.total(right.terms)
    return _drop(left, axes, [_project(term, matrix, axes) for term in left.terms], result.shape)


def _addmm(
    result: ResultInfo, bias: Value, left: Value, right: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    if not (same(beta, 1) and same(alpha, 1)):
        raise Miss("its product is scaled")
    return _add(result, _matmul(result, left, right), bias)


def _convolution(
    result: ResultInfo, value: Value, weight: Value, bias: Value | None, *settings: Any
) -> Value:
    """Treat a 1 x 1 convolution with one output channel as a reduction over the channels."""
    stride, padding, _, transposed, _, groups = settings
    is_pointwise = same(math.prod(weight.shape), value.shape[1]) and same(weight.shape[0], 1)
    if not is_pointwise or transposed or groups != 1 or any(padding) or set(stride) != {1}:
        raise Miss("it goes to a convolution that is not 1 x 1 with one output channel")
    total = _sum(result, _mul(ResultInfo(value.shape, result.dtype), value, weight), [1])
    return total if bias is None else _add(result, total, bias)


# These keep the elements in their order, if they keep them all.
_RESHAPES = "view _unsafe_view _reshape_alias squeeze unsqueeze slice select alias clone _to_copy"

# By the operator's name, without the underscore of its in-place form.
RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(_RESHAPES.split(), _reshape),
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], _matmul),
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], _addmm),
    **dict.fromkeys(["t", "transpose"], _transpose),
    **dict.fromkeys(["expand", "repeat"], lambda to, x, *_, **__: values.tile(x, to.shape)),
    "convolution": _convolution,
    "permute": lambda _, value, dims: values.permute(value, dims),
    "cat": _cat,
    "add": _add,
    "sub": lambda result, first, second, alpha=1: _add(result, first, second, -alpha),
    "neg": lambda result, value: _mul(result, value, -1),
    "mul": _mul,
    "div": _div,
    "sum": _sum,
    "mean": _mean,
    "tanh": lambda result, value: _activate(value, "tanh"),
    "relu": lambda result, value: _activate(value, "relu"),
    "leaky_relu": lambda result, value, slope=0.01: _activate(value, "leaky_relu", slope),
}
