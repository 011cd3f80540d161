"""The calls for batches of matrix products and for convolutions."""

from collections.abc import Sequence
from typing import Any

from attnfast.program.ir import Operation, View
from attnfast.program.kernel_calls.base import Calls, Rules, Scalar, require
from attnfast.program.kernel_calls.operands import (
    broadcast,
    elementwise,
    joined,
    merged,
    permuted,
    strided_call,
    unsqueezed,
)

_LARGEST_GEOMETRY = 1 << 20  # as in csrc/cpu/program/strided.cpp


def _bmm(operation: Operation, left: View, right: View, *_: Any) -> Calls:
    require(left.dtype == operation.results[0].dtype == "float32")
    require(1 in (*right.strides[-2:], *right.shape[-2:]))
    return [strided_call("matmul", [left, right, operation.results[0]])]


def _baddbmm(operation: Operation, x: View, left: View, right: View, *_: Any) -> Calls:
    """beta * x + alpha * left @ right. As in torch, a factor of 0 hides its term's NaN."""
    (result,), beta, alpha = operation.results, *map(operation.arguments.get, ("beta", "alpha"))
    require(not operation.is_in_place and alpha != 0)
    require(all(isinstance(factor, int | float) for factor in (alpha, beta)))
    calls = _bmm(operation, left, right)
    if beta == 1:
        return [*calls, elementwise("mul_add", [result, alpha, x], result)]
    calls += [elementwise("mul", [result, alpha], result)] if alpha != 1 else []
    return calls + ([elementwise("mul_add", [x, beta, result], result)] if beta != 0 else [])


def _geometry(given: dict[str, Any], filters: Sequence[Any]) -> list[int]:
    """The stride, the padding before the input and the dilation, for each axis in turn."""
    numbers = []
    for axis, size in enumerate(filters):
        stride, dilation = (given[name][axis % len(given[name])] for name in ("stride", "dilation"))
        require(all(isinstance(x, int) for x in (size, stride, dilation)))
        named = {"valid": 0, "same": dilation * (size - 1) // 2}
        padding = given["padding"]
        padding = named[padding] if isinstance(padding, str) else padding[axis % len(padding)]
        numbers += [stride, padding, dilation]
    require(all(isinstance(x, int) and 0 <= x <= _LARGEST_GEOMETRY for x in numbers))
    return numbers


def _as_one_row(images: list[View]) -> list[View]:
    """Images with their rows joined if they can be, since one long row is gathered sooner."""
    rows = merged(images, (2, 3))
    if len(rows[0].shape) != 1:
        return images
    firsts = [unsqueezed(permuted(x, (0, 1)), 2) for x in images]
    return list(map(joined, firsts, rows))


def _as_product(x: View, weight: View, bias: View | None, result: View) -> Calls:
    """A 1x1 convolution of one pixel, or to one channel, as a product. Others get no calls."""
    if x.shape[1] != weight.shape[1] or x.shape[2] != 1:
        return []
    if x.shape[3] == 1:
        views = [permuted(x, (0, 1)), permuted(weight, (1, 0)), permuted(result, (0, 1))]
    elif weight.shape[0] == 1 and 1 in (x.strides[1], x.strides[3]):
        vector = broadcast(permuted(weight, (0, 1)), (x.shape[0], *weight.shape[:2]))
        views = [vector, permuted(x, (0, 1, 3)), permuted(result, (0, 1, 3))]
    else:
        return []
    sums = [elementwise("add", [views[2], bias], views[2])] if bias else []
    return [strided_call("matmul", views), *sums]


def _convolution(operation: Operation, x: View, weight: View, bias: View | None, *_: Any) -> Calls:
    """A convolution over one axis or two, as one of images."""
    given, views = operation.arguments, [x, *operation.results]
    named = {"weight": weight} | ({"bias": bias} if bias else {})
    require(all(view.dtype == "float32" for view in (*views, *named.values())))
    require(len(weight.shape) in (3, 4) and not given.get("transposed"))
    require(permuted(weight, range(1, len(weight.shape))).is_contiguous)
    geometry = _geometry(given, weight.shape[2:])
    if len(x.shape) < len(weight.shape):
        views = [unsqueezed(view, 0) for view in views]
    if len(weight.shape) == 3:
        views, named["weight"] = [unsqueezed(view, 2) for view in views], unsqueezed(weight, 2)
        geometry = [1, 0, 1, *geometry]
    if named["weight"].shape[2:] == (1, 1) and geometry == [1, 0, 1] * 2:
        views = _as_one_row(views)
        if calls := _as_product(views[0], named["weight"], bias, views[1]):
            return calls
    numbers = View(Scalar(tuple(geometry), "int64"), (len(geometry),), (1,), 0, "int64", "cpu")
    return [strided_call("convolution", views, **named, geometry=numbers)]


RULES: Rules = {
    "bmm": _bmm,
    "baddbmm": _baddbmm,
    "addmm": _baddbmm,
    "conv1d": _convolution,
    "conv2d": _convolution,
    "convolution": _convolution,
}
