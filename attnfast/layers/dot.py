"""Dot-product attention, by torch's own kernels, with the conventions of `Memory`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnfast import checks, reference
from attnfast.checks import Keys
from attnfast.layers.base import allowed_keys
from attnfast.memory import Memory, Watch


def weigh(
    scores: Tensor, value: Tensor, allowed: Tensor | None, dropout_p: float
) -> tuple[Tensor, Tensor]:
    """The context, and the weights before dropout."""
    weights = reference.softmax(scores, allowed).to(value.dtype)
    return functional.dropout(weights, dropout_p) @ value, weights


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    allowed: Tensor | None,
    dropout_p: float,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """query (..., n, H) has all the leading dimensions of the call."""
    if need_weights or query.dim() > 4:
        context, weights = weigh((query * scale) @ key.mT, value, allowed, dropout_p)
        return context, weights if need_weights else None
    # Torch's fused kernels want exactly (B, heads, n, H).
    pad = (None,) * (4 - query.dim())
    inputs = [x.expand(*query.shape[:-2], -1, -1)[pad] for x in (query, key, value)]
    mask = None if allowed is None else allowed[(None,) * (4 - allowed.dim())]
    context = functional.scaled_dot_product_attention(
        inputs[0], inputs[1], inputs[2], mask, dropout_p, scale=scale
    )
    return context[(0,) * len(pad)], None


class DotMemory(Memory):
    """What the `prepare` of a dot-product layer returns. Its keys' weight is unused."""

    def __init__(self, keys: Keys, scale: float, watched: Sequence[Watch] = ()) -> None:
        super().__init__(keys, watched, once=True)
        self._scale = scale

    @classmethod
    def of(
        cls,
        key: Tensor,
        value: Tensor,
        padding: Tensor | None,
        scale: float,
        watched: Sequence[Watch] | None,
    ) -> "DotMemory":
        keys = checks.check_keys(key, key.new_empty(key.shape[-1]), "tanh", 0.0)
        keys = checks.add_padding(checks.add_value(keys, value), padding)
        assert keys.value is not None
        hidden = reference.hide_keys(keys.key, keys.value, padding)
        return cls(keys._replace(key=hidden[0], value=hidden[1]), scale, watched or ())

    def attend(
        self,
        query: Tensor,
        *,
        mask: Tensor | None = None,
        key_bias: Tensor | None = None,
        dropout_p: float = 0.0,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if key_bias is not None:
            raise ValueError("key_bias must be None for dot-product scores, got a tensor")
        checks.check_probability("dropout_p", dropout_p)
        keys = self._current_keys()
        key, value, padding = keys.key, keys.value, keys.padding
        assert value is not None
        rows, batch, single = checks.check_query(keys, query)
        allowed = has_key = None
        if mask is not None or padding is not None:
            allowed = allowed_keys(query, key, mask, padding)
            allowed = allowed.unsqueeze(-2) if single else allowed
            has_key = allowed.any(-1)
            rows = reference.hide(rows, has_key)
            if mask is not None:
                key, value = reference.hide_keys(key, value, allowed.any(-2))
        context, weights = attend(
            rows.expand(*batch, -1, -1), key, value, self._scale, allowed, dropout_p, need_weights
        )
        if has_key is not None:
            context = reference.hide(context, has_key)
        if not single:
            return context, weights
        return context.squeeze(-2), None if weights is None else weights.squeeze(-2)

    def scores(self, query: Tensor) -> Tensor:
        """Unmasked, but 0 for padding, whose keys have been zeroed."""
        keys = self._current_keys()
        query, _, single = checks.check_query(keys, query)
        found = torch.matmul(query * self._scale, keys.key.mT)
        return found.squeeze(-2) if single else found

    def _rebuild(self, keys: Keys) -> tuple[Any, ...]:
        return keys, self._scale
