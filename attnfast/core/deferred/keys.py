"""Gradients of a memory that many decoding steps read.

A step's backward computes only its query's gradient. What the steps saved is then treated as the
queries of one call. A step with a key term would have to save that too, and the call would repeat
the step's work, so such a step adds the key's gradient to a running sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnfast import backends
from attnfast.backends.base import new_key_sums
from attnfast.core import torch_internals
from attnfast.core.deferred.tokens import Grads, PassBuffers, Token, used_on_this_stream
from attnfast.core.operands import Operands, Setting, Tensors
from attnfast.core.routing import needs_gradient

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


class _Saved(NamedTuple):
    """Two small tensors of one step, and the rows of the memory that it read."""

    rows: slice
    first: Tensor
    second: Tensor


def _join(steps: Sequence[_Saved], batch: int) -> list[Tensor]:
    """The first tensors, and the second, as (B, all their queries, width): 0 in unread rows."""

    def spread(rows: slice, tensor: Tensor) -> Tensor:
        tensor = (
            used_on_this_stream(tensor)
            if tensor.dim() == 3
            else used_on_this_stream(tensor)[:, None]
        )
        if rows == ALL_ROWS:
            return tensor
        return torch.nn.functional.pad(tensor, (0, 0, 0, 0, rows.start, batch - rows.stop))

    firsts = [spread(step.rows, step.first) for step in steps]
    return [torch.cat(firsts, 1), torch.cat([spread(step.rows, step.second) for step in steps], 1)]


class KeyPassBuffer:
    """What the steps of one memory saved during one backward pass.

    Hooks and optimisers run in the middle of a pass, and may edit any tensor that the user can
    reach. So it holds copies, except of the memory's own tensors.
    """

    def __init__(self, operands: Operands) -> None:
        self.key, self.key_cache = operands["key"], operands.get("key_cache")
        self.score_vector = operands["score_vector"]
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
        """Those of the key and the score vector."""
        gradients: Tensors = {}
        if self.scored:
            queries, grad_scores = _join(self.scored, self.key.shape[0])
            backend = backends.load(setting.backend)
            operands = {"query": queries, "key": self.key, "score_vector": self.score_vector}
            if self.key_cache is not None and "key_cache" in backend.features:
                operands["key_cache"] = self.key_cache
            operands = {name: used_on_this_stream(tensor) for name, tensor in operands.items()}
            gradients = backend.backward(operands, setting, {"grad_scores": grad_scores}, True)
        for part in map(used_on_this_stream, self.grad_key.values()):
            gradients["key"] = part.add_(gradients["key"]) if "key" in gradients else part
        self.scored, self.grad_key = [], {}
        return gradients.get("key"), gradients.get("score_vector")

    def value_gradients(self, shape: torch.Size) -> Grads:
        summed, self.summed = self.summed, []
        # Only the weights were used. Autograd runs the value's hooks all the same.
        return (value_gradient(*_join(summed, shape[0])) if summed else self.key.new_zeros(shape),)


class DeferredKeys:
    """Those of one memory."""

    def __init__(self) -> None:
        self._buffers = PassBuffers()
        # The key's side in all rows, once some steps read, and so save, only a slice of it.
        self.whole: Operands | None = None

    def key_token(self, key: Tensor, score_vector: Tensor, setting: Setting) -> Tensor | None:
        if not needs_gradient(key, score_vector):
            return None
        return Token.apply(self._buffers, lambda x: x.key_gradients(setting), key, score_vector)

    def value_token(self, value: Tensor | None) -> Tensor | None:
        """Apart from the key's, so that scores alone do not reach the values."""
        if value is None or not needs_gradient(value):
            return None
        shape = value.shape
        return Token.apply(self._buffers, lambda x: x.value_gradients(shape), value)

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
        buffer = self._buffers.current(lambda: KeyPassBuffer(self.whole or operands))
        if keys and "key_projection" in operands:
            given = {**given, "key_sums": buffer.key_sums(rows)}
        gradients = backend.backward(operands, setting, given, False)
        if keys and "key_bias" in operands:
            bias = gradients["key_bias"]
            buffer.key_sums(rows).add_(bias if bias.dim() == 3 else bias.sum(1))
        elif keys and "key_projection" not in operands:
            own = gradients.get("scores")
            grad_scores = given["grad_scores"].clone() if own is None else own
            buffer.scored.append(_Saved(rows, operands["query"].clone(), grad_scores))
        if values and "grad_context" in given:
            weights, dropout = given["weights"], operands.get("dropout")
            dropped = weights.clone() if dropout is None else weights * dropout
            buffer.summed.append(_Saved(rows, dropped, given["grad_context"].clone()))
        return gradients
