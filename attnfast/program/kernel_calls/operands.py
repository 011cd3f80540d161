"""Lays out views as the kernel "strided" takes them: with one shape, of up to four dimensions."""

from collections.abc import Sequence
from typing import Any

from attnfast.program.ir import View
from attnfast.program.kernel_calls.base import KernelCall, Scalar, require
from attnfast.program.sizes import Polynomial, Size

NUMBERS = ("float32", "int64", "bool")
MOST_DIMENSIONS = 4


def strided_call(function: str, views: Sequence[View], **named: View) -> KernelCall:
    """A call of a function, given its inputs and then its output."""
    names = [*("first", "second", "third")[: len(views) - 1], "output"]
    require(all(len(x.shape) <= MOST_DIMENSIONS for x in views))
    return KernelCall("strided", {**dict(zip(names, views, strict=True)), **named}, function)


def constant(number: object, dtype: str) -> View:
    require(isinstance(number, int | float | Polynomial))
    return View(Scalar(number, dtype), (), (), 0, dtype, "cpu")  # type: ignore[arg-type]


def broadcast(x: View, shape: Sequence[Size]) -> View:
    own = [0 if size == 1 else step for size, step in zip(x.shape, x.strides, strict=True)]
    return x.laid_out(shape, [0] * (len(shape) - len(own)) + own)


def permuted(x: View, order: Sequence[int]) -> View:
    return x.laid_out([x.shape[dim] for dim in order], [x.strides[dim] for dim in order])


def unsqueezed(x: View, dim: int) -> View:
    return x.laid_out(*[[*part[:dim], 1, *part[dim:]] for part in (x.shape, x.strides)])


def joined(left: View, right: View) -> View:
    """The left view with the right one's dimensions after its own."""
    return left.laid_out(left.shape + right.shape, left.strides + right.strides)


def merged(views: Sequence[View], dims: Sequence[int] | None = None) -> list[View]:
    """These dimensions of the views, merged into as few as their strides allow."""
    shape = views[0].shape
    sizes: list[Size] = []
    strides: list[list[Size]] = []  # of each view, for each merged dimension
    for dim in [dim for dim in (range(len(shape)) if dims is None else dims) if shape[dim] != 1]:
        own = [view.strides[dim] for view in views]
        if sizes and strides[-1] == [stride * shape[dim] for stride in own]:
            sizes[-1], strides[-1] = sizes[-1] * shape[dim], own
        else:
            sizes, strides = [*sizes, shape[dim]], [*strides, own]
    return [view.laid_out(sizes, [x[at] for x in strides]) for at, view in enumerate(views)]


def in_rows(views: Sequence[View], along: Sequence[int]) -> list[View]:
    """The views with these dimensions merged into their last, and the others merged before it."""
    others = [dim for dim in range(len(views[0].shape)) if dim not in along]
    rows = [x if x.shape else unsqueezed(x, 0) for x in merged(views, along)]
    require(len(rows[0].shape) == 1)
    return list(map(joined, merged(views, others), rows))


def in_any_order(views: Sequence[View]) -> list[View]:
    """The views merged, in the last one's order in memory if that leaves fewer dimensions."""
    last, order = views[-1], list[int]()
    dims, stride = [dim for dim, size in enumerate(last.shape) if size != 1], 1
    while inner := [dim for dim in dims if last.strides[dim] == stride and dim not in order]:
        order.insert(0, inner[0])
        stride *= last.shape[inner[0]]  # type: ignore[assignment]
    outer = [dim for dim in dims if dim not in order]
    return min(merged(views), merged(views, outer + order), key=lambda x: len(x[0].shape))


def elementwise(function: str, inputs: Sequence[Any], result: View) -> KernelCall:
    """An elementwise call. Each input is a number, or a view that broadcasts to the result."""
    views = [x for x in (*inputs, result) if isinstance(x, View)]
    if function != "copy" or views[0].dtype != result.dtype or len(views) == 1:
        require(all(x.dtype in NUMBERS for x in views))
    whole = [isinstance(x, View | int) or (type(x) is Polynomial and x.is_integer) for x in inputs]
    in_floats = any(x.dtype == "float32" for x in views) or not all(whole)
    require(not in_floats or result.dtype != "int64")
    dtype = "float32" if in_floats else "int64"
    views = [x if isinstance(x, View) else constant(x, dtype) for x in inputs]
    views = [broadcast(x, result.shape) for x in views]
    return strided_call(function, in_any_order([*views, result]))
