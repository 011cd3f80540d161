"""The calls that read or write where a tensor of indices says."""

from typing import Any

from attnfast.program.ir import Operation, View
from attnfast.program.kernel_calls.base import Calls, Rules, require
from attnfast.program.kernel_calls.operands import (
    MOST_DIMENSIONS,
    NUMBERS,
    broadcast,
    constant,
    elementwise,
    in_rows,
    joined,
    merged,
    permuted,
    strided_call,
    unsqueezed,
)


def _indexed(whole: View, dim: int, indices: View, plain: View) -> list[View]:
    """The operands of a gather or a scatter, where `plain` has an element for each index.

    The indexed tensor gets the dimension `dim` first, and then the three of the indices.
    """
    require(indices.dtype == "int64" and whole.dtype == plain.dtype and isinstance(dim, int))
    require(0 < len(indices.shape) == len(whole.shape) == len(plain.shape))
    strides = list(whole.strides)
    strides[dim] = 0
    views = merged([indices, whole.laid_out(indices.shape, strides), plain])
    require(len(views[0].shape) < MOST_DIMENSIONS)
    indices, firsts, plain = views
    while len(firsts.shape) < MOST_DIMENSIONS - 1:
        firsts = unsqueezed(firsts, 0)
    return [joined(permuted(whole, [dim]), firsts), indices, plain]


def _gather(operation: Operation, source: View, dim: int, indices: View, *_: Any) -> Calls:
    return [strided_call("gather", _indexed(source, dim, indices, *operation.results))]


def _index_select(operation: Operation, source: View, dim: int, indices: View) -> Calls:
    require(source.shape and len(indices.shape) == 1 and isinstance(dim, int))
    strides: list[Any] = [0] * len(source.shape)
    strides[dim] = indices.strides[0]
    return _gather(operation, source, dim, indices.laid_out(operation.results[0].shape, strides))


def _scatter(
    operation: Operation, x: View, dim: int, indices: View, source: Any, reduce: str | None = None
) -> Calls:
    (result,) = operation.results
    require(reduce is None or (reduce == "add" and x.dtype in NUMBERS))
    if not isinstance(source, View):
        require(x.dtype == "float32" or (x.dtype in NUMBERS and isinstance(source, int)))
        source = broadcast(constant(source, x.dtype), indices.shape)
    views = _indexed(result, dim, indices, source)[::-1]
    copy = [] if x == result else [elementwise("copy", [x], result)]
    return [*copy, strided_call("scatter_add" if reduce else "scatter", views)]


def _one_hot(operation: Operation, classes: View, _: int) -> Calls:
    (result,), last = operation.results, len(classes.shape)
    require(classes.dtype == "int64")
    column = broadcast(unsqueezed(classes, last), result.shape)
    return [strided_call("one_hot", in_rows([column, result], [last]))]


def _checked_lengths(operation: Operation, lengths: View, keys: Any) -> Calls:
    """A copy, after a gather from keys + 1 zeros, which fails at a length that is out of range."""
    zeros = broadcast(constant(0, "int64"), [keys + 1])
    return [
        *_gather(operation, zeros, 0, lengths),
        elementwise("copy", [lengths], *operation.results),
    ]


RULES: Rules = {
    "checked_lengths": _checked_lengths,
    "gather": _gather,
    "index_select": _index_select,
    "scatter": _scatter,
    "scatter_add": lambda *given: _scatter(*given, "add"),  # type: ignore[call-arg]
    "one_hot": _one_hot,
}
# A kernel cannot raise torch's error for a bad index, and leaves that to the step as written.
WITH_INDICES = tuple(RULES)
