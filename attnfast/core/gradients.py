"""The derivative of scores and of attention, once for all backends and all ways to call them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast import backends, reference
from attnfast.backends.base import Problem
from attnfast.core import operators, torch_internals
from attnfast.core.deferred.keys import DeferredKeys, value_gradient
from attnfast.core.deferred.tokens import Grads
from attnfast.core.operands import (
    INPUTS,
    KEY_TERMS,
    KINDS,
    Operands,
    Role,
    Setting,
    Tensors,
    with_all_axes,
)
from attnfast.core.routing import COMPILED, DIRECT, REFERENCE, Route, backward_route_of

_MASKS = frozenset(name for name, kind in KINDS.items() if kind.role is Role.MASK)


def _save(ctx: Any, operands: Operands, setting: Setting, weights: Tensor | None) -> None:
    saved = {name: tensor for name, tensor in operands.items() if name not in _MASKS}
    ctx.names, ctx.setting = tuple(saved), tuple(setting)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved.values(), weights if "value" in operands else None)


class _Backward(NamedTuple):
    """One call, as its backward sees it."""

    operands: Operands
    setting: Setting
    given: Tensors  # as `Backend.backward` takes them
    route: Route


def _restore(ctx: Any, grad_context: Tensor | None, grad_matrix: Tensor | None) -> _Backward:
    """grad_matrix is that of the weights or, without values, of the scores."""
    *saved, weights = ctx.saved_tensors
    given = {} if weights is None else {"weights": weights}
    if grad_context is not None:
        given["grad_context"] = grad_context
    if grad_matrix is not None:
        given["grad_scores" if weights is None else "grad_weights"] = grad_matrix
    operands = dict(zip(ctx.names, saved, strict=True))
    return _Backward(
        operands, Setting(*ctx.setting), given, backward_route_of(grad_context, grad_matrix)
    )


def _by_reference(operands: Operands, setting: Setting, given: Tensors) -> Tensors:
    """Gradients through plain PyTorch, which can be differentiated again or batched."""
    create_graph, (activation, slope, _) = torch.is_grad_enabled(), setting
    with torch.enable_grad():
        # Aliases keep the inputs apart when one is, or was computed from, another.
        inputs = {name: x.view_as(x) for name, x in operands.items() if name in INPUTS}
        tensors = with_all_axes(operands | inputs | given)
        query, key, score_vector = tensors["query"], tensors["key"], tensors["score_vector"]
        terms: dict[str, Any] = {
            name: tensors[name] for name in (*KEY_TERMS, "dropout") if name in tensors
        }
        if "value" not in operands:
            scores = reference.scores(query, key, score_vector, activation, slope, **terms)
            outputs = {"grad_scores": scores.float()}
        else:
            # A weight of 0 passes no gradient, so no mask is saved and callers may edit theirs.
            allowed = tensors["weights"] != 0
            key, value = reference.hide_keys(key, tensors["value"], allowed.any(1))
            context, weights = reference.attend(
                query, key, value, score_vector, activation, slope, allowed, **terms
            )
            outputs = {"grad_context": context, "grad_weights": weights.float()}
    used = [name for name, y in outputs.items() if name in given and y.requires_grad]
    wanted = {name: x for name, x in inputs.items() if x.requires_grad}
    if not used:
        return {}
    gradients = torch.autograd.grad(
        [outputs[name] for name in used],
        list(wanted.values()),
        [tensors[name] for name in used],
        create_graph=create_graph,
        allow_unused=True,
    )
    return {name: x for name, x in zip(wanted, gradients, strict=True) if x is not None}


def _all_gradients(call: _Backward, need_value: bool) -> Tensors:
    """With nothing deferred."""
    operands, setting, given, route = call
    if route is REFERENCE:
        gradients = _by_reference(operands, setting, given)
    elif route is DIRECT:
        gradients = backends.load(setting.backend).backward(operands, setting, given, True)
    else:
        gradients = operators.backward(operands, setting, given)
    if need_value and "value" not in gradients:
        if "grad_context" in given:
            weights, dropout = given["weights"], operands.get("dropout")
            dropped = weights if dropout is None else weights * dropout
            gradients["value"] = value_gradient(dropped, given["grad_context"])
        else:
            gradients["value"] = torch.zeros_like(operands["value"])  # its hooks run all the same
    return gradients


class Attention(torch.autograd.Function):
    """`Backend.forward` in eager mode, where the dispatcher would double a small call's time.

    The key, value and score vector are inputs beside their tokens, for the passes that cannot
    defer. It saves the same tensors on either route, so a checkpoint may recompute on the other.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Operands, Setting, Problem | None, DeferredKeys | None, slice],
        key_token: Tensor | None,
        value_token: Tensor | None,
        *_: Tensor,
    ) -> operators.Outputs:
        """Without a problem, the kernel is reached through its operator."""
        operands, setting, problem, ctx.deferred, ctx.rows = call
        if problem is None:
            outputs = operators.forward(operands, setting, True)
        else:
            outputs = backends.load(setting.backend).forward(operands, problem, torch.float32)
        ctx.inputs = tuple(operands)
        _save(ctx, operands, setting, outputs[1])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Grads:
        grad_context, grad_matrix = grad_outputs
        if grad_context is None and grad_matrix is None:
            return (None,) * (3 + len(ctx.inputs))
        call = _restore(ctx, grad_context, grad_matrix)
        operands, setting, given, route = call
        _, keys, values, *needs = ctx.needs_input_grad
        defers = route is DIRECT and ctx.deferred and torch_internals.current_backward_pass() >= 0
        if defers:
            gradients = ctx.deferred.step_backward(operands, setting, given, ctx.rows, keys, values)
        else:
            need_value = "value" in operands and needs[ctx.inputs.index("value")]
            gradients = _all_gradients(call, need_value)
        # A real tensor, unlike None, makes autograd order the streams of the step and the token.
        grad_token = None
        if (keys or values) and (defers or route is COMPILED):
            grad_token = operands["score_vector"].new_empty(0)
        grad_tokens = grad_token if keys else None, grad_token if values else None
        return None, *grad_tokens, *[gradients.get(name) for name in ctx.inputs]


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    operands, setting, need_weights = operators.unpack(inputs)
    if not all(need_weights):
        raise ValueError("attnfast::attend needs need_weights=True to be differentiated")
    _save(ctx, operands, setting, output[1] if need_weights else None)


def _operator_derivative(ctx: Any, *grad_outputs: Tensor | None) -> Grads:
    grad_context, grad_matrix = (None, *grad_outputs)[-2:]
    call = _restore(ctx, grad_context, grad_matrix)
    needs = ctx.needs_input_grad
    gradients = _all_gradients(call, needs[list(KINDS).index("value")])
    return *[gradients.get(name) for name in KINDS], *[None] * (len(needs) - len(KINDS))


for _operator in (operators.scores, operators.attend):
    torch.library.register_autograd(
        _operator, _operator_derivative, setup_context=_save_for_operator, lib=operators.library
    )
