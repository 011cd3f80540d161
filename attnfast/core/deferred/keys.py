"""Gradients of a memory that many decoding steps read.

A step's backward computes only its query's gradient. What the steps saved is then treated as the
queries of one call. A step with a key term would have to save that too, and the call would repeat
the step's work, so such a step adds the key's gradient to a running sum.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnfast import backends
from attnfast.backends.base import Backend, Problem, new_key_sums, problem_of
from attnfast.core import torch_internals
from attnfast.core.deferred.tokens import Grads, PassBuffers, Token, used_on_this_stream
from attnfast.core.operands import DOT, Operands, Setting, Tensors
from attnfast.core.routing import needs_gradient

ALL_ROWS = slice(None)
_KEY_SIDE = "key", "score_vector", "key_cache"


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


class _Saved(NamedTuple):
    """Two small tensors of one step, and the rows of the memory that it read."""

    rows: slice
    first: Tensor
    second: Tensor


def _join(steps: Sequence[_Saved], batch: int) -> list[Tensor]:
    """The first tensors, and the second, as (B, all their queries, width): 0 in unread rows."""

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        parts = list(map(used_on_this_stream, tensors))
        if is_whole and all(x.dim() == 2 for x in parts):
            return torch.stack(parts, 1)
        parts = [x if x.dim() == 3 else x.unsqueeze(1) for x in parts]
        if is_whole:
            return torch.cat(parts, 1)
        counts = [x.shape[1] for x in parts]
        whole = parts[0].new_zeros(batch, sum(counts), parts[0].shape[2])
        for own, part, place in zip(rows, parts, whole.split(counts, 1), strict=True):
            place[own] = part
        return whole

    rows, firsts, seconds = zip(*steps, strict=True)
    is_whole = all(own == ALL_ROWS for own in rows)
    return [joined(firsts), joined(seconds)]


def _key_side(operands: Operands) -> Operands:
    return {name: operands[name] for name in _KEY_SIDE if name in operands}


class KeyPassBuffer:
    """What the steps of one memory saved during one backward pass.

    Hooks and optimisers run in the middle of a pass, and may edit any tensor that the user can
    reach. So it holds copies, except of the memory's own tensors.
    """

    def __init__(self, operands: Operands) -> None:
        self.key, self.key_side = operands["key"], _key_side(operands)
        self.scored: list[_Saved] = []  # query, gradient of the scores
        self.summed: list[_Saved] = []  # weights, gradient of the context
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
        """Those of the key and, if there is one, the score vector."""
        gradients: Tensors = {}
        if self.scored:
            queries, grad_scores = _join(self.scored, self.key.shape[0])
            operands = {name: used_on_this_stream(x) for name, x in self.key_side.items()}
            operands["query"], given = queries, {"grad_scores": grad_scores}
            backend, problem = backends.load(setting.backend), problem_of(operands, setting)
            gradients = backend.backward(operands, problem, given, ["key"])
        for part in map(used_on_this_stream, self.grad_key.values()):
            gradients["key"] = part.add_(gradients["key"]) if "key" in gradients else part
        self.scored, self.grad_key = [], {}
        return tuple([gradients.get(name) for name in _KEY_SIDE[:2] if name in self.key_side])

    def value_gradients(self, shape: torch.Size, backend: Backend) -> Grads:
        summed, self.summed = self.summed, []
        if not summed:  # only the weights were used, but autograd runs the value's hooks
            return (self.key.new_zeros(shape),)
        weights, grad_context = _join(summed, shape[0])
        if DOT not in backend.activations or shape[2] == 0:
            return (value_gradient(weights, grad_context),)
        # It is what a key's gradient would be, were these the queries and gradients of dot scores.
        operands = {"query": grad_context, "key": grad_context[:, :1].expand(shape)}
        problem = problem_of(operands, Setting(DOT, 1.0, ""))
        return (backend.backward(operands, problem, {"grad_scores": weights}, ["key"])["key"],)


class _Shared(PassBuffers):
    """What a memory and its slices share."""

    # The key's side in all rows, once some steps read, and so save, only a slice of it.
    whole: Operands | None = None


class DeferredKeys(NamedTuple):
    """Where the steps on some rows of a memory save their gradients, and what collects those."""

    shared: _Shared
    key_token: Tensor | None
    value_token: Tensor | None  # apart from the key's, so that scores do not reach the values
    rows: slice

    @classmethod
    def of(cls, operands: Operands, setting: Setting) -> "DeferredKeys":
        shared, key_token, value_token = _Shared(), None, None
        scored = [operands[name] for name in _KEY_SIDE[:2] if name in operands]
        if needs_gradient(*scored):
            key_token = Token.apply(shared, lambda x: x.key_gradients(setting), *scored)
        if needs_gradient(value := operands.get("value")):
            shape, backend = operands["value"].shape, backends.load(setting.backend)
            value_token = Token.apply(shared, lambda x: x.value_gradients(shape, backend), value)
        return cls(shared, key_token, value_token, ALL_ROWS)

    def for_rows(self, start: int, stop: int, operands: Operands) -> "DeferredKeys":
        """For a slice of the rows that these operands have."""
        if self.shared.whole is None:
            self.shared.whole = {name: x.detach() for name, x in _key_side(operands).items()}
        first = self.rows.start or 0
        return DeferredKeys(*self[:3], slice(first + start, first + stop))


def step_backward(
    shared: _Shared,
    rows: slice,
    backend: Backend,
    problem: Problem,
    operands: Operands,
    given: Tensors,
    needs: Container[str],
    owns_query: bool,
) -> Tensors:
    """The gradients that cannot wait. Those of "key" and "value" in needs come at the end."""
    keys, values = "key" in needs, "value" in needs
    at_once = ["query"] if "query" in needs else []
    if not (keys or values):
        return backend.backward(operands, problem, given, at_once)
    buffer = shared.current(lambda: KeyPassBuffer(shared.whole or operands))
    if keys and "key_projection" in operands:
        given = {**given, "key_sums": buffer.key_sums(rows)}
    gradients = backend.backward(operands, problem, given, at_once)
    if keys and "key_bias" in operands:
        bias = gradients["key_bias"]
        buffer.key_sums(rows).add_(bias if bias.dim() == 3 else bias.sum(1))
    elif keys and "key_projection" not in operands:
        query, grad_scores = operands["query"], gradients.get("scores", given.get("grad_scores"))
        assert grad_scores is not None
        if "scores" not in gradients or "score_bias" in gradients:  # autograd has it too
            grad_scores = grad_scores.clone()
        buffer.scored.append(_Saved(rows, query if owns_query else query.clone(), grad_scores))
    if values and "grad_context" in given:
        weights, dropout = given["weights"], operands.get("dropout")
        dropped = weights.clone() if dropout is None else weights * dropout
        buffer.summed.append(_Saved(rows, dropped, given["grad_context"].clone()))
    return gradients
