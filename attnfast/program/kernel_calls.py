"""Turns an operation into the kernel calls that do its work, where there are any."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attnfast.program.ir import Operation, View, product, views_in
from attnfast.program.sizes import Polynomial, Size

_INPUTS = ("input", "input_2", "input_3")
FLOATS = ("float32", "float16", "bfloat16")
_NUMBERS = ("float32", "int64", "bool")
_MOST_DIMENSIONS = 4
_AS_IN_TORCH = "copy mul minimum maximum eq ne lt le tanh sigmoid exp log"
# Their kernels cannot raise torch's error for a bad index, and leave that to the step as written.
_WITH_INDICES = ("embedding", "int8_lookup", "index", "one_hot")


class Scalar(NamedTuple):
    """A constant operand. It takes the place of a buffer's number in a view."""

    value: float | Polynomial
    dtype: str


class KernelCall(NamedTuple):
    kernel: str
    operands: dict[str, View | str]  # a string names a whole tensor that the caller has
    function: str = ""  # an activation, or what the kernel "strided" computes
    slope: float = 0.0


_Calls = list[KernelCall]


class _Unserved(Exception):
    pass


def calls_for(operation: Operation) -> _Calls | None:
    views = views_in(operation)
    if operation.kind == "attend" and not operation.arguments["need_weights"]:
        views.pop()  # an empty tensor stands for them
    if operation.kind not in _CALLS or any(0 in x.shape for x in views):
        return None
    try:
        _require(not (operation.is_past_retry and operation.kind in _WITH_INDICES))
        return _CALLS[operation.kind](operation, *operation.arguments.values())
    except _Unserved:
        return None


def _require(holds: object) -> None:
    if not holds:
        raise _Unserved


# ---- Products, cells and attention ----


def _with_dense_rows(operands: dict[str, View]) -> dict[str, Any]:
    for name, x in operands.items():
        _require(x.shape[-1] == 1 or x.strides[-1] == 1 or name == "mask")
    return operands


def _product_operands(inputs: Sequence[View], weights: dict[str, View]) -> dict[str, Any]:
    _require(inputs[0].dtype in FLOATS)
    own = {name: x for name, x in weights.items() if name != "activation"}
    return _with_dense_rows(dict(zip(_INPUTS, inputs, strict=False)) | own)


def _linear(operation: Operation, inputs: Sequence[View], layers: list[dict[str, Any]]) -> _Calls:
    calls = []
    for layer, result in zip(layers, operation.results, strict=True):
        operands, activation = _product_operands(inputs, layer), layer.get("activation", "")
        if activation == "maxout":
            return [KernelCall("maxout", operands | {"maxima": result})]
        kernel = "linear" if layer is layers[-1] else "linear_with_next"
        calls.append(KernelCall(kernel, operands | {"output": result}, activation))
    return calls


def _cell(operation: Operation, inputs: list[View], state: list[View], weights: Any) -> _Calls:
    own = dict(zip(("hidden", "cell"), state, strict=False))
    own |= dict(zip(("new_hidden", "new_cell"), operation.results, strict=False))
    _require(all(x.dtype == inputs[0].dtype for x in own.values()))
    return [KernelCall("cell", _product_operands(inputs, weights | own))]


def _attention(operation: Operation, *_: Any) -> _Calls:
    given = operation.arguments
    _require(given["backend"] == "cpu")
    # In this order, because the first three give the sizes.
    names = dict.fromkeys(["key", "query", "value", *given])
    operands = {name: given[name] for name in names if isinstance(given.get(name), View)}
    _require("dropout" not in operands or operands["dropout"].is_contiguous)
    results = {"cache_keys": ["key_cache"], "scores": ["scores"], "attend": ["context"]}
    written = results[operation.kind] + ["weights"] * bool(given.get("need_weights"))
    operands |= dict(zip(written, operation.results, strict=False))
    setting = given["activation"], given["slope"]
    return [KernelCall(operation.kind, _with_dense_rows(operands), *setting)]


def _embedding(operation: Operation, table: View, picks: View, *_: Any) -> _Calls:
    _require(picks.dtype == "int64" and picks.is_contiguous and len(table.shape) == 2)
    picks = picks.laid_out((1, product(picks.shape)))
    operands = {"table": table, "picks": picks, "picked": operation.results[0]}
    return [KernelCall("gather", _with_dense_rows(operands))]


def _int8_lookup(operation: Operation, picks: View, *_: Any) -> _Calls:
    (result,) = operation.results
    _require(picks.dtype == "int64" and picks.is_contiguous and result.dtype in FLOATS)
    operands = {name: operation.arguments[name] for name in ("weight_int8", "scales", "balance")}
    operands |= {"picks": picks.laid_out((1, product(picks.shape))), "embedded": result}
    return [KernelCall("int8_lookup", _with_dense_rows(operands))]


def _index(operation: Operation, table: View, indices: Sequence[View | None]) -> _Calls:
    """`table[picks]` as a lookup. A negative index makes the step run as written."""
    (picks, *others), (result,) = indices, operation.results
    _require(picks is not None and not others and result.is_contiguous)
    return _embedding(operation, table, picks)  # type: ignore[arg-type]


def _bmm(operation: Operation, left: View, right: View, *_: Any) -> _Calls:
    _require(left.dtype == operation.results[0].dtype == "float32")
    return [_strided("matmul", [left, right, operation.results[0]])]


# ---- The kernel on tensors of any strides ----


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
    _require(len(sizes) + apart <= _MOST_DIMENSIONS)
    merged = [([x[at] for x in strides], view) for at, view in enumerate(views)]
    return [x.laid_out([*sizes, *x.shape[rank:]], [*own, *x.strides[rank:]]) for own, x in merged]


def _elementwise(function: str, inputs: Sequence[Any], result: View, apart: int = 0) -> KernelCall:
    """An elementwise call. Each input is a number, or a view that broadcasts to the result."""
    views = [x for x in (*inputs, result) if isinstance(x, View)]
    if function != "copy" or views[0].dtype != result.dtype or len(views) == 1:
        _require(all(x.dtype in _NUMBERS for x in views))
    whole = [isinstance(x, View | int) or (type(x) is Polynomial and x.is_integer) for x in inputs]
    in_floats = any(x.dtype == "float32" for x in views) or not all(whole)
    _require(not in_floats or result.dtype != "int64")
    dtype = "float32" if in_floats else "int64"

    def operand(x: Any) -> View:
        if not isinstance(x, View):
            _require(isinstance(x, int | float | Polynomial))
            x = View(Scalar(x, dtype), (), (), 0, dtype, result.device)
        own = [0 if size == 1 else step for size, step in zip(x.shape, x.strides, strict=True)]
        return x.laid_out(result.shape, [0] * (len(result.shape) - len(own)) + own)

    return _strided(function, _merged([*map(operand, inputs), result], apart))


def _pointwise(function: str, arrange: Callable[..., Sequence[Any]]) -> Callable[..., _Calls]:
    """A rule for an elementwise operator. `arrange` maps its arguments to the inputs."""
    return lambda operation, *given: [_elementwise(function, arrange(*given), operation.results[0])]


def _plain_pair(first: object, second: object, option: object = None) -> list[object]:
    """The arguments of add, sub or div, unless there is an `alpha` or a `rounding_mode`."""
    _require(option in (None, 1))
    return [first, second]


def _booleans(*given: Any) -> Sequence[Any]:
    _require(all(isinstance(x, View) and x.dtype == "bool" for x in given))
    return given


def _one_hot(operation: Operation, classes: View, _: int) -> _Calls:
    column = classes.laid_out((*classes.shape, 1), (*classes.strides, 1))
    return [_elementwise("one_hot", [column], operation.results[0], apart=1)]


def _cat(operation: Operation, pieces: Sequence[View], dim: int = 0) -> _Calls:
    (result,), calls = operation.results, []
    for piece in pieces:
        calls.append(_elementwise("copy", [piece], result._replace(shape=piece.shape)))
        result = result._replace(offset=result.offset + piece.shape[dim] * result.strides[dim])
    return calls


def _along_rows(function: str) -> Callable[..., _Calls]:
    def calls(operation: Operation, x: View, dims: Any = None, *_: Any) -> _Calls:
        (result,), dims = operation.results, [dims] if isinstance(dims, int) else dims
        _require(isinstance(dims, list) and len(dims) == 1 and x.shape and x.dtype in _NUMBERS)
        _require(result.dtype == "float32" or result.dtype == x.dtype == "bool")
        _require(result.dtype == "float32" or function == "amax")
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


# By an operation's kind. Each gets the operation and its arguments, in their order.
_CALLS: dict[str, Callable[..., _Calls]] = {
    "linear": _linear,
    "cell": _cell,
    "embedding": _embedding,
    "int8_lookup": _int8_lookup,
    "index": _index,
    "bmm": _bmm,
    **dict.fromkeys(["attend", "scores", "cache_keys"], _attention),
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
