"""Additive attention on projected queries and keys."""

from torch import Tensor

from attnfast import checks, dispatch
from attnfast.checks import Lengths


def additive_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor,
    *,
    mask: Tensor | None = None,
    key_lengths: Lengths | None = None,
    activation: str = "tanh",
    negative_slope: float = 0.01,
    dropout_p: float = 0.0,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Weigh the values by the softmax of `additive_scores` over the allowed keys.

    Args:
        query: (..., n, H), or one dimension fewer than key for a single decoding step.
        key: (..., m, H).
        value: (..., m, Dv).
        weight: (H,), or (..., H). All leading dimensions broadcast.
        mask: boolean, True where a query may attend, with as many dimensions as the weights.
        key_lengths: how many keys are real, for each row of the first dimension.
        activation: "tanh", "relu" or "leaky_relu".
        negative_slope: the slope of "leaky_relu" below zero.
        dropout_p: the probability of dropping a weight from the weighted sum.
        need_weights: whether to return the weights.

    Returns:
        The context (..., n, Dv), and the weights (..., n, m) before dropout or None. A single
        step has no n. A query with no allowed key gives zeros.
    """
    keys = checks.add_value(checks.check_keys(key, weight, activation, negative_slope), value)
    if key_lengths is not None:
        _, batch, _ = checks.check_query(keys, query)
        padding = checks.lengths_to_padding(key_lengths, batch, key.shape[-2], key.device)
        keys = checks.add_padding(keys, padding)
    return dispatch.attend(keys, query, mask, None, dropout_p, need_weights)


def additive_scores(
    query: Tensor,
    key: Tensor,
    weight: Tensor,
    *,
    activation: str = "tanh",
    negative_slope: float = 0.01,
) -> Tensor:
    """scores[..., i, j] = sum_h weight[..., h] * activation(query[..., i, h] + key[..., j, h]).

    The arguments are those of `additive_attention`. The result is (..., n, m), or (..., m) for a
    single step, and may be edited in place.
    """
    return dispatch.scores(checks.check_keys(key, weight, activation, negative_slope), query)
