"""The calls that work along some dimensions: sums, extremes, softmax and normalisations."""

from collections.abc import Callable
from typing import Any

from attnfast.program.ir import Operation, View
from attnfast.program.kernel_calls.base import Calls, KernelCall, Rules, require
from attnfast.program.kernel_calls.operands import (
    NUMBERS,
    broadcast,
    constant,
    in_any_order,
    in_rows,
    joined,
    merged,
    strided_call,
    unsqueezed,
)

_OF_INTEGERS = ("sum", "cumsum", "amax", "amin")


def _dims_of(operation: Operation, x: View) -> list[int]:
    """The dimensions that an operation names, in order. Naming none means all."""
    dims = operation.arguments.get("dim")
    require(x.shape and (dims != [] or operation.kind not in ("any", "all")))
    dims = range(len(x.shape)) if dims in (None, []) else dims if type(dims) is list else [dims]
    require(all(isinstance(dim, int) for dim in dims))
    return sorted([dim % len(x.shape) for dim in dims])


def _check_dtypes(function: str, x: View, result: View) -> None:
    require(x.dtype in NUMBERS and result.dtype in NUMBERS)
    if result.dtype == "bool":
        require(x.dtype == "bool" and function in ("amax", "amin"))
    elif result.dtype == "int64" and function not in ("argmax", "argmin"):
        require(x.dtype != "float32" and function in _OF_INTEGERS)


def _along_rows(function: str) -> Callable[..., Calls]:
    def calls(operation: Operation, x: View, *_: Any) -> Calls:
        _check_dtypes(function, x, *operation.results)
        return [strided_call(function, in_rows([x, *operation.results], _dims_of(operation, x)))]

    return calls


def _reduced(function: str, x: View, dims: list[int], result: View) -> KernelCall:
    _check_dtypes(function, x, result)
    for dim in dims if len(result.shape) < len(x.shape) else ():
        result = unsqueezed(result, dim)
    x_kept, kept = merged([x, result], [dim for dim in range(len(x.shape)) if dim not in dims])
    (folded,) = merged([x], dims)
    folded = folded if folded.shape else unsqueezed(folded, 0)
    ones = folded.laid_out([1] * len(folded.shape))
    return strided_call(function, [joined(x_kept, folded), joined(kept, ones)])


def _reduction(*functions: str) -> Callable[..., Calls]:
    """A rule for an operator whose results are these functions', or only the first's."""

    def calls(operation: Operation, x: View, *others: Any) -> Calls:
        require(not any(isinstance(other, View) for other in others))  # as in max(x, y)
        pairs = zip(functions, operation.results, strict=False)
        return [_reduced(function, x, _dims_of(operation, x), y) for function, y in pairs]

    return calls


def _normalisation(function: str, views: dict[str, View], epsilon: Any) -> Calls:
    require(all(x.dtype == "float32" for x in views.values()))
    inputs = [views.pop(name) for name in ("input", "mean", "variance", "output") if name in views]
    return [strided_call(function, inputs, **views, epsilon=constant(epsilon, "float32"))]


def _layer_norm(
    operation: Operation, x: View, shape: list[Any], weight: Any, bias: Any, epsilon: Any, *_: Any
) -> Calls:
    own = {"input": x, "weight": weight, "bias": bias}
    own = {name: broadcast(view, x.shape) for name, view in own.items() if view is not None}
    rank = len(x.shape)
    views = in_rows([*own.values(), *operation.results], range(rank - len(shape), rank))
    return _normalisation("layer_norm", dict(zip([*own, "output"], views, strict=True)), epsilon)


def _batch_norm(operation: Operation, x: View, *of_channels: Any) -> Calls:
    given, own = operation.arguments, {"input": x}
    require(not given["training"] and given["running_mean"] and given["running_var"])
    ones = x.laid_out([1] * (len(x.shape) - 2))
    for name, view in zip(("weight", "bias", "mean", "variance"), of_channels, strict=False):
        if view is not None:
            own[name] = broadcast(joined(view, ones), x.shape)
    views = dict(
        zip([*own, "output"], in_any_order([*own.values(), *operation.results]), strict=True)
    )
    return _normalisation("batch_norm", views, given["eps"])


RULES: Rules = {
    "_softmax": _along_rows("softmax"),
    "_log_softmax": _along_rows("log_softmax"),
    "cumsum": _along_rows("cumsum"),
    **{name: _reduction(name) for name in ("sum", "mean", "logsumexp")},
    **{name: _reduction(name) for name in ("amax", "amin", "argmax", "argmin")},
    "max": _reduction("amax", "argmax"),
    "min": _reduction("amin", "argmin"),
    "any": _reduction("amax"),
    "all": _reduction("amin"),
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
}
