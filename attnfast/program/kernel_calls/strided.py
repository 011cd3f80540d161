"""The calls that work element by element, on tensors of any strides."""

from collections.abc import Callable, Sequence
from typing import Any

from attnfast.program.ir import Operation, View
from attnfast.program.kernel_calls.base import Calls, Rules, require
from attnfast.program.kernel_calls.operands import elementwise

_AS_IN_TORCH = """
    copy mul minimum maximum abs eq ne lt le isfinite isinf sqrt rsqrt exp log log1p tanh sigmoid
    leaky_relu silu softplus
    """
# Memory that a step leaves undefined is cleared.
_ZEROS = "zero zeros zeros_like new_zeros empty empty_like new_empty"


def _pointwise(function: str, arrange: Callable[..., Sequence[Any]]) -> Callable[..., Calls]:
    """A rule for an elementwise operator. `arrange` maps its arguments to the inputs."""
    return lambda operation, *given: [elementwise(function, arrange(*given), operation.results[0])]


def _add(operation: Operation, first: Any, second: Any, alpha: Any = 1) -> Calls:
    call = ("add", [first, second]) if alpha == 1 else ("mul_add", [second, alpha, first])
    return [elementwise(*call, operation.results[0])]


def _sub(operation: Operation, first: Any, second: Any, alpha: Any = 1) -> Calls:
    if alpha == 1:
        return [elementwise("sub", [first, second], operation.results[0])]
    require(isinstance(alpha, int | float))
    return _add(operation, first, second, -alpha)


def _div(operation: Operation, first: Any, second: Any, rounding_mode: Any = None) -> Calls:
    if rounding_mode is None:
        return [elementwise("div", [first, second], operation.results[0])]
    require(rounding_mode == "floor")
    return [elementwise("quotient", _whole_division(first, second), operation.results[0])]


def _whole_division(x: object, divisor: object) -> list[object]:
    """Only by a positive constant, since a kernel cannot raise torch's error for a zero."""
    require(isinstance(x, View) and x.dtype == "int64" and type(divisor) is int and divisor > 0)
    return [x, divisor]


def _pow(operation: Operation, x: Any, exponent: Any) -> Calls:
    """Torch has these special cases too, and their infinities and zeros differ from pow's."""
    (result,) = operation.results
    special: dict[Any, tuple[str, list[Any]]] = {
        1: ("copy", [x]),
        2: ("mul", [x, x]),
        3: ("cube", [x]),
    }
    special |= {-1: ("div", [1.0, x]), 0.5: ("sqrt", [x]), -0.5: ("rsqrt", [x])}
    require(result.dtype == "float32" or exponent in (1, 2, 3))
    return [elementwise(*special.get(exponent, ("pow", [x, exponent])), result)]


def _clamp(operation: Operation, x: View, least: Any = None, most: Any = None) -> Calls:
    function = "minimum" if least is None else "maximum" if most is None else "clamp"
    bounds = [bound for bound in (least, most) if bound is not None]
    return [elementwise(function, [x, *bounds], operation.results[0])]


def _gelu(operation: Operation, x: View, approximate: str) -> Calls:
    return [elementwise("gelu_tanh" if approximate == "tanh" else "gelu", [x], *operation.results)]


def _booleans(*given: Any) -> Sequence[Any]:
    require(all(isinstance(x, View) and x.dtype == "bool" for x in given))
    return given


def _arange(operation: Operation, *_: Any) -> Calls:
    given = operation.arguments
    return [
        elementwise("arange", [given.get("start", 0), given.get("step", 1)], *operation.results)
    ]


def _full(operation: Operation, *_: Any) -> Calls:
    return [elementwise("copy", [operation.arguments["fill_value"]], *operation.results)]


def _cat(operation: Operation, pieces: Sequence[View], dim: int = 0) -> Calls:
    (result,), calls = operation.results, []
    for piece in pieces:
        calls.append(elementwise("copy", [piece], result._replace(shape=piece.shape)))
        result = result._replace(offset=result.offset + piece.shape[dim] * result.strides[dim])
    return calls


def _constant_pad(operation: Operation, x: View, pads: Sequence[Any], value: Any = 0) -> Calls:
    """A fill, and a copy into its middle. A negative pad cuts the input."""
    require(all(isinstance(pad, int) for pad in pads))
    (result,), shape = operation.results, list(x.shape)
    middle = result
    for at, pad in enumerate(pads):
        dim, is_before = -1 - at // 2, at % 2 == 0
        shape[dim] += min(pad, 0)
        require(pad >= 0 or (isinstance(size := shape[dim], int) and size > 0))
        if is_before:
            x = x._replace(offset=x.offset + max(-pad, 0) * x.strides[dim])
            middle = middle._replace(offset=middle.offset + max(pad, 0) * middle.strides[dim])
    x, middle = (view._replace(shape=tuple(shape)) for view in (x, middle))
    return [elementwise("copy", [value], result), elementwise("copy", [x], middle)]


def _pad(operation: Operation, x: View, pads: Sequence[Any], mode: str, value: Any) -> Calls:
    require(mode == "constant")
    return _constant_pad(operation, x, pads, 0 if value is None else value)


RULES: Rules = {
    **{name: _pointwise(name, lambda *given: given) for name in _AS_IN_TORCH.split()},
    "add": _add,
    "sub": _sub,
    "rsub": lambda operation, x, y, alpha=1: _sub(operation, y, x, alpha),
    "div": _div,
    "floor_divide": _pointwise("quotient", _whole_division),
    "remainder": _pointwise("remainder", _whole_division),
    "neg": _pointwise("mul", lambda x: [x, -1]),
    "reciprocal": _pointwise("div", lambda x: [1.0, x]),
    "pow": _pow,
    "square": lambda operation, x: _pow(operation, x, 2),
    "relu": _pointwise("maximum", lambda x: [x, 0]),
    **dict.fromkeys(["clamp", "clip", "clamp_min", "hardtanh"], _clamp),
    "clamp_max": lambda operation, x, most: _clamp(operation, x, None, most),
    "gelu": _gelu,
    "log_sigmoid": _pointwise("softplus", lambda x: [x, -1.0, 20.0]),
    "gt": _pointwise("lt", lambda *given: given[::-1]),
    "ge": _pointwise("le", lambda *given: given[::-1]),
    "isnan": _pointwise("ne", lambda x: [x, x]),
    "where": _pointwise("where", lambda condition, x, y: [x, y, condition]),
    "masked_fill": _pointwise("where", lambda x, mask, value: [value, x, mask]),
    **dict.fromkeys(["bitwise_and", "logical_and"], _pointwise("minimum", _booleans)),
    **dict.fromkeys(["bitwise_or", "logical_or"], _pointwise("maximum", _booleans)),
    **dict.fromkeys(["bitwise_not", "logical_not"], _pointwise("eq", lambda x: [*_booleans(x), 0])),
    "fill": _pointwise("copy", lambda _, value: [value]),
    "scalar_tensor": _pointwise("copy", lambda value, *_: [value]),
    **dict.fromkeys(_ZEROS.split(), _pointwise("copy", lambda *_: [0])),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _pointwise("copy", lambda *_: [1])),
    **dict.fromkeys(["full", "full_like", "new_full"], _full),
    "arange": _arange,
    "cat": _cat,
    "constant_pad_nd": _constant_pad,
    "pad": _pad,
}
