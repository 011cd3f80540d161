"""A GRU or an LSTM over whole sequences, on the kernels and without gradients."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from attnfast.backends.base import Options
from attnfast.core import cells, kernels, products
from attnfast.core.cells import WEIGHT_NAMES, State
from attnfast.core.modules import has_no_hooks_or_overrides
from attnfast.core.operands import Tensors
from attnfast.core.routing import needs_gradient


def input_gates(rows: Tensor, weight: Tensors, outputs: int) -> Tensor:
    """In float32 whatever the rows are, as within a cell."""
    gates = rows.new_empty(*rows.shape[:-1], outputs, dtype=torch.float32)
    kernels.launch("linear", {"input": rows.contiguous(), "float_output": gates, **weight})
    return gates


def run(
    gates: Tensor, places: Tensor, state: State, reverse: bool, weight: Tensors, states: Tensor
) -> State:
    """One layer in one direction, from its first state to its last.

    gates has a row for each position, with what its input adds, and states gets a row for each.
    places is `(B, T)`, with the number of each position's row, or -1 for padding.
    """
    tensors = {"input_gates": gates, "places": places, "states": states, **weight}
    return cells.step(tensors, state, "sequence", Options(reverse=reverse))


def places_in_packed(packed: PackedSequence) -> Tensor:
    """With the sequences in the order that they had before packing."""
    sizes, ranks = packed.batch_sizes, packed.unsorted_indices
    ranks = (torch.arange(int(sizes[0]), device="cpu") if ranks is None else ranks)[:, None]
    return torch.where(ranks < sizes, sizes.cumsum(0) - sizes + ranks, -1)


def suffixes_of(network: nn.RNNBase) -> list[str]:
    """Those of its weights' names, for each layer and direction."""
    directions = ("", "_reverse") if network.bidirectional else ("",)
    return [f"_l{layer}{end}" for layer in range(network.num_layers) for end in directions]


def run_network(network: Any, rows: Tensor, lengths: Tensor) -> Tensor | None:
    """The states of a batch-first `nn.GRU` or `nn.LSTM` on `(B, T, inputs)`, with zeros as padding.

    None unless the kernels serve it, which they do only without gradients and dropout.
    """
    is_lstm = has_no_hooks_or_overrides(network, nn.LSTM) and not network.proj_size
    if not (is_lstm or has_no_hooks_or_overrides(network, nn.GRU)):
        return None
    if (network.training and network.dropout) or torch.is_autocast_enabled("cpu"):
        return None
    parts = [
        [getattr(network, x + end, None) for x in WEIGHT_NAMES] for end in suffixes_of(network)
    ]
    weights = [weight for part in parts for weight in part if weight is not None]
    if not kernels.can_read(rows, *weights) or needs_gradient(rows, *weights):
        return None
    if not all(weight.is_contiguous() for weight in weights):
        return None
    batch, length, _ = rows.shape
    units, directions = network.hidden_size, 1 + network.bidirectional
    places = torch.arange(batch * length, device="cpu").view(batch, length)
    places = places.masked_fill(places[0] >= lengths[:, None], -1)
    zeros = (rows.new_zeros(batch, units),) * (1 + is_lstm)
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
