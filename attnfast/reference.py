"""Additive attention in plain PyTorch: the definition that every kernel must match.

It builds the (..., n, m, H) tensor that the kernels avoid. Leading dimensions broadcast.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def activate(x: Tensor, activation: str, negative_slope: float) -> Tensor:
    if activation == "tanh":
        return torch.tanh(x)
    if activation == "relu":
        return torch.relu(x)
    if activation == "leaky_relu":
        return torch.nn.functional.leaky_relu(x, negative_slope)
    raise ValueError(f"the reference has no activation named {activation!r}")


def hide(rows: Tensor, visible: Tensor) -> Tensor:
    """Zero the rows (..., r, D) where visible (..., r) is False, since 0 * NaN is not 0."""
    return torch.where(visible.unsqueeze(-1), rows, 0)


def hide_keys(key: Tensor, value: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
    if live is None:
        return key, value
    hidden_key = hide(key, live)
    return hidden_key, hidden_key if value is key else hide(value, live)


def softmax(scores: Tensor, allowed: Tensor | None, log: bool = False) -> Tensor:
    """Over the allowed keys. The others get probability 0, also where none is allowed."""
    normalise = torch.log_softmax if log else torch.softmax
    if allowed is None:
        return normalise(scores, -1)
    # A row of nothing but -inf would turn into NaN.
    masked = hide(torch.where(allowed, scores, -torch.inf), allowed.any(-1))
    return torch.where(allowed, normalise(masked, -1), -torch.inf if log else 0.0)


def scores(
    query: Tensor,
    key: Tensor,
    score_vector: Tensor,
    activation: str,
    negative_slope: float,
    key_bias: Tensor | None = None,
) -> Tensor:
    """query (..., n, H), key (..., m, H), score_vector (..., H) -> (..., n, m)."""
    summed = query.unsqueeze(-2) + key.unsqueeze(-3)
    if key_bias is not None:
        summed = summed + key_bias
    hidden = activate(summed, activation, negative_slope)
    score_vector = score_vector.to(hidden.dtype)
    if score_vector.dim() == 1:
        return hidden @ score_vector
    return (hidden @ score_vector[..., None, :, None]).squeeze(-1)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_vector: Tensor,
    activation: str,
    negative_slope: float,
    allowed: Tensor | None = None,
    key_bias: Tensor | None = None,
    dropout: Tensor | None = None,
    score: Callable[..., Tensor] = scores,
) -> tuple[Tensor, Tensor]:
    """Return context (..., n, Dv) and weights (..., n, m).

    allowed (..., n, m) is True where a query may attend, and dropout multiplies the weights.
    The caller runs `hide_keys` first, so that a loop does it once. score stands in for `scores`.
    """
    terms = {} if key_bias is None else {"key_bias": key_bias}
    if allowed is not None:
        has_key = allowed.any(-1)
        query = hide(query, has_key)
        terms = {name: hide(term, allowed) for name, term in terms.items()}
    weights = softmax(score(query, key, score_vector, activation, negative_slope, **terms), allowed)
    dropped = weights if dropout is None else weights * dropout
    context = dropped.to(value.dtype) @ value
    if allowed is not None:
        context = hide(context, has_key)
    return context.to(value.dtype), weights.to(value.dtype)
