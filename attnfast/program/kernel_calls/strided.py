"""The calls of the kernel that takes tensors of any strides."""

from collections.abc import Callable, Sequence
from typing import Any

from attnfast.program.ir import Operation, View
from attnfast.program.kernel_calls.base import Calls, KernelCall, Rules, Scalar, require
from attnfast.program.sizes import Polynomial, Size

_NUMBERS = ("float32", "int64", "bool")
_MOST_DIMENSIONS = 4
_AS_IN_TORCH = "copy mul minimum maximum eq ne lt le tanh sigmoid exp log"
WITH_INDICES = ("one_hot",)


def _strided(function: str, views: Sequence[View]) -> KernelCall:
    names = [*("first", "second", "third")[: len(views) - 1], "output"]
    return KernelCall("strided", dict(zip(names, views, strict=True)), function)


def _merged(views: Sequence[View], apart: int = 0) -> list[View]:
    """The views with as few dimensions as their strides allow. The last `apart` stay."""
    shape, rank = views[0].shape, len(views[0].shape) - apart
    sizes: list[Size] = []
    strides: list[list[Size]] = []  # of each view, for each merged dimension
    for dim in [dim for dim in range(rank) if shape[dim] != 1]:
        own = [view.strides[dim] for view in views]
        if sizes and strides[-1] == [stride * shape[dim] for stride in own]:
            sizes[-1], strides[-1] = sizes[-1] * shape[dim], own
        else:
            sizes, strides = [*sizes, shape[dim]], [*strides, own]
    require(len(sizes) + apart <= _MOST_DIMENSIONS)
    merged = [([x[at] for x in strides], view) for at, view in enumerate(views)]
    return [x.laid_out([*sizes, *x.shape[rank:]], [*own, *x.strides[rank:]]) for own, x in merged]


def _elementwise(function: str, inputs: Sequence[Any], result: View, apart: int = 0) -> KernelCall:
    """An elementwise call. Each input is a number, or a view that broadcasts to the result."""
    views = [x for x in (*inputs, result) if isinstance(x, View)]
    if function != "copy" or views[0].dtype != result.dtype or len(views) == 1:
        require(all(x.dtype in _NUMBERS for x in views))
    whole = [isinstance(x, View | int) or (type(x) is Polynomial and x.is_integer) for x in inputs]
    in_floats = any(x.dtype == "float32" for x in views) or not all(whole)
    require(not in_floats or result.dtype != "int64")
    dtype = "float32" if in_floats else "int64"

    def operand(x: Any) -> View:
        if not isinstance(x, View):
            require(isinstance(x, int | float | Polynomial))
            x = View(Scalar(x, dtype), (), (), 0, dtype, result.device)
        own = [0 if size == 1 else step for size, step in zip(x.shape, x.strides, strict=True)]
        return x.laid_out(result.shape, [0] * (len(result.shape) - len(own)) + own)

    return _strided(function, _merged([*map(operand, inputs), result], apart))


def _pointwise(function: str, arrange: Callable[..., Sequence[Any]]) -> Callable[..., Calls]:
    """A rule for an elementwise operator. `arrange` maps its arguments to the inputs."""
    return lambda operation, *given: [_elementwise(function, arrange(*given), operation.results[0])]


def _plain_pair(first: object, second: object, option: object = None) -> list[object]:
    """The arguments of add, sub or div, unless there is an `alpha` or a `rounding_mode`."""
    require(option in (None, 1))
    return [first, second]


def _booleans(*given: Any) -> Sequence[Any]:
    require(all(isinstance(x, View) and x.dtype == "bool" for x in given))
    return given


def _one_hot(operation: Operation, classes: View, _: int) -> Calls:
    column = classes.laid_out((*classes.shape, 1), (*classes.strides, 1))
    return [_elementwise("one_hot", [column], operation.results[0], apart=1)]


def _cat(operation: Operation, pieces: Sequence[View], dim: int = 0) -> Calls:
    (result,), calls = operation.results, []
    for piece in pieces:
        calls.append(_elementwise("copy", [piece], result._replace(shape=piece.shape)))
        result = result._replace(offset=result.offset + piece.shape[dim] * result.strides[dim])
    return calls


def _along_rows(function: str) -> Callable[..., Calls]:
    def calls(operation: Operation, x: View, dims: Any = None, *_: Any) -> Calls:
        (result,), dims = operation.results, [dims] if isinstance(dims, int) else dims
        require(isinstance(dims, list) and len(dims) == 1 and x.shape and x.dtype in _NUMBERS)
        require(result.dtype == "float32" or result.dtype == x.dtype == "bool")
        require(result.dtype == "float32" or function == "amax")
        dim = dims[0] % len(x.shape)
        if len(result.shape) < len(x.shape):
            kept = [[*part[:dim], 1, *part[dim:]] for part in (result.shape, result.strides)]
            result = result.laid_out(*kept)
        order = [*range(dim), *range(dim + 1, len(x.shape)), dim]
        moved = [
            view.laid_out([view.shape[at] for at in order], [view.strides[at] for at in order])
            for view in (x, result)
        ]
        return [_strided(function, _merged(moved, apart=1))]

    return calls


def _bmm(operation: Operation, left: View, right: View, *_: Any) -> Calls:
    require(left.dtype == operation.results[0].dtype == "float32")
    return [_strided("matmul", [left, right, operation.results[0]])]


RULES: Rules = {
    "bmm": _bmm,
    "one_hot": _one_hot,
    "cat": _cat,
    **{name: _pointwise(name, lambda *given: given) for name in _AS_IN_TORCH.split()},
    **{name: _pointwise(name, _plain_pair) for name in ("add", "sub", "div")},
    "rsub": _pointwise("sub", lambda *given: _plain_pair(*given)[::-1]),
    "neg": _pointwise("mul", lambda x: [x, -1]),
    "reciprocal": _pointwise("div", lambda x: [1.0, x]),
    "relu": _pointwise("maximum", lambda x: [x, 0]),
    "gt": _pointwise("lt", lambda *given: given[::-1]),
    "ge": _pointwise("le", lambda *given: given[::-1]),
    "where": _pointwise("where", lambda condition, x, y: [x, y, condition]),
    "masked_fill": _pointwise("where", lambda x, mask, value: [value, x, mask]),
    "fill": _pointwise("copy", lambda _, value: [value]),
    **dict.fromkeys(["zero", "new_zeros"], _pointwise("copy", lambda *_: [0])),
    **dict.fromkeys(["bitwise_and", "logical_and"], _pointwise("minimum", _booleans)),
    **dict.fromkeys(["bitwise_or", "logical_or"], _pointwise("maximum", _booleans)),
    **dict.fromkeys(["bitwise_not", "logical_not"], _pointwise("eq", lambda x: [*_booleans(x), 0])),
    "_softmax": _along_rows("softmax"),
    "_log_softmax": _along_rows("log_softmax"),
    "any": _along_rows("amax"),
    **{name: _along_rows(name) for name in ("sum", "mean", "amax")},
}
