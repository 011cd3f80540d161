"""What each operation of a Program means, in torch.

Most are torch's operators, under their own names. The engine's own are the functions below.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.core import torch_internals
from attnfast.core.operands import HIDDEN_INT8_WEIGHT, INT8_WEIGHT
from attnfast.program.ir import Operation

# A user may have wrapped one of torch's functions, and a Program has that wrapper's work already.
aten = torch.ops.aten

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "maxout": lambda x: aten.maximum.default(*x.chunk(2, -1)),
}

# Gives the tensor into which the operation's first result is written.
NewResult = Callable[[], Tensor]


def _joined(inputs: Sequence[Tensor]) -> Tensor:
    return inputs[0] if len(inputs) == 1 else aten.cat.default(list(inputs), -1)


def linear(inputs: Sequence[Tensor], layers: Sequence[dict[str, Any]]) -> list[Tensor]:
    """The concatenated inputs times each layer's weight, and then its activation."""
    rows, results = _joined(inputs), []
    for layer in layers:
        if "weight" in layer:
            result = aten.linear.default(rows, layer["weight"], layer.get("bias"))
        else:
            result = torch.ops.attnfast.int8_linear(rows, *map(layer.get, INT8_WEIGHT))
        results.append(ACTIVATIONS[layer.get("activation", "")](result))
    return results


def cell(inputs: Sequence[Tensor], state: Sequence[Tensor], weights: dict[str, Tensor]) -> Any:
    """One step of a GRU or, given a second state, of an LSTM."""
    if "weight" not in weights:
        rounded = map(weights.get, INT8_WEIGHT + HIDDEN_INT8_WEIGHT)
        return torch.ops.attnfast.int8_cell(_joined(inputs), state, *rounded)
    floats = [weights.get(name) for name in ("weight", "hidden_weight", "bias", "hidden_bias")]
    if len(state) == 1:
        return aten.gru_cell.default(_joined(inputs), state[0], *floats)
    return aten.lstm_cell.default(_joined(inputs), list(state), *floats)


def scaled_embedding(weight: Tensor, indices: Tensor, factor: float) -> Tensor:
    return aten.embedding.default(weight, indices) * factor


def canonical(operation: Operation) -> Operation:
    """A product or a cell as `linear` or `cell`, whichever operator it came as."""
    given = {name: x for name, x in operation.arguments.items() if x is not None}
    kind, names = operation.kind, {"w_ih": "weight", "b_ih": "bias", "hx": "state"}
    if kind not in ("linear", "int8_linear", "gru_cell", "lstm_cell", "int8_cell"):
        return operation
    names |= {"w_hh": "hidden_weight", "b_hh": "hidden_bias"}
    weights = {names.get(name, name): x for name, x in given.items()}
    inputs = [weights.pop("input")]
    if kind.endswith("linear"):
        return operation._replace(name="linear", arguments={"inputs": inputs, "layers": [weights]})
    state = [weights.pop("state")] if kind == "gru_cell" else weights.pop("state")
    arguments = {"inputs": inputs, "state": state, "weights": weights}
    return operation._replace(name="cell", arguments=arguments)


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def tags_of(name: str) -> Sequence[torch.Tag]:
    return _operator(name).tags if "." in name else ()


def draws(operator: Any, arguments: dict[str, Any]) -> bool:
    """Whether an operator draws random numbers, given all its arguments by name."""
    switches = map(arguments.get, ("dropout_p", "dropout", "train", "training"))
    return torch.Tag.nondeterministic_seeded in operator.tags and 0 not in switches


def updated_statistics(arguments: dict[str, Any]) -> list[str]:
    """The arguments that a batch or instance norm edits, which its schema does not declare."""
    trains = arguments.get("training") or arguments.get("use_input_stats")
    return [x for x in ("running_mean", "running_var") if trains and arguments.get(x) is not None]


def writes_every_element(name: str) -> bool:
    """Whether such an edit writes all of its tensor, and not what an index or a mask selects."""
    is_dense = {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded}.intersection(tags_of(name))
    kind = Operation(name, {}, ()).kind
    return kind in ("copy", "fill", "zero") or (bool(is_dense) and kind != "masked_fill")


@functools.cache
def function_of(name: str) -> Callable[[NewResult, dict[str, Any]], list[Tensor]]:
    """The function from an operation's arguments to its results, which may have any strides."""
    if name == "copy":
        return lambda new, given: [new().copy_(given["source"])]
    own = {"linear": linear, "cell": cell, "scaled_embedding": scaled_embedding}
    function: Any = own.get(name) or _operator(name)
    if name not in own and torch_internals.edited_arguments(function):
        return lambda new, given: [function(**given | {"self": new().copy_(given["self"])})]

    def run(_: NewResult, arguments: dict[str, Any]) -> list[Tensor]:
        made = function(**arguments)
        return [made] if isinstance(made, Tensor) else [x for x in made or () if x is not None]

    return run
