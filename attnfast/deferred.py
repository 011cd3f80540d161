"""Gradients of a memory that many decoding steps read.

Autograd would add a (B, m, H) and a (B, m, Dv) gradient at every step. Here a step's backward
computes its query's gradient and files its small vectors in a ledger. Every step also depends on
an empty token, so the token's backward runs after them all: it treats the filed steps as the
queries of one call.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from attnfast import backends, ops
from attnfast.backends import Choice
from attnfast.backends.base import Source
from attnfast.ops import Grads
from attnfast.routing import Route, backward_route


class _Page:
    """What the steps of one memory filed during one backward pass."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.biased: Tensor | None = None  # the key's gradient from the steps with a key_bias
        self.scored: list[tuple[Tensor, Tensor]] = []  # query, gradient of the scores
        self.summed: list[tuple[Tensor, Tensor]] = []  # weights, gradient of the context

    def clear(self) -> None:
        self.biased, self.scored, self.summed = None, [], []

    def add_biased(self, grad_bias: Tensor) -> None:
        gradient = grad_bias[:, 0] if grad_bias.shape[1] == 1 else grad_bias.sum(1)
        if self.biased is None:
            self.biased = gradient.to(torch.float32, copy=True)
        else:
            self.biased += gradient


class Ledger:
    """One page for each running backward pass, so that passes never see each other's steps."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.pages: weakref.WeakValueDictionary[int, _Page] = weakref.WeakValueDictionary()

    def page(self, source: Source) -> _Page:
        task = torch._C._current_graph_task_id()
        page = self.pages.get(task)
        if page is None:
            page = self.pages[task] = _Page(source)
            # The pass holds the only strong reference: the page dies with it, even if it raises.
            torch.autograd.Variable._execution_engine.queue_callback(page.clear)
        return page


def _join(steps: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    first, second = (torch.cat(parts, dim=1) for parts in zip(*steps, strict=True))
    return first, second


class Collect(torch.autograd.Function):
    """(key, value, weight) -> the token. It saves nothing, so any number of passes may reach it."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, value: Tensor, weight: Tensor, ledger: Ledger) -> Tensor:
        ctx.ledger = ledger
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Grads:
        grad_key = grad_value = grad_weight = None
        page = ctx.ledger.pages.pop(torch._C._current_graph_task_id(), None)
        if page is not None:
            if page.scored:
                queries, grad_scores = _join(page.scored)
                few, many = ctx.ledger.choice
                source = page.source if few == many else page.source._replace(key_cache=None)
                found = backends.load(many).scores_backward(queries, source, grad_scores, True)
                grad_key, grad_weight = found.key, found.weight
            if page.biased is not None:
                grad_key = page.biased if grad_key is None else page.biased + grad_key
            if page.summed:
                grad_value = ops.value_gradient(*_join(page.summed))
            page.clear()
        return grad_key, grad_value, grad_weight, None


def _can_defer(*gradients: Tensor | None) -> bool:
    return backward_route(*gradients) is Route.DIRECT and torch._C._current_graph_task_id() >= 0


def _token_gradient(ctx: Any, weight: Tensor) -> Tensor | None:
    # A real tensor, unlike None, makes autograd order the streams of the step and of Collect.
    return weight.new_empty(0) if ctx.needs_input_grad[0] else None


class AttendStep(torch.autograd.Function):
    """key, value and weight are inputs too, for the passes that cannot be deferred."""

    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        weight: Tensor,
        key_bias: Tensor | None,
        call: tuple[Source, Ledger, str, Tensor | None, Tensor | None, Tensor | None],
    ) -> tuple[Tensor, Tensor | None]:
        source, ctx.ledger, ctx.backend, live, mask, dropout = call
        ctx.options = source.activation, source.negative_slope
        context, weights = backends.load(ctx.backend).attend(
            query, source, live, mask, key_bias, dropout, torch.float32
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            query, key, value, weight, source.key_cache, key_bias, dropout, weights
        )
        return context, weights

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Grads:
        grad_context, grad_weights = grad_outputs
        query, key, value, weight, cache, key_bias, dropout, weights = ctx.saved_tensors
        activation, slope = ctx.options
        source = Source(key, value, weight, activation, slope, cache)
        _, _, need_key, need_value, need_weight, _, _ = ctx.needs_input_grad
        inputs = query, source, key_bias, dropout, weights
        if not _can_defer(grad_context, grad_weights):
            now = ops.attend_gradients(*inputs, ctx.backend, grad_context, grad_weights, need_value)
            return None, *now, None

        found = backends.load(ctx.backend).attend_backward(
            *inputs, grad_context, grad_weights, False
        )
        page = ctx.ledger.page(source)
        if key_bias is None and (need_key or need_weight):
            page.scored.append((query, found.scores))
        if found.key_bias is not None and need_key:
            page.add_biased(found.key_bias)
        if grad_context is not None and need_value:
            page.summed.append((weights if dropout is None else weights * dropout, grad_context))
        token = _token_gradient(ctx, weight)
        return token, found.query, None, None, found.weight, found.key_bias, None


class ScoresStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        query: Tensor,
        key: Tensor,
        weight: Tensor,
        call: tuple[Source, Ledger, str],
    ) -> Tensor:
        source, ctx.ledger, ctx.backend = call
        ctx.options = source.activation, source.negative_slope
        ctx.save_for_backward(query, key, weight, source.key_cache)
        return backends.load(ctx.backend).scores(query, source)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Grads:
        (grad_scores,) = grad_outputs
        query, key, weight, cache = ctx.saved_tensors
        activation, slope = ctx.options
        source = Source(key, None, weight, activation, slope, cache)
        if not _can_defer(grad_scores):
            return None, *ops.scores_gradients(query, source, ctx.backend, grad_scores), None
        found = backends.load(ctx.backend).scores_backward(query, source, grad_scores, False)
        if any(ctx.needs_input_grad[2:4]):
            ctx.ledger.page(source).scored.append((query, found.scores))
        return _token_gradient(ctx, weight), found.query, None, None, None
