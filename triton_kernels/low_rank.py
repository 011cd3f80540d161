"""The key term features @ projection.T, which exists for one tile at a time only."""

import triton
import triton.language as tl

from attnfast.triton_kernels.functions import activate, aligned, chain_rule, place, present, product
from attnfast.triton_kernels.primitives import kernel, span

# The features that one product takes: the fewest that tensor cores do.
FEATURES = tl.constexpr(16)


@triton.jit
def low_rank_term(
    features: tl.tensor,
    projection: tl.tensor,
    is_key: tl.tensor,
    is_unit: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """(keys, units), from pointers to each key's features and to each unit's row."""
    term = tl.zeros((features.shape[0], projection.shape[0]), tl.float32)
    for start in span(0, count, FEATURES):
        f = start + tl.arange(0, FEATURES)
        left = tl.load(features[:, None] + f, is_key[:, None] & (f < count), 0.0)
        right = tl.load(projection + f[:, None], is_unit & (f < count)[:, None], 0.0)
        term += product(left, right)
    return term


@triton.jit
def _add_to(cells: tl.tensor, more: tl.tensor, inside: tl.tensor) -> None:
    tl.store(cells, tl.load(cells, inside, 0.0) + more, inside)


@kernel
def low_rank_backward(
    query: tl.tensor,
    key: tl.tensor,
    score_vector: tl.tensor,
    features: tl.tensor,
    projection: tl.tensor,
    grad_scores: tl.tensor,
    key_sums: tl.tensor,
    feature_sums: tl.tensor,
    shares: tl.tensor,
    query_batch: tl.int64,
    query_row: tl.int64,
    key_batch: tl.int64,
    key_row: tl.int64,
    vector_batch: tl.int64,
    features_batch: tl.int64,
    features_query: tl.int64,
    features_key: tl.int64,
    projection_row: tl.int64,
    queries: tl.int32,
    keys: tl.int32,
    width: tl.int32,
    count: tl.int32,
    splits: tl.int32,
    split_tiles: tl.int32,
    slope: tl.float32,
    ACTIVATION: tl.constexpr,
    ALIGN: tl.constexpr,
    KEYS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Every gradient, for one split of one row's keys at their full width.

    It adds to float32 sums: key_sums (B, m, H) if present, feature_sums (B, n, m, F), and shares
    (B, splits, n + 1 + F, H), which are this split's of the gradients of the queries, the score
    vector and the transposed projection.
    """
    batch, _, split = place(splits, 1)
    width = aligned(width, ALIGN)
    shares += (batch * splits + split) * (queries + 1 + count) * width
    last_tile = tl.minimum((split + 1) * split_tiles, tl.cdiv(keys, KEYS))
    for query_index in span(0, queries):
        i = query_index + tl.zeros((), tl.int64)
        for key_tile in span(split * split_tiles, last_tile):
            j = key_tile * KEYS + tl.arange(0, KEYS)
            pair = (batch * queries + i) * keys + j
            incoming = tl.load(grad_scores + pair, j < keys, 0.0)
            # A key without a gradient is not read: it costs nothing, and may hold NaN.
            is_key = incoming != 0
            rows = features + batch * features_batch + i * features_query + j * features_key
            for start in span(0, tl.where(tl.max(is_key.to(tl.int32)) != 0, width, 0), UNITS):
                unit = start + tl.arange(0, UNITS)
                is_unit = unit < width
                inside = is_key[:, None] & is_unit
                own_key = key + aligned(batch * key_batch + j * key_row, ALIGN)
                own_query = query + aligned(batch * query_batch + i * query_row, ALIGN)
                columns = projection + unit * projection_row
                x = low_rank_term(rows, columns, is_key, is_unit, count)
                x += tl.load(own_key[:, None] + unit, inside, 0.0)
                x = tl.where(inside, x + tl.load(own_query + unit, is_unit, 0.0), 0.0)
                y = activate(x, slope, ACTIVATION)
                w = tl.load(
                    score_vector + aligned(batch * vector_batch, ALIGN) + unit, is_unit, 0.0
                )
                grad_input = chain_rule(incoming[:, None], x, y, slope, ACTIVATION) * w
                if present(key_sums):
                    _add_to(
                        key_sums + (batch * keys + j)[:, None] * width + unit, grad_input, inside
                    )
                _add_to(shares + i * width + unit, tl.sum(grad_input, 0), is_unit)
                vector_share = shares + queries.to(tl.int64) * width + unit
                _add_to(vector_share, tl.sum(incoming[:, None] * y, 0), is_unit)
                for first in span(0, count, FEATURES):
                    f = first + tl.arange(0, FEATURES)
                    of_key = is_key[:, None] & (f < count)
                    of_unit = is_unit[:, None] & (f < count)
                    factors = tl.load(columns[:, None] + f, of_unit, 0.0).to(tl.float32)
                    cells = feature_sums + pair[:, None] * count + f
                    _add_to(cells, product(grad_input, factors), of_key)
                    factors = tl.load(rows[:, None] + f, of_key, 0.0).to(tl.float32)
                    cells = vector_share[:, None] + (1 + f.to(tl.int64)) * width
                    _add_to(cells, product(tl.trans(grad_input), factors), of_unit)
                # In a later turn, another thread may load what this one stored.
                tl.debug_barrier()
