"""A GRU or an LSTM over packed sequences, on the kernels and with gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from attnfast.backends.base import Options
from attnfast.core import cells, kernels, products, sequences, torch_internals
from attnfast.core.cells import State
from attnfast.core.deferred.tokens import Grads
from attnfast.core.deferred.weights import weight_gradients
from attnfast.core.routing import DIRECT, backward_route_of, needs_gradient


def train_packed(network: Any, packed: PackedSequence) -> PackedSequence | None:
    """The states of a float32 `nn.GRU` or `nn.LSTM` from zeros, if the kernels can train it."""
    rows = packed.data
    # A checkpoint must save the same tensors when it runs again, whatever is watching then.
    if torch.compiler.is_compiling() or torch_internals.has_saved_tensor_hooks():
        return None
    if rows.dtype is not torch.float32 or (parts := sequences.float_weights(network, True)) is None:
        return None
    weights = [weight for part in parts for weight in part if weight is not None]
    if not (kernels.can_read(rows, *weights) and needs_gradient(rows, *weights)):
        return None
    if not all(weight.is_contiguous() for weight in weights):
        return None
    places = sequences.places_in_packed(packed)
    zeros = rows.new_zeros(len(parts), len(places), network.hidden_size)
    layers = [functools.partial(_layer, own) for own in parts]
    state, dropout = [zeros] * (1 + (network.mode == "LSTM")), network.dropout * network.training
    directions = 1 + network.bidirectional
    states, *_ = sequences.through_layers(layers, directions, rows, places, state, dropout)
    return packed._replace(data=states)


def _layer(
    weights: Sequence[Any], rows: Tensor, places: Tensor, state: list[Tensor], reverse: bool
) -> Sequence[Tensor]:
    gates = products.linear(rows, weights[0], weights[2])
    return _Sequence.apply(places, reverse, gates, weights[1], weights[3], *state)


def _in_torch(
    places: Tensor, reverse: bool, gates: Tensor, weight: Tensor, bias: Any, *state: Tensor
) -> State:
    """The definition of `_Sequence`."""
    steps = []
    for own in (places.flip(1) if reverse else places).unbind(1):
        new = cells.apply_gates(gates[own], functional.linear(state[0], weight, bias), state)
        runs = own[:, None] >= 0
        state = tuple([torch.where(runs, x, y) for x, y in zip(new, state, strict=True)])
        steps.append(state[0])
    states = torch.stack(steps[::-1] if reverse else steps, 1).flatten(0, 1)
    return states[places.flatten().argsort()[-len(gates) :]], *state


class _Sequence(torch.autograd.Function):
    """Input gates, a weight, a bias and a first state -> each row's state, and the last state.

    Every row of the gates must have a place.
    """

    @staticmethod
    def forward(ctx: Any, places: Tensor, reverse: bool, gates: Tensor, *inputs: Any) -> State:
        weight, bias, *state = inputs
        count, units = len(gates), weight.shape[1]
        widths = {"all_gates": 4 * units, "all_hidden": units}
        widths |= {"all_cells": units} if len(state) == 2 else {}
        saved = {name: gates.new_empty(count, width) for name, width in widths.items()}
        ctx.reverse, ctx.names = reverse, list(saved)
        ctx.save_for_backward(*saved.values(), places, gates, *inputs)
        states = gates.new_empty(count, units)
        operands = products.operands_of(weight, bias, "hidden_") | saved
        last = sequences.run(gates.contiguous(), places, tuple(state), reverse, operands, states)
        return states, *last

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Grads:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        places, *inputs = saved[len(ctx.names) :]
        if backward_route_of(*grad_outputs) is not DIRECT:
            definition = functools.partial(_in_torch, places, ctx.reverse)
            return None, None, *cells.gradients_in_torch(definition, inputs, needs, grad_outputs)
        gates, weight, _, *state = inputs
        given = dict(zip(ctx.names, saved, strict=False))
        given |= {"places": places, "hidden_weight": kernels.with_dense_rows(weight)}
        given["grad_states"] = grad_outputs[0].contiguous()
        given["grad_all_gates"] = of_hidden = gates.new_empty(gates.shape)
        if len(state) == 1:
            given["grad_all_hidden_gates"] = of_hidden = gates.new_empty(gates.shape)
        for name, grad in zip(("hidden", "cell"), grad_outputs[1:], strict=False):
            given[f"grad_new_{name}"] = grad.contiguous()
            given[f"grad_{name}"] = grad.new_empty(grad.shape)
        kernels.launch("sequence_backward", given, Options(reverse=ctx.reverse))
        old = given["all_hidden"] if needs[1] else None
        _, *of_weights = weight_gradients(None, old, of_hidden, needs[2])
        of_state = [given[name] for name in ("grad_hidden", "grad_cell") if name in given]
        return None, None, given["grad_all_gates"], *of_weights, *of_state
