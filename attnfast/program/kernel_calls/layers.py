"""The calls for products, cells, attention and lookups, whose kernels need dense rows."""

from collections.abc import Sequence
from typing import Any

from attnfast.program.ir import Operation, View, product
from attnfast.program.kernel_calls.base import FLOATS, Calls, KernelCall, Rules, Scalar, require

_INPUTS = ("input", "input_2", "input_3")
# Their kernels cannot raise torch's error for a bad index, and leave that to the step as written.
WITH_INDICES = ("embedding", "int8_lookup", "index")


def _with_dense_rows(operands: dict[str, View]) -> dict[str, Any]:
    for name, x in operands.items():
        require(x.shape[-1] == 1 or x.strides[-1] == 1 or name == "mask")
    return operands


def _product_operands(inputs: Sequence[View], weights: dict[str, View]) -> dict[str, Any]:
    require(all(x.dtype in FLOATS for x in inputs))
    own = {name: x for name, x in weights.items() if isinstance(x, View)}
    return _with_dense_rows(dict(zip(_INPUTS, inputs, strict=False)) | own)


def _linear(operation: Operation, inputs: Sequence[View], layers: list[dict[str, Any]]) -> Calls:
    calls = []
    for layer, result in zip(layers, operation.results, strict=True):
        operands, activation = _product_operands(inputs, layer), layer.get("activation", "")
        if activation == "maxout":
            return [KernelCall("maxout", operands | {"maxima": result})]
        kernel = "linear" if layer is layers[-1] else "linear_with_next"
        calls.append(KernelCall(kernel, operands | {"output": result}, activation))
    return calls


def _state_operands(state: Sequence[View], new: Sequence[View]) -> dict[str, View]:
    own = dict(zip(("hidden", "cell"), state, strict=False))
    return own | dict(zip(("new_hidden", "new_cell"), new, strict=False))


def _cell(operation: Operation, inputs: list[View], state: list[View], weights: Any) -> Calls:
    own = _state_operands(state, operation.results)
    require(all(x.dtype == state[0].dtype for x in [*inputs, *own.values()]))
    return [KernelCall("cell", _product_operands(inputs, weights | own))]


def _named_operands(operation: Operation) -> dict[str, View]:
    """The tensors of an operator whose arguments have the names of its kernel's operands."""
    return {name: x for name, x in operation.arguments.items() if isinstance(x, View)}


def _input_gates(operation: Operation, rows: View, *_: object) -> Calls:
    operands = _named_operands(operation) | {"float_output": operation.results[0]}
    return [KernelCall("linear", _product_operands([rows], operands))]


def _sequence(
    operation: Operation, gates: View, _: View, state: list[View], reverse: bool, *__: object
) -> Calls:
    states, *last = operation.results
    require(gates.dtype == "float32" and states.dtype in FLOATS)
    require(all(x.dtype == states.dtype for x in state))
    operands = _named_operands(operation) | _state_operands(state, last) | {"states": states}
    # The kernel skips the rows of padding.
    zeros = states._replace(buffer=Scalar(0, states.dtype), strides=(0, 0), offset=0)
    return [
        KernelCall("strided", {"first": zeros, "output": states}, "copy"),
        KernelCall("reverse_sequence" if reverse else "sequence", _with_dense_rows(operands)),
    ]


def _attention(operation: Operation, *_: Any) -> Calls:
    given = operation.arguments
    require(given["backend"] == "cpu")
    # In this order, because the first three give the sizes.
    names = dict.fromkeys(["key", "query", "value", *given])
    operands = {name: given[name] for name in names if isinstance(given.get(name), View)}
    require("dropout" not in operands or operands["dropout"].is_contiguous)
    results = {"cache_keys": ["key_cache"], "scores": ["scores"], "attend": ["context"]}
    written = results[operation.kind] + ["weights"] * bool(given.get("need_weights"))
    operands |= dict(zip(written, operation.results, strict=False))
    setting = given["activation"], given["slope"]
    return [KernelCall(operation.kind, _with_dense_rows(operands), *setting)]


def _embedding(operation: Operation, table: View, picks: View, *_: Any) -> Calls:
    require(picks.dtype == "int64" and picks.is_contiguous and len(table.shape) == 2)
    picks = picks.laid_out((1, product(picks.shape)))
    operands = {"table": table, "picks": picks, "picked": operation.results[0]}
    return [KernelCall("gather", _with_dense_rows(operands))]


def _int8_lookup(operation: Operation, picks: View, *_: Any) -> Calls:
    (result,) = operation.results
    require(picks.dtype == "int64" and picks.is_contiguous and result.dtype in FLOATS)
    operands = {name: operation.arguments[name] for name in ("weight_int8", "scales", "balance")}
    operands |= {"picks": picks.laid_out((1, product(picks.shape))), "embedded": result}
    return [KernelCall("int8_lookup", _with_dense_rows(operands))]


def _index(operation: Operation, table: View, indices: Sequence[View | None]) -> Calls:
    """`table[picks]` as a lookup. A negative index makes the step run as written."""
    (picks, *others), (result,) = indices, operation.results
    require(picks is not None and not others and result.is_contiguous)
    return _embedding(operation, table, picks)  # type: ignore[arg-type]


RULES: Rules = {
    "linear": _linear,
    "cell": _cell,
    **dict.fromkeys(["input_gates", "int8_input_gates"], _input_gates),
    **dict.fromkeys(["sequence", "int8_sequence"], _sequence),
    "embedding": _embedding,
    "int8_lookup": _int8_lookup,
    "index": _index,
    **dict.fromkeys(["attend", "scores", "cache_keys"], _attention),
}
