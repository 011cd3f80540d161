"""A GRU or an LSTM over whole sequences, on the kernels and without gradients.

The positions of all sequences are the rows of one matrix. `places` is `(B, T)`, with the number of
each position's row, or -1 for padding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from attnfast.backends.base import Options
from attnfast.core import cells, kernels, products
from attnfast.core.cells import WEIGHT_NAMES, State
from attnfast.core.modules import has_no_hooks_or_overrides
from attnfast.core.operands import DTYPES, Tensors
from attnfast.core.operators import define_operator
from attnfast.core.routing import needs_gradient

# One layer in one direction. From the rows, their places, the first state and whether it runs in
# reverse, it gives each row's hidden state and then the parts of the last state.
Layer = Callable[[Tensor, Tensor, list[Tensor], bool], Sequence[Tensor]]


def input_gates(rows: Tensor, weight: Tensors, outputs: int) -> Tensor:
    """In float32 whatever the rows are, as within a cell."""
    gates = new_gates(rows, outputs)
    kernels.launch("linear", {"input": rows.contiguous(), "float_output": gates, **weight})
    return gates


def run(
    gates: Tensor, places: Tensor, state: State, reverse: bool, weight: Tensors, states: Tensor
) -> State:
    """One layer in one direction, from its first state to its last.

    gates has a row for each position, with what its input adds, and states gets a row for each.
    """
    tensors = {"input_gates": gates, "places": places, "states": states, **weight}
    return cells.step(tensors, state, "sequence", Options(reverse=reverse))


def recur(
    gates: Tensor,
    places: Tensor,
    state: Sequence[Tensor],
    reverse: bool,
    weight: Tensors | None,
    multiply: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Each row's hidden state, with zeros as padding, and then the last state.

    The kernel runs on the operands in weight, if it can. Otherwise the definition runs, for which
    multiply gives what a hidden state adds to the gates.
    """
    states = state[0].new_zeros(len(gates), state[0].shape[-1])
    if weight is not None and kernels.can_read(*state):
        return [states, *run(gates, places, tuple(state), reverse, weight, states)]
    state = [x.detach() for x in state]
    for own in (places.flip(1) if reverse else places).unbind(1):
        new, runs = cells.apply_gates(gates[own], multiply(state[0]), tuple(state)), own >= 0
        state = [torch.where(runs[:, None], x, y) for x, y in zip(new, state, strict=True)]
        states[own[runs]] = state[0][runs].to(states.dtype)
    return [states, *[x.to(states.dtype) for x in state]]


def new_gates(rows: Tensor, outputs: int) -> Tensor:
    return rows.new_empty(*rows.shape[:-1], outputs, dtype=torch.float32)


def new_states(gates: Tensor, _: Tensor, state: Sequence[Tensor], *__: object) -> list[Tensor]:
    """Room for the results of `recur`."""
    states = state[0].new_empty((gates.shape[0], state[0].shape[-1]))
    return [states, *[x.new_empty(x.shape) for x in state]]


def _in_floats(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(rows.float(), weight.float(), None if bias is None else bias.float())


def _input_gates(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if kernels.can_read(rows, weight, bias) and products.fits(rows, weight, bias):
        return input_gates(rows, products.operands_of(weight, bias), len(weight))
    return _in_floats(rows, weight, bias)


def _sequence(
    gates: Tensor, places: Tensor, state: list[Tensor], reverse: bool, *weight: Any
) -> list[Tensor]:
    fits = products.fits(state[0], *weight)
    operands = products.operands_of(weight[0], weight[1], "hidden_") if fits else None
    return recur(gates, places, state, reverse, operands, lambda x: _in_floats(x, *weight))


RECURRENCE = "Tensor input_gates, Tensor places, Tensor[] state, bool reverse"
_gates_operator = define_operator(
    "input_gates(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    _input_gates,
    lambda rows, weight, _: new_gates(rows, int(weight.shape[0])),
)
_sequence_operator = define_operator(
    f"sequence({RECURRENCE}, Tensor hidden_weight, Tensor? hidden_bias) -> Tensor[]",
    _sequence,
    new_states,
)


def _float_layer(weights: Sequence[Any], rows: Tensor, *recurrence: Any) -> Sequence[Tensor]:
    weight, hidden_weight, bias, hidden_bias = [*weights, None, None][:4]
    gates = _gates_operator(rows, weight, bias)
    return _sequence_operator(gates, *recurrence, hidden_weight, hidden_bias)


def float_layers(weights: Sequence[Sequence[Tensor | None]]) -> list[Layer]:
    """Layers on the registered operators. Each has its weights in the order of `WEIGHT_NAMES`."""
    return [functools.partial(_float_layer, own) for own in weights]


def through_layers(
    layers: Sequence[Layer],
    directions: int,
    rows: Tensor,
    places: Any,
    state: Sequence[Tensor],
    dropout: float = 0.0,
) -> list[Tensor]:
    """The top layer's hidden state for each row, and then the last state.

    Each part of a state is `(layers * directions, B, units)`.
    """
    last = []
    for first in range(0, len(layers), directions):
        if first and dropout:
            rows = functional.dropout(rows, dropout)
        sides = []
        for at in range(first, first + directions):
            states, *new = layers[at](rows, places, [x[at].contiguous() for x in state], at > first)
            sides.append(states)
            last.append(new)
        rows = sides[0] if directions == 1 else torch.cat(sides, -1)
    return [rows, *[torch.stack(x) for x in zip(*last, strict=True)]]


def places_in(shape: Sequence[int], batch_first: bool) -> Tensor:
    """The places of sequences without padding, whose positions have this shape."""
    places = torch.arange(shape[0] * shape[1], device="cpu").view(shape[0], shape[1])
    return places if batch_first else places.T.contiguous()


def places_in_padded(rows: Tensor, lengths: Tensor) -> Tensor:
    """The places of sequences `(B, T, inputs)` of these lengths."""
    places = places_in(rows.shape, batch_first=True)
    return places.masked_fill(places[0] >= lengths[:, None], -1)


def places_in_packed(packed: PackedSequence) -> Tensor:
    """With the sequences in the order that they had before packing."""
    sizes, ranks = packed.batch_sizes, packed.unsorted_indices
    ranks = (torch.arange(int(sizes[0]), device="cpu") if ranks is None else ranks)[:, None]
    return torch.where(ranks < sizes, sizes.cumsum(0) - sizes + ranks, -1)


def suffixes_of(network: nn.RNNBase) -> list[str]:
    """Those of its weights' names, for each layer and direction."""
    directions = ("", "_reverse") if network.bidirectional else ("",)
    return [f"_l{layer}{end}" for layer in range(network.num_layers) for end in directions]


def float_weights(network: Any, may_drop: bool = False) -> list[list[Any]] | None:
    """The weights of each layer and direction, if it is a plain GRU or LSTM."""
    is_lstm = has_no_hooks_or_overrides(network, nn.LSTM) and not network.proj_size
    if not (is_lstm or has_no_hooks_or_overrides(network, nn.GRU)):
        return None
    if (network.training and network.dropout and not may_drop) or torch.is_autocast_enabled("cpu"):
        return None
    return [[getattr(network, x + end, None) for x in WEIGHT_NAMES] for end in suffixes_of(network)]


def trace_network(network: Any, rows: Tensor, lengths: Tensor) -> Tensor | None:
    """`run_network` on registered operators, for a Program. It also takes int8 networks."""
    if hasattr(type(network), "layers_for") and has_no_hooks_or_overrides(network, type(network)):
        layers = network.layers_for(rows.dtype)
    elif rows.dtype in DTYPES and (weights := float_weights(network)) is not None:
        layers = float_layers(weights)
    else:
        return None
    zeros = rows.new_zeros(1, rows.shape[0], network.hidden_size).expand(len(layers), -1, -1)
    state, places = [zeros] * (1 + (network.mode == "LSTM")), places_in_padded(rows, lengths)
    directions, dropout = 1 + network.bidirectional, network.dropout * network.training
    states, *_ = through_layers(layers, directions, rows.flatten(0, 1), places, state, dropout)
    return states.view(*rows.shape[:2], states.shape[-1])


def run_network(network: Any, rows: Tensor, lengths: Tensor) -> Tensor | None:
    """The states of a batch-first `nn.GRU` or `nn.LSTM` on `(B, T, inputs)`, with zeros as padding.

    None unless the kernels serve it, which they do only without gradients and dropout.
    """
    if (parts := float_weights(network)) is None:
        return None
    weights = [weight for part in parts for weight in part if weight is not None]
    if not kernels.can_read(rows, *weights) or needs_gradient(rows, *weights):
        return None
    if not all(weight.is_contiguous() for weight in weights):
        return None
    batch, length, _ = rows.shape
    units, directions = network.hidden_size, 1 + network.bidirectional
    places = places_in_padded(rows, lengths)
    zeros = (rows.new_zeros(batch, units),) * (1 + (network.mode == "LSTM"))
    for first in range(0, len(parts), directions):
        states = rows.new_zeros(batch, length, directions * units)
        for direction, own in enumerate(states.split(units, -1)):
            weight, hidden_weight, bias, hidden_bias = parts[first + direction]
            assert weight is not None and hidden_weight is not None
            recurrent = products.operands_of(hidden_weight, hidden_bias, "hidden_")
            if products.path_of(rows, weight, bias).on_kernel:
                gates = input_gates(rows, products.operands_of(weight, bias), len(weight))
            else:
                gates = functional.linear(rows, weight, bias).float()
            run(gates, places, zeros, direction == 1, recurrent, own)
        rows = states
    return rows
