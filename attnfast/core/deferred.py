"""Gradients of a memory that many decoding steps read.

Autograd would add a (B, m, H) and a (B, m, Dv) gradient at every step. Here a step's backward
computes its query's gradient and files its small vectors in a ledger. Every step also depends on
empty tokens, so their backward runs after all the steps: it treats what was filed as the queries of
one call. A step with a key term would have to file that too, and the call would repeat the step's
work, so such a step adds the key's gradient to a sum in the ledger.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast import backends
from attnfast.backends.base import new_key_sums
from attnfast.core import torch_internals
from attnfast.core.operands import Operands, Setting, Tensors
from attnfast.core.routing import needs_gradient

Grads = tuple[Tensor | None, ...]
ALL_ROWS = slice(None)


def value_gradient(dropped_weights: Tensor, grad_context: Tensor) -> Tensor:
    """(B, n, m) and (B, n, Dv), or a single step's -> (B, m, Dv), summed in float32."""
    device_type = "cpu" if grad_context.is_cpu else grad_context.device.type  # which is slow
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return value_gradient(dropped_weights, grad_context)
    if grad_context.dim() == 2:
        dropped_weights, grad_context = dropped_weights[:, None], grad_context[:, None]
    # bmm takes a slow path for the expanded gradient that a sum gives.
    gradient = torch.bmm(dropped_weights.mT, grad_context.float().contiguous())
    return gradient if gradient.dtype == grad_context.dtype else gradient.to(grad_context.dtype)


def _stream_of(tensor: Tensor) -> int:
    return torch_internals.current_cuda_stream(tensor.get_device()) if tensor.is_cuda else 0


def taken_over(tensor: Tensor) -> Tensor:
    """Keep the stream that filed it from reusing its memory while this stream still reads it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


class _Filed(NamedTuple):
    """Two small tensors of one step, and the rows of the memory that it read."""

    rows: slice
    first: Tensor
    second: Tensor


def _join(steps: Sequence[_Filed], batch: int) -> list[Tensor]:
    """The first tensors, and the second, as (B, all their queries, width): 0 in unread rows."""

    def spread(rows: slice, tensor: Tensor) -> Tensor:
        tensor = taken_over(tensor) if tensor.dim() == 3 else taken_over(tensor)[:, None]
        if rows == ALL_ROWS:
            return tensor
        return torch.nn.functional.pad(tensor, (0, 0, 0, 0, rows.start, batch - rows.stop))

    firsts = [spread(step.rows, step.first) for step in steps]
    return [torch.cat(firsts, 1), torch.cat([spread(step.rows, step.second) for step in steps], 1)]


class _Page:
    """What the steps of one memory filed during one backward pass.

    Hooks and optimisers run in the middle of a pass, and may edit any tensor that the user can
    reach. So a page holds copies, except of the key, whose edits it counts.
    """

    def __init__(self, operands: Operands) -> None:
        self.key, self.key_cache = operands["key"], operands.get("key_cache")
        self.key_edits = torch_internals.edit_count(self.key)
        self.score_vector = operands["score_vector"].clone()
        self.scored: list[_Filed] = []  # query, gradient of the scores
        self.summed: list[_Filed] = []  # weights, gradient of the context
        # The key's gradient from the steps with a key term, by stream, so that no two race.
        self.grad_key: dict[int, Tensor] = {}

    def clear(self) -> None:
        self.scored, self.summed, self.grad_key = [], [], {}

    def key_sums(self, rows: slice) -> Tensor:
        stream = _stream_of(self.key)
        if stream not in self.grad_key:
            self.grad_key[stream] = new_key_sums(self.key)
        return self.grad_key[stream] if rows == ALL_ROWS else self.grad_key[stream][rows]

    def key_gradients(self, setting: Setting) -> Grads:
        """Those of the key and the score vector."""
        gradients: Tensors = {}
        if self.scored:
            if torch_internals.edit_count(self.key) != self.key_edits:
                raise RuntimeError(
                    "key was edited in place during the backward pass, before its gradient was "
                    "computed; edit it afterwards, or give prepare a clone"
                )
            queries, grad_scores = _join(self.scored, self.key.shape[0])
            backend = backends.load(setting.backend)
            operands = {"query": queries, "key": self.key, "score_vector": self.score_vector}
            if self.key_cache is not None and "key_cache" in backend.features:
                operands["key_cache"] = self.key_cache
            operands = {name: taken_over(tensor) for name, tensor in operands.items()}
            gradients = backend.backward(operands, setting, {"grad_scores": grad_scores}, True)
        for part in map(taken_over, self.grad_key.values()):
            gradients["key"] = part.add_(gradients["key"]) if "key" in gradients else part
        self.scored, self.grad_key = [], {}
        return gradients.get("key"), gradients.get("score_vector")

    def value_gradients(self, shape: torch.Size) -> Grads:
        summed, self.summed = self.summed, []
        # Only the weights were used. Autograd runs the value's hooks all the same.
        return (value_gradient(*_join(summed, shape[0])) if summed else self.key.new_zeros(shape),)


class Collect(torch.autograd.Function):
    """Inputs -> a token. It saves nothing, so any number of passes may reach it."""

    @staticmethod
    def forward(ctx: Any, ledger: Any, settle: Callable[[Any], Grads], *inputs: Any) -> Any:
        """settle gives the inputs' gradients, from the page of ledger.pages for this pass."""
        ctx.ledger, ctx.settle = ledger, settle
        ctx.layouts = [(tuple(x.shape), x.dtype) for x in inputs]
        ctx.set_materialize_grads(False)
        return inputs[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grad_token: Tensor | None) -> Grads:
        if grad_token[0] is not None and torch_internals.in_compiled_autograd():
            # No step has deferred anything, but the compiled pass cannot add None to a tensor.
            zeros = [grad_token[0].new_zeros(shape, dtype=dtype) for shape, dtype in ctx.layouts]
            return None, None, *zeros
        if grad_token[0] is None:  # the steps have given their gradients themselves
            return (None,) * (2 + len(ctx.layouts))
        return None, None, *ctx.settle(ctx.ledger.pages[torch_internals.current_backward_pass()])


class Ledger:
    """One page for each running backward pass, so that passes never see each other's steps."""

    def __init__(self) -> None:
        self.pages: weakref.WeakValueDictionary[int, _Page] = weakref.WeakValueDictionary()
        # The key's side in all rows, once some steps read, and so save, only a slice of it.
        self.whole: Operands | None = None

    def key_token(self, key: Tensor, score_vector: Tensor, setting: Setting) -> Tensor | None:
        if not needs_gradient(key, score_vector):
            return None
        return Collect.apply(self, lambda page: page.key_gradients(setting), key, score_vector)

    def value_token(self, value: Tensor | None) -> Tensor | None:
        """Apart from the key's, so that scores alone do not reach the values."""
        if value is None or not needs_gradient(value):
            return None
        shape = value.shape
        return Collect.apply(self, lambda page: page.value_gradients(shape), value)

    def step_backward(
        self,
        operands: Operands,
        setting: Setting,
        given: Tensors,
        rows: slice,
        keys: bool,
        values: bool,
    ) -> Tensors:
        """The gradients that cannot wait. keys and values say whose are wanted at the end."""
        backend = backends.load(setting.backend)
        if not (keys or values):
            return backend.backward(operands, setting, given, False)
        page = self._page(operands)
        if keys and "key_projection" in operands:
            given = {**given, "key_sums": page.key_sums(rows)}
        gradients = backend.backward(operands, setting, given, False)
        if keys and "key_bias" in operands:
            bias = gradients["key_bias"]
            page.key_sums(rows).add_(bias if bias.dim() == 3 else bias.sum(1))
        elif keys and "key_projection" not in operands:
            own = gradients.get("scores")
            grad_scores = given["grad_scores"].clone() if own is None else own
            page.scored.append(_Filed(rows, operands["query"].clone(), grad_scores))
        if values and "grad_context" in given:
            weights, dropout = given["weights"], operands.get("dropout")
            dropped = weights.clone() if dropout is None else weights * dropout
            page.summed.append(_Filed(rows, dropped, given["grad_context"].clone()))
        return gradients

    def _page(self, operands: Operands) -> _Page:
        running = torch_internals.current_backward_pass()
        page = self.pages.get(running)
        if page is None:
            page = self.pages[running] = _Page(self.whole or operands)
            # The pass holds the only strong reference: the page dies with it, even if it raises.
            torch_internals.after_backward_pass(page.clear)
        return page
