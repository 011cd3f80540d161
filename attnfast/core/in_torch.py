"""Attention by torch's operators: the reference, and dot scores where no kernel serves them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from attnfast import reference
from attnfast.core import masking
from attnfast.core.batch_dimensions import Fold, same_shape
from attnfast.core.operands import KINDS, Operands, Outputs, Setting


def _with_query_axis(operands: Operands, fold: Fold) -> Operands:
    """The query also gets the dimensions that only the keys or the values have."""
    tensors = dict(operands)
    for name in () if fold.queries else operands:
        if "n" in (axes := KINDS[name].axes):
            tensors[name] = operands[name].unsqueeze(1 - len(axes))
    if not same_shape(tensors["query"].shape[:-2], fold.batch):
        tensors["query"] = tensors["query"].expand(*fold.batch, -1, -1)
    return tensors


def _without_query_axis(context: Tensor | None, matrix: Tensor | None, fold: Fold) -> Outputs:
    if fold.queries:
        return context, matrix
    return (
        None if context is None else context.squeeze(-2),
        None if matrix is None else matrix.squeeze(-2),
    )


def by_reference(
    operands: Operands,
    fold: Fold,
    setting: Setting,
    score: Callable[..., Tensor],
    is_hidden: bool,
    need_matrix: bool,
) -> Outputs:
    """score stands in for `reference.scores`. is_hidden says that the padding is zeroed."""
    terms = _with_query_axis(operands, fold)
    query, key, vector = terms.pop("query"), terms.pop("key"), terms.pop("score_vector", None)
    if "value" not in terms:
        scores = score(query, key, vector, *setting[:2], **terms)
        return _without_query_axis(None, scores.to(query.dtype), fold)
    value, padding, mask = terms.pop("value"), terms.pop("live", None), terms.pop("mask", None)
    if not is_hidden:
        key, value = reference.hide_keys(key, value, padding)
    allowed = masking.joined(mask, padding, False)
    if mask is not None:
        # Autograd saves it, and the caller may edit theirs before the backward.
        allowed = mask.clone() if allowed is mask else allowed
        key, value = reference.hide_keys(key, value, mask.any(-2))
    context, weights = reference.attend(
        query, key, value, vector, setting.activation, setting.slope, allowed, score=score, **terms
    )
    return _without_query_axis(context, weights if need_matrix else None, fold)


def attend_by_dot_products(
    operands: Operands,
    fold: Fold,
    scale: float,
    dropout_p: float,
    is_hidden: bool,
    need_weights: bool,
) -> Outputs:
    """By SDPA, or by products and a softmax where the weights are needed."""
    tensors = _with_query_axis(operands, fold)
    query, key, value = tensors["query"], tensors["key"], tensors["value"]
    mask, bias = tensors.get("mask"), tensors.get("score_bias")
    allowed, has_key = masking.joined(mask, tensors.get("live"), False), None
    if allowed is not None:
        # Autograd saves it, and the caller may edit theirs before the backward.
        allowed = allowed.clone() if allowed is mask and torch.is_grad_enabled() else allowed
        if not (is_hidden and mask is None) and not _are_known_finite(key, value):
            key, value = reference.hide_keys(key, value, allowed.any(-2))
        if not masking.each_row_has_a_key(allowed):
            has_key = allowed.any(-1)
            query = reference.hide(query, has_key)
    all_have_keys = has_key is None
    # With dropout, a CPU's SDPA forms the weights too, and more slowly.
    if need_weights or query.dim() > 4 or scale == 0 or (dropout_p and query.is_cpu):
        if scale == 0 and bias is not None:
            scores = bias.expand(*query.shape[:-1], -1)
        elif bias is not None:
            scores = reference.dot_scores(query, key, scale) + bias
            allowed, all_have_keys = reference.allowed_by_bias(bias, allowed), False
        else:
            scores = reference.dot_scores(query, key, scale)
        if allowed is not None and all_have_keys:
            weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1).to(value.dtype)
        else:
            weights = reference.softmax(scores, allowed).to(value.dtype)
        context = (functional.dropout(weights, dropout_p) if dropout_p else weights) @ value
    else:
        if bias is not None:
            allowed = bias if allowed is None else torch.where(allowed, bias, -torch.inf)
        context, weights = _sdpa(query, key, value, allowed, dropout_p, scale), None
    if has_key is not None:
        context = reference.hide(context, has_key)
    return _without_query_axis(context, weights if need_weights else None, fold)


def _are_known_finite(key: Tensor, value: Tensor) -> bool:
    return masking.is_known_finite(key) and (value is key or masking.is_known_finite(value))


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, scale: float
) -> Tensor:
    # Torch's fused kernels want exactly (B, heads, n, H).
    def whole(x: Tensor) -> Tensor:
        if not same_shape(x.shape[:-2], batch):
            x = x.expand(*batch, -1, -1)
        return x[pad] if pad else x

    batch, pad = query.shape[:-2], (None,) * (4 - query.dim())
    if mask is not None and mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    context = functional.scaled_dot_product_attention(
        whole(query), whole(key), whole(value), mask, dropout_p, scale=scale
    )
    return context[(0,) * len(pad)] if pad else context
