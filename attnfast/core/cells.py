"""Torch's GRU and LSTM cells with their gates fused.

A state is a tuple: the hidden state and, in an LSTM, the cell state, each `(..., units)`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast.backends.base import NO_OPTIONS, Options
from attnfast.core import kernels, products, torch_internals
from attnfast.core.deferred import weights as deferred_weights
from attnfast.core.modules import has_no_hooks_or_overrides, weights_of
from attnfast.core.operands import Tensors
from attnfast.core.products import Path, fits, operands_of
from attnfast.core.routing import DIRECT, backward_route_of, needs_gradient

State = tuple[Tensor, ...]
WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def apply_gates(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """The definition: the new state, from the two products."""
    if len(state) == 2:
        into, forget, fresh, out = (from_input + from_hidden).chunk(4, -1)
        cell = forget.sigmoid() * state[1] + into.sigmoid() * fresh.tanh()
        return out.sigmoid() * cell.tanh(), cell
    (reset, update, fresh), own = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    fresh = (fresh + (reset + own[0]).sigmoid() * own[2]).tanh()
    return (fresh + (update + own[1]).sigmoid() * (state[0] - fresh),)


def step(
    tensors: Tensors, state: State, kernel: str = "cell", options: Options = NO_OPTIONS
) -> State:
    """Run the kernel. tensors has the input and the float or int8 weights, and gets the rest."""
    tensors["hidden"] = hidden = state[0].contiguous()
    # Otherwise an axis of one element would keep its stride, and a capture's guards see that.
    tensors["new_hidden"] = new = torch.empty_like(hidden, memory_format=torch.contiguous_format)
    if len(state) == 2:
        tensors["cell"], tensors["new_cell"] = state[1].contiguous(), torch.empty_like(new)
    kernels.launch(kernel, tensors, options)
    return (
        (tensors["new_hidden"], tensors["new_cell"])
        if len(state) == 2
        else (tensors["new_hidden"],)
    )


def operands_of_cell(weights: Sequence[Any]) -> Tensors:
    return operands_of(weights[0], weights[2]) | operands_of(weights[1], weights[3], "hidden_")


def path_of(rows: Tensor, state: State, weights: Sequence[Any]) -> Path:
    hidden = state[0]
    is_regular = (
        not torch.compiler.is_compiling()
        and fits(rows, weights[0], weights[2])
        and fits(hidden, weights[1], weights[3])
        and weights[0].shape[0] == weights[1].shape[0] == (len(state) + 2) * hidden.shape[-1]
        and rows.shape[:-1] == hidden.shape[:-1]
        and state[-1].shape == hidden.shape
    )
    if not is_regular:
        return products.IN_TORCH
    serves = kernels.can_read(rows, *state, *weights) and not torch.is_autocast_enabled("cpu")
    layers = [(rows, weights[0], weights[2]), (hidden, weights[1], weights[3])]
    return products.path_for(rows, layers, serves, needs_gradient(rows, *state, *weights))


def step_by(path: Path, rows: Tensor, state: State, weights: Sequence[Any]) -> State:
    """Off the kernel, rows is (B, inputs)."""
    if path.on_kernel and path.trains:
        deferred, tokens = zip(*path.deferred, strict=True)
        # Torch saves an input only for its weight's gradient, so the caller may edit the others.
        pairs = zip((rows, state[0]), weights, strict=False)
        rows, hidden = (x if weight.requires_grad else x.clone() for x, weight in pairs)
        return _Cell.apply(deferred, *tokens, rows, *weights, hidden, *state[1:])
    if path.on_kernel:
        return step({"input": rows.contiguous(), **operands_of_cell(weights)}, state)
    if not path.defers:
        if len(state) == 1:
            return (torch.gru_cell(rows, state[0], *weights),)
        return tuple(torch.lstm_cell(rows, state, *weights))
    from_input, from_hidden = (
        products.linear_by(Path(False, True, (deferred,)), x, weights[at], weights[at + 2])
        for at, (x, deferred) in enumerate(zip((rows, state[0]), path.deferred, strict=True))
    )
    gates = torch_internals.fused_gates if rows.is_cuda else apply_gates
    return tuple(gates(from_input, from_hidden, state))


def call_cell(cell: Any, rows: Tensor, state: State) -> State:
    """One step of an `nn.GRUCell`, an `nn.LSTMCell` or whatever has taken its place."""
    if has_no_hooks_or_overrides(cell, nn.GRUCell if len(state) == 1 else nn.LSTMCell):
        weights = weights_of(cell, *WEIGHT_NAMES)
        path = path_of(rows, state, weights)
        if path.on_kernel or (path.defers and rows.dim() == 2):
            return step_by(path, rows, state, weights)
    elif hasattr(type(cell), "step_any_rows") and has_no_hooks_or_overrides(cell, type(cell)):
        return cell.step_any_rows(rows, state)
    # Torch's cells take one leading dimension.
    shape = state[0].shape
    rows, *flat = (x.reshape(-1, x.shape[-1]) for x in (rows, *state))
    new = (cell(rows, flat[0]),) if len(state) == 1 else cell(rows, tuple(flat))
    return tuple([x.view(shape) for x in new])


class _Cell(torch.autograd.Function):
    """Two deferred gradients, their tokens, the rows, four weights and a state -> the new one."""

    @staticmethod
    def forward(ctx: Any, deferred: Any, _: Any, __: Any, rows: Tensor, *inputs: Any) -> State:
        ctx.deferred, weights, state = deferred, inputs[:4], inputs[4:]
        gates = rows.new_empty(*rows.shape[:-1], 4 * state[0].shape[-1], dtype=torch.float32)
        ctx.save_for_backward(gates, rows, *inputs)
        return step(
            {"input": rows.contiguous(), "gates": gates, **operands_of_cell(weights)}, state
        )

    @staticmethod
    def backward(ctx: Any, *grad_state: Tensor) -> tuple[Tensor | None, ...]:
        gates, *inputs = ctx.saved_tensors
        needs = ctx.needs_input_grad[3:]
        if backward_route_of(*grad_state) is not DIRECT:
            return None, None, None, *gradients_in_torch(_step_in_torch, inputs, needs, grad_state)
        rows, weight, hidden_weight, _, _, *state = inputs
        given = {
            "gates": gates.contiguous(),
            "weight": kernels.with_dense_rows(weight),
            "hidden_weight": kernels.with_dense_rows(hidden_weight),
            "grad_gates": gates.new_empty(*gates.shape[:-1], weight.shape[0]),
        }
        for name, old, grad in zip(("hidden", "cell"), state, grad_state, strict=False):
            given[name], given[f"grad_new_{name}"] = old.contiguous(), grad.contiguous()
            given[f"grad_{name}"] = old.new_empty(old.shape)
        if len(state) == 1:
            given["grad_hidden_gates"] = torch.empty_like(given["grad_gates"])
        if needs[0]:
            given["grad_input"] = rows.new_empty(rows.shape)
        kernels.launch("cell_backward", given)
        of_hidden = given.get("grad_hidden_gates", given["grad_gates"])
        sides = (rows, given["grad_gates"]), (state[0], of_hidden)
        first, second = (
            deferred_weights.weight_gradients(
                deferred, x if needs[1 + at] else None, gradient, needs[3 + at], owns_gradient=True
            )
            for at, (deferred, (x, gradient)) in enumerate(zip(ctx.deferred, sides, strict=True))
        )
        of_weights = first[1], second[1], first[2], second[2]
        of_state = [given[name] for name in ("grad_hidden", "grad_cell") if name in given]
        return None, first[0], second[0], given.get("grad_input"), *of_weights, *of_state


def _step_in_torch(rows: Tensor, *inputs: Any) -> State:
    weight, hidden_weight, bias, hidden_bias, *state = inputs
    from_hidden = functional.linear(state[0], hidden_weight, hidden_bias)
    return apply_gates(functional.linear(rows, weight, bias), from_hidden, tuple(state))


def gradients_in_torch(
    definition: Callable[..., State],
    inputs: Sequence[Any],
    needs: Sequence[bool],
    grad_state: State,
) -> tuple[Tensor | None, ...]:
    """The gradients of definition(*inputs), for a pass that no kernel may serve."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, so that a tensor that came in twice gets each of its gradients once.
        inputs = [x.view_as(x) if needed else x for x, needed in zip(inputs, needs, strict=True)]
        new = definition(*inputs)
    wanted = [x for x, needed in zip(inputs, needs, strict=True) if needed]
    gradients = iter(torch.autograd.grad(new, wanted, grad_state, create_graph=differentiable))
    return tuple([next(gradients) if needed else None for needed in needs])
