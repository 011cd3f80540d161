"""Additive attention on projected queries and keys."""

from torch import Tensor

from attnfast.core.arguments import Lengths
from attnfast.core.once import attend_once
from attnfast.core.scripting import not_scriptable


@not_scriptable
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
    operands = {"query": query, "key": key, "value": value, "score_vector": weight}
    if mask is not None:
        operands["mask"] = mask
    return attend_once(operands, activation, negative_slope, dropout_p, need_weights, key_lengths)


@not_scriptable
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
    operands = {"query": query, "key": key, "score_vector": weight}
    return attend_once(operands, activation, negative_slope, 0.0, True)[1]
