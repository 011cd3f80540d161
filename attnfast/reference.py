"""Attention in plain PyTorch: the definition that every kernel must match.

It builds the (..., n, m, H) tensor that the kernels avoid. Leading dimensions broadcast.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Terms = dict[str, Tensor]


def activate(x: Tensor, activation: str, slope: float) -> Tensor:
    if activation == "tanh":
        return torch.tanh(x)
    if activation == "relu":
        return torch.relu(x)
    if activation == "leaky_relu":
        return torch.nn.functional.leaky_relu(x, slope)
    raise ValueError(f"the reference has no activation named {activation!r}")


def hide(rows: Tensor, visible: Tensor) -> Tensor:
    """Zero the rows (..., r, D) where visible (..., r) is False, since 0 * NaN is not 0."""
    return torch.where(visible.unsqueeze(-1), rows, 0)


def hide_keys(key: Tensor, value: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
    if live is None:
        return key, value
    hidden_key = hide(key, live)
    return hidden_key, hidden_key if value is key else hide(value, live)


def softmax(scores: Tensor, allowed: Tensor | None) -> Tensor:
    """Over the allowed keys. The others get probability 0, also where none is allowed."""
    if allowed is None:
        return torch.softmax(scores, -1)
    # A row of nothing but -inf would turn into NaN.
    masked = hide(torch.where(allowed, scores, -torch.inf), allowed.any(-1))
    return torch.where(allowed, torch.softmax(masked, -1), 0.0)


def convolve(history: Tensor, filters: Tensor) -> Tensor:
    """history (..., C, m) and filters (F, C, K), with K odd -> features (..., m, F)."""
    *rows, channels, keys = history.shape
    if keys == 0:  # torch refuses an empty row
        return history.new_zeros(*rows, 0, filters.shape[0])
    flat = history.reshape(-1, channels, keys)
    features = torch.conv1d(flat, filters, padding=int(filters.shape[2]) // 2)
    return features.transpose(1, 2).reshape(*rows, keys, filters.shape[0])


def with_features(terms: Terms) -> Terms:
    """The same key terms, with a history turned into its features."""
    if "history" not in terms:
        return terms
    others = {name: x for name, x in terms.items() if name not in ("history", "filters")}
    return {**others, "key_features": convolve(terms["history"], terms["filters"])}


def with_bias(terms: Terms, allowed: Tensor | None = None) -> Terms:
    """The same key terms as one key bias, if there are any, zeroed where not allowed (..., m)."""
    terms = dict(with_features(terms))
    for name in ("key_bias", "key_features"):
        if allowed is not None and name in terms:
            terms[name] = hide(terms[name], allowed)
    if "key_features" in terms:
        product = torch.nn.functional.linear(terms.pop("key_features"), terms.pop("key_projection"))
        terms["key_bias"] = terms["key_bias"] + product if "key_bias" in terms else product
    return terms


def dot_scores(query: Tensor, key: Tensor, slope: float) -> Tensor:
    return (query if slope == 1 else query * slope) @ key.transpose(-1, -2)


def allowed_by_bias(score_bias: Tensor, allowed: Tensor | None) -> Tensor:
    unmasked = score_bias != -torch.inf
    return unmasked if allowed is None else unmasked & allowed


def scores(
    query: Tensor,
    key: Tensor,
    score_vector: Tensor | None,
    activation: str,
    slope: float,
    **terms: Tensor,
) -> Tensor:
    """query (..., n, H), key (..., m, H), score_vector (..., H) -> (..., n, m).

    The terms are added to the keys. attnfast/core/operands.py has their names and shapes.
    Without a score vector the scores are dot products.
    """
    if score_vector is None:
        return dot_scores(query, key, slope)
    summed = query.unsqueeze(-2) + key.unsqueeze(-3)
    if terms:
        summed = summed + with_bias(terms)["key_bias"]
    hidden = activate(summed, activation, slope)
    score_vector = score_vector.to(hidden.dtype)
    if score_vector.dim() == 1:
        return hidden @ score_vector
    return (hidden @ score_vector[..., None, :, None]).squeeze(-1)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_vector: Tensor | None,
    activation: str,
    slope: float,
    allowed: Tensor | None = None,
    *,
    dropout: Tensor | None = None,
    score_bias: Tensor | None = None,
    score: Callable[..., Tensor] = scores,
    **terms: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return context (..., n, Dv) and weights (..., n, m).

    allowed (..., n, m) is True where a query may attend, and dropout multiplies the weights.
    The caller runs `hide_keys` first, so that a loop does it once. score stands in for `scores`.
    """
    if score_bias is not None:
        allowed = allowed_by_bias(score_bias, allowed)
    if allowed is not None:
        has_key = allowed.any(-1)
        query = hide(query, has_key)
    terms = with_bias(terms, allowed)
    scored = score(query, key, score_vector, activation, slope, **terms)
    weights = softmax(scored if score_bias is None else scored + score_bias, allowed)
    dropped = weights if dropout is None else weights * dropout
    context = dropped.to(value.dtype) @ value
    if allowed is not None:
        context = hide(context, has_key)
    return context.to(value.dtype), weights.to(value.dtype)
