"""The derivative of scores and of attention, once for all backends and all ways to call them."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast import backends, reference
from attnfast.backends.base import Problem, problem_of
from attnfast.core import operators, torch_internals
from attnfast.core.deferred.keys import DeferredKeys, step_backward, value_gradient
from attnfast.core.deferred.tokens import Grads
from attnfast.core.operands import (
    INPUTS,
    KEY_TERMS,
    KINDS,
    Operands,
    Outputs,
    Role,
    Setting,
    Tensors,
    with_all_axes,
)
from attnfast.core.projection import Projection
from attnfast.core.routing import COMPILED, DIRECT, REFERENCE, Route, backward_route_of

_MASKS = frozenset(name for name, kind in KINDS.items() if kind.role is Role.MASK)
_INPUTS = frozenset(INPUTS)


def _save(ctx: Any, operands: Operands, weights: Tensor | None, *others: Tensor) -> None:
    ctx.names = names = [name for name in operands if name not in _MASKS]
    ctx.set_materialize_grads(False)
    saved = [operands[name] for name in names]
    ctx.save_for_backward(*saved, weights if "value" in operands else None, *others)


def _restore(
    ctx: Any, grad_context: Tensor | None, grad_matrix: Tensor | None
) -> tuple[Operands, Tensors, Sequence[Tensor]]:
    """The operands, what `Backend.backward` is given, and the other saved tensors.

    grad_matrix is that of the weights or, without values, of the scores.
    """
    saved, names = ctx.saved_tensors, ctx.names
    weights = saved[len(names)]
    given = {} if weights is None else {"weights": weights}
    if grad_context is not None:
        given["grad_context"] = grad_context
    if grad_matrix is not None:
        given["grad_scores" if weights is None else "grad_weights"] = grad_matrix
    return dict(zip(names, saved, strict=False)), given, saved[len(names) + 1 :]


def _scores_of_groups(query: Tensor, key: Tensor, vectors: Tensor, *setting: Any) -> Tensor:
    grouped = query.unflatten(1, (vectors.shape[1], -1))
    return reference.scores(grouped, key.unsqueeze(1), vectors, *setting).flatten(1, 2)


def _by_reference(operands: Operands, setting: Setting, given: Tensors) -> Tensors:
    """Gradients through plain PyTorch, which can be differentiated again or batched."""
    create_graph, (activation, slope, _) = torch.is_grad_enabled(), setting
    with torch.enable_grad():
        # Aliases keep the inputs apart when one is, or was computed from, another.
        inputs = {name: x.view_as(x) for name, x in operands.items() if name in INPUTS}
        tensors = with_all_axes(operands | inputs | given)
        query, key = tensors["query"], tensors["key"]
        score_vector = tensors.get("group_vectors", tensors.get("score_vector"))
        score: Any = _scores_of_groups if "group_vectors" in tensors else reference.scores
        optional = (*KEY_TERMS, "dropout", "score_bias")
        terms: dict[str, Any] = {name: tensors[name] for name in optional if name in tensors}
        if "value" not in operands:
            scores = score(query, key, score_vector, activation, slope, **terms)
            outputs = {"grad_scores": scores.float()}
        else:
            # A weight of 0 passes no gradient, so no mask is saved and callers may edit theirs.
            allowed = tensors["weights"] != 0
            key, value = reference.hide_keys(key, tensors["value"], allowed.any(1))
            context, weights = reference.attend(
                query, key, value, score_vector, activation, slope, allowed, score=score, **terms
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


def _all_gradients(
    operands: Operands,
    setting: Setting,
    given: Tensors,
    route: Route,
    needs: Container[str],
    problem: Problem | None = None,
) -> Tensors:
    """With nothing deferred. needs is as for `Backend.backward`."""
    if route is REFERENCE:
        gradients = _by_reference(operands, setting, given)
    elif route is DIRECT:
        problem = problem or problem_of(operands, setting)
        gradients = backends.load(setting.backend).backward(operands, problem, given, needs)
    else:
        gradients = operators.backward(operands, setting, given)
    if "value" in needs and "value" not in gradients:
        if "grad_context" in given:
            weights, dropout = given["weights"], operands.get("dropout")
            dropped = weights if dropout is None else weights * dropout
            gradients["value"] = value_gradient(dropped, given["grad_context"])
        else:
            gradients["value"] = torch.zeros_like(operands["value"])  # its hooks run all the same
    return gradients


def _needs(names: Sequence[str], flags: Sequence[bool]) -> list[str]:
    """As `Backend.backward` takes them."""
    needs = [name for name, needed in zip(names, flags, strict=False) if needed]
    return [*needs, "key"] if "score_vector" in needs or "group_vectors" in needs else needs


def differentiable(
    operands: Operands,
    setting: Setting,
    problem: Problem | None,
    deferred: DeferredKeys | None,
    projection: Projection | None,
) -> Outputs:
    """`Backend.forward` as one autograd node, which also stands for the query's projection.

    Without a problem, the kernel is reached through its operator.
    """
    names = [name for name in operands if name in _INPUTS]
    inputs: list[Tensor | None] = [operands[name] for name in names]
    if deferred is not None:
        inputs += deferred.key_token, deferred.value_token if "value" in operands else None
    if projection is not None:
        inputs += projection.inputs
    return _Attention.apply((operands, names, setting, problem, deferred, projection), *inputs)


class _Attention(torch.autograd.Function):
    """For eager mode, where the dispatcher would double a small call's time.

    The key, value and score vector are inputs beside their tokens, for the passes that cannot
    defer. It saves the same tensors on either route, so a checkpoint may recompute on the other.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor | None) -> Outputs:
        operands, names, setting, problem, deferred, projection = call
        if problem is None:
            outputs = operators.forward(operands, setting, True)
        else:
            outputs = backends.loaded[setting.backend].forward(
                operands.copy(), problem, torch.float32
            )
        place = deferred and (deferred.shared, deferred.rows)
        ctx.call = names, setting, problem, place, projection and projection.derivative
        _save(ctx, operands, outputs[1], *(projection.inputs[:2] if projection else ()))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Grads:
        grad_context, grad_matrix = grad_outputs
        flags = ctx.needs_input_grad
        if grad_context is None and grad_matrix is None:
            return (None,) * len(flags)
        names, setting, problem, place, derivative = ctx.call
        operands, given, projected = _restore(ctx, grad_context, grad_matrix)
        route, needs = backward_route_of(grad_context, grad_matrix), _needs(names, flags[1:])
        if projected:
            needs.append("query")
            if route is REFERENCE:
                operands["query"] = derivative.recompute(*projected, given.get("weights"))

        keys, values = flags[1 + len(names) :][:2] if place else (False, False)
        defers = place and route is DIRECT and torch_internals.current_backward_pass() >= 0
        if defers:
            how = backends.load(setting.backend), problem or problem_of(operands, setting)
            gradients = step_backward(
                place[0], place[1], *how, operands, given, needs, bool(projected)
            )
        else:
            gradients = _all_gradients(operands, setting, given, route, needs, problem)

        last: Grads = ()
        if place:
            # A real tensor, unlike None, makes autograd order the streams of step and token.
            token = None
            if (keys or values) and (defers or route is COMPILED):
                token = operands["query"].new_empty(0, dtype=torch.float32)
            last = token if keys else None, token if values else None
        if projected:
            last += derivative.gradients(*projected, gradients.pop("query"))
        return None, *[gradients.get(name) for name in names], *last


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    operands, setting, need_weights = operators.unpack(inputs)
    if not all(need_weights):
        raise ValueError("attnfast::attend needs need_weights=True to be differentiated")
    ctx.setting = tuple(setting)
    _save(ctx, operands, output[1] if need_weights else None)


def _operator_derivative(ctx: Any, *grad_outputs: Tensor | None) -> Grads:
    grad_context, grad_matrix = (None, *grad_outputs)[-2:]
    operands, given, _ = _restore(ctx, grad_context, grad_matrix)
    route, flags = backward_route_of(grad_context, grad_matrix), ctx.needs_input_grad
    needs = ["query", "key", *_needs(list(KINDS), flags)]
    gradients = _all_gradients(operands, Setting(*ctx.setting), given, route, needs)
    return *[gradients.get(name) for name in KINDS], *[None] * (len(flags) - len(KINDS))


for _operator in (operators.scores, operators.attend):
    torch.library.register_autograd(
        _operator, _operator_derivative, setup_context=_save_for_operator, lib=operators.library
    )
