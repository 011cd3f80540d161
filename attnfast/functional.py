"""Additive attention on projected queries and keys."""

from torch import Tensor

from attnfast.core import arguments
from attnfast.core.arguments import Lengths
from attnfast.core.plan import Plan, attend_once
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
    given = {"query": query} if mask is None else {"query": query, "mask": mask}
    if key_lengths is None and dropout_p == 0:
        operands = {"key": key, "score_vector": weight, "value": value, **given}
        return attend_once(operands, activation, negative_slope, need_weights)
    keys = arguments.add_value(arguments.check_keys(key, weight, activation, negative_slope), value)
    if key_lengths is not None:
        batch = arguments.fold_of(arguments.check_query(query, keys.key), keys).batch
        padding = arguments.lengths_to_padding(key_lengths, batch, key.shape[-2], key.device)
        keys = arguments.add_padding(keys, padding)
    return Plan(keys).run(given, True, dropout_p, need_weights)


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
    keys = arguments.check_keys(key, weight, activation, negative_slope)
    return Plan(keys).run({"query": query}, False, 0.0, True)[1]
