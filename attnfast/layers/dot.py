"""Dot-product attention, by torch's own kernels, with the conventions of `Memory`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast import reference
from attnfast.core import arguments
from attnfast.core.arguments import Keys
from attnfast.core.batch_dimensions import same_shape
from attnfast.core.modules import is_plain
from attnfast.layers.base import allowed_keys
from attnfast.memory import Memory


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
        context, weights = weigh((query * scale) @ key.transpose(-1, -2), value, allowed, dropout_p)
        return context, weights if need_weights else None
    # Torch's fused kernels want exactly (B, heads, n, H).
    pad = (None,) * (4 - query.dim())
    inputs = [x.expand(*query.shape[:-2], -1, -1)[pad] for x in (query, key, value)]
    mask = None if allowed is None else allowed[(None,) * (4 - allowed.dim())]
    context = functional.scaled_dot_product_attention(
        inputs[0], inputs[1], inputs[2], mask, dropout_p, scale=scale
    )
    return context[(0,) * len(pad)], None


def dot_keys(key: Tensor, value: Tensor, padding: Tensor | None) -> Keys:
    """Checked, with the padding zeroed. Their score vector is unused."""
    keys = arguments.check_keys(key, key.new_empty(key.shape[-1]), "tanh", 0.0)
    keys = arguments.add_padding(arguments.add_value(keys, value), padding)
    assert keys.value is not None
    key, value = reference.hide_keys(keys.key, keys.value, padding)
    return Keys(key, value, *keys[2:])


class DotMemory(Memory):
    """What the `prepare` of a dot-product layer returns."""

    def __init__(self, keys: Keys, scale: float, **_: bool) -> None:
        super().__init__(keys, reused=False)
        self._scale = scale

    def attend(
        self,
        query: Tensor,
        *,
        mask: Tensor | None = None,
        key_bias: Tensor | None = None,
        dropout_p: float = 0.0,
        need_weights: bool = False,
        key_features: Tensor | None = None,
        key_projection: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        _refuse_terms(key_bias=key_bias, key_features=key_features, key_projection=key_projection)
        arguments.check_probability("dropout_p", dropout_p)
        keys = self._current_plan().keys
        key, value, padding = keys.key, keys.value, keys.padding
        assert value is not None
        rows, batch, single = _query_rows(query, keys)
        allowed = has_key = None
        if mask is not None or padding is not None:
            allowed = allowed_keys(query, key, mask, padding)
            allowed = allowed.unsqueeze(-2) if single else allowed
            has_key = allowed.any(-1)
            rows = reference.hide(rows, has_key)
            if mask is not None:
                key, value = reference.hide_keys(key, value, allowed.any(-2))
        if not same_shape(rows.shape[:-2], batch):
            rows = rows.expand(*batch, -1, -1)
        context, weights = self._attend(rows, key, value, allowed, dropout_p, need_weights)
        if has_key is not None:
            context = reference.hide(context, has_key)
        if not single:
            return context, weights
        return context.squeeze(-2), None if weights is None else weights.squeeze(-2)

    def scores(
        self,
        query: Tensor,
        *,
        key_bias: Tensor | None = None,
        key_features: Tensor | None = None,
        key_projection: Tensor | None = None,
    ) -> Tensor:
        """Unmasked, but 0 for padding, whose keys have been zeroed."""
        _refuse_terms(key_bias=key_bias, key_features=key_features, key_projection=key_projection)
        keys = self._current_plan().keys
        rows, _, single = _query_rows(query, keys)
        scores = self._score(rows, keys)
        return scores.squeeze(-2) if single else scores

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        allowed: Tensor | None,
        dropout_p: float,
        need_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        return attend(query, key, value, self._scale, allowed, dropout_p, need_weights)

    def _score(self, query: Tensor, keys: Keys) -> Tensor:
        return torch.matmul(query * self._scale, keys.key.transpose(-1, -2))

    def _rebuild(self, keys: Keys) -> tuple[Any, ...]:
        return keys, self._scale


class PositionMemory(DotMemory):
    """For Luong's location score, which a module computes from the query. The keys are unused."""

    def __init__(self, keys: Keys, location: nn.Module, **_: bool) -> None:
        super().__init__(keys, 1.0)
        self._location = location

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        allowed: Tensor | None,
        dropout_p: float,
        need_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        location: Any = self._location
        if is_plain(location, nn.Linear) and location.bias is None:
            # The rows of its weight serve as keys, so that SDPA can do the work.
            key = location.weight[: key.shape[-2]].to(value.dtype)
            return attend(query, key, value, 1.0, allowed, dropout_p, need_weights)
        context, weights = weigh(self._locate(query, key.shape[-2]), value, allowed, dropout_p)
        return context, weights if need_weights else None

    def _score(self, query: Tensor, keys: Keys) -> Tensor:
        scores = self._locate(query, keys.key.shape[-2])
        scores = scores + scores.new_zeros(*keys.batch, 1, 1)  # to all the leading dimensions
        return scores if keys.padding is None else scores * keys.padding.unsqueeze(-2)

    def _locate(self, query: Tensor, count: int) -> Tensor:
        scores = self._location(query)
        check_length(count, scores.shape[-1])
        return scores[..., :count]

    def _rebuild(self, keys: Keys) -> tuple[Any, ...]:
        return keys, self._location


def _refuse_terms(**terms: Tensor | None) -> None:
    for name, term in terms.items():
        if term is not None:
            raise ValueError(f"{name} must be None for dot-product scores, got a tensor")


def check_length(count: int, max_length: int) -> None:
    if count > max_length:
        raise ValueError(f"keys must number at most max_length, {max_length}, got {count}")


def _query_rows(query: Tensor, keys: Keys) -> tuple[Tensor, tuple[int, ...], bool]:
    """The query as (..., n, H), the call's leading dimensions, and whether it is a single step."""
    query = arguments.check_query(query, keys.key)
    fold = arguments.fold_of(query, keys)
    return query if fold.queries else query.unsqueeze(-2), fold.batch, len(fold.queries) == 0
