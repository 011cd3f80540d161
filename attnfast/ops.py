"""The registered operators and their derivatives, once for all backends.

Tensors here are checked and flat: query (B, n, H), key (B, m, H), value (B, m, Dv) and a float32
weight (B, H). Scores and weights are float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast import backends, reference
from attnfast.backends.base import Source
from attnfast.routing import Route, backward_route

Grads = tuple[Tensor | None, ...]

_library = torch.library.Library("attnfast", "DEF")
_OPTIONS = "str activation, float negative_slope, str backend"


def _operator(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnfast::{name}", fake, lib=_library)
    return getattr(torch.ops.attnfast, name).default


def _like(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


def _fake_matrix(query: Tensor, key: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], key.shape[1]), dtype=torch.float32)


def _run_scores(
    query: Tensor, key: Tensor, weight: Tensor, activation: str, slope: float, backend: str
) -> Tensor:
    return backends.load(backend).scores(query, Source(key, None, weight, activation, slope))


def _run_scores_backward(
    query: Tensor,
    key: Tensor,
    weight: Tensor,
    grad_scores: Tensor,
    activation: str,
    slope: float,
    backend: str,
) -> list[Tensor]:
    source = Source(key, None, weight, activation, slope)
    found = backends.load(backend).scores_backward(query, source, grad_scores, True)
    return [gradient for gradient in found[1:] if gradient is not None]


def _run_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor,
    key_bias: Tensor | None,
    dropout: Tensor | None,
    live: Tensor | None,
    mask: Tensor | None,
    activation: str,
    slope: float,
    backend: str,
    need_weights: bool,
) -> tuple[Tensor, Tensor]:
    source = Source(key, value, weight, activation, slope)
    context, weights = backends.load(backend).attend(
        query, source, live, mask, key_bias, dropout, torch.float32 if need_weights else None
    )
    return context, weight.new_empty(0) if weights is None else weights


def _fake_attend(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    need_weights = rest[-1]
    context = query.new_empty((*query.shape[:2], value.shape[2]))
    return context, _fake_matrix(query, key) if need_weights else weight.new_empty(0)


def _run_attend_backward(
    query: Tensor,
    key: Tensor,
    weight: Tensor,
    key_bias: Tensor | None,
    value: Tensor,
    dropout: Tensor | None,
    weights: Tensor,
    grad_context: Tensor | None,
    grad_weights: Tensor | None,
    activation: str,
    slope: float,
    backend: str,
) -> list[Tensor]:
    source = Source(key, value, weight, activation, slope)
    found = backends.load(backend).attend_backward(
        query, source, key_bias, dropout, weights, grad_context, grad_weights, True
    )
    return [gradient for gradient in found[1:] if gradient is not None]


scores = _operator(
    f"scores(Tensor query, Tensor key, Tensor weight, {_OPTIONS}) -> Tensor",
    _run_scores,
    _fake_matrix,
)
scores_backward = _operator(
    "scores_backward(Tensor query, Tensor key, Tensor weight, Tensor grad_scores, "
    f"{_OPTIONS}) -> Tensor[]",
    _run_scores_backward,
    lambda *arguments: _like(*arguments[:3]),
)
# The backward needs the weights, so need_weights must be set wherever gradients are.
attend = _operator(
    "attend(Tensor query, Tensor key, Tensor value, Tensor weight, Tensor? key_bias, "
    f"Tensor? dropout, Tensor? live, Tensor? mask, {_OPTIONS}, bool need_weights) "
    "-> (Tensor, Tensor)",
    _run_attend,
    _fake_attend,
)
attend_backward = _operator(
    "attend_backward(Tensor query, Tensor key, Tensor weight, Tensor? key_bias, Tensor value, "
    "Tensor? dropout, Tensor weights, Tensor? grad_context, Tensor? grad_weights, "
    f"{_OPTIONS}) -> Tensor[]",
    _run_attend_backward,
    lambda *arguments: _like(*arguments[:4]),
)


def value_gradient(dropped_weights: Tensor, grad_context: Tensor) -> Tensor:
    """(B, n, m) and (B, n, Dv) -> (B, m, Dv), summed in float32."""
    device_type = grad_context.device.type
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return value_gradient(dropped_weights, grad_context)
    # bmm takes a slow path for the expanded gradient that a sum gives.
    gradient = torch.bmm(dropped_weights.mT, grad_context.float().contiguous())
    return gradient.to(grad_context.dtype)


def _differentiate(
    function: Callable[..., Sequence[Tensor]], inputs: Grads, grad_outputs: Grads
) -> Grads:
    """Gradients through plain PyTorch, which can be differentiated again or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the inputs apart when one is, or was computed from, another.
        aliases = [None if x is None else x.view_as(x) for x in inputs]
        outputs = function(*aliases)
    wanted = [x for x in aliases if x is not None and x.requires_grad]
    pairs = zip(outputs, grad_outputs, strict=True)
    used = [(y, grad) for y, grad in pairs if grad is not None and y.requires_grad]
    if not used:
        return (None,) * len(inputs)
    ys, grads = zip(*used, strict=True)
    found = iter(
        torch.autograd.grad(ys, wanted, grads, create_graph=create_graph, allow_unused=True)
    )
    return tuple(next(found) if x is not None and x.requires_grad else None for x in aliases)


def scores_gradients(query: Tensor, source: Source, backend: str, grad_scores: Tensor) -> Grads:
    """Gradients of query, key and weight."""
    key, _, weight, activation, slope, _ = source
    if backward_route(grad_scores) is not Route.REFERENCE:
        return tuple(scores_backward(query, key, weight, grad_scores, activation, slope, backend))

    def plain(query: Tensor, key: Tensor, weight: Tensor) -> list[Tensor]:
        return [reference.scores(query, key, weight, activation, slope).float()]

    return _differentiate(plain, (query, key, weight), (grad_scores,))


def attend_gradients(
    query: Tensor,
    source: Source,
    key_bias: Tensor | None,
    dropout: Tensor | None,
    weights: Tensor,
    backend: str,
    grad_context: Tensor | None,
    grad_weights: Tensor | None,
    need_value: bool,
) -> Grads:
    """Gradients of query, key, value, weight and key_bias."""
    key, value, weight, activation, slope, _ = source
    way = backward_route(grad_context, grad_weights)
    if way is not Route.REFERENCE:
        assert value is not None
        run = _run_attend_backward if way is Route.DIRECT else attend_backward
        inputs = query, key, weight, key_bias, value, dropout, weights
        grad_query, grad_key, grad_weight, *grad_bias = run(
            *inputs, grad_context, grad_weights, activation, slope, backend
        )
        grad_value = None
        if need_value and grad_context is not None:
            dropped = weights if dropout is None else weights * dropout
            grad_value = value_gradient(dropped, grad_context)
        return grad_query, grad_key, grad_value, grad_weight, grad_bias[0] if grad_bias else None

    # A weight of 0 passes no gradient, so no mask is saved and callers may edit theirs.
    allowed = weights != 0

    def plain(
        query: Tensor, key: Tensor, value: Tensor, weight: Tensor, key_bias: Tensor | None
    ) -> list[Tensor]:
        key, value = reference.hide_keys(key, value, allowed.any(1))
        context, weights = reference.attend(
            query, key, value, weight, activation, slope, allowed, key_bias, dropout
        )
        return [context, weights.float()]

    inputs_in_order = query, key, value, weight, key_bias
    return _differentiate(plain, inputs_in_order, (grad_context, grad_weights))


def _save_scores(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _scores_derivative(ctx: Any, grad_scores: Tensor) -> Grads:
    query, key, weight = ctx.saved_tensors
    activation, slope, backend = ctx.options
    source = Source(key, None, weight, activation, slope)
    return *scores_gradients(query, source, backend, grad_scores), None, None, None


def _save_attend(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    if not inputs[-1]:
        raise ValueError("attnfast::attend needs need_weights=True to be differentiated")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:6], output[1])
    ctx.options = inputs[8:11]


def _attend_derivative(ctx: Any, *grad_outputs: Tensor | None) -> Grads:
    query, key, value, weight, key_bias, dropout, weights = ctx.saved_tensors
    activation, slope, backend = ctx.options
    source = Source(key, value, weight, activation, slope)
    grad_context, grad_weights = grad_outputs
    need_value = ctx.needs_input_grad[2]
    gradients = attend_gradients(
        query, source, key_bias, dropout, weights, backend, grad_context, grad_weights, need_value
    )
    return gradients + (None,) * 7


class Attend(torch.autograd.Function):
    """The `attend` operator without the dispatcher, which would double a short sentence's time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        outputs = _run_attend(*inputs)
        _save_attend(ctx, inputs, outputs)
        return outputs

    backward = staticmethod(_attend_derivative)


torch.library.register_autograd(
    scores, _scores_derivative, setup_context=_save_scores, lib=_library
)
torch.library.register_autograd(
    attend, _attend_derivative, setup_context=_save_attend, lib=_library
)
