"""The scores of one tile of queries and one tile of keys."""

import triton
import triton.language as tl

from attnfast.triton_kernels.factored import CHUNK, RECORD, factored_scores
from attnfast.triton_kernels.functions import INFINITY, activate, aligned, narrowed, place_tile
from attnfast.triton_kernels.low_rank import low_rank_term
from attnfast.triton_kernels.primitives import kernel, span


@triton.jit
def _direct_scores(
    query: tl.tensor,
    key: tl.tensor,
    score_vector: tl.tensor,
    bias: tl.tensor,
    features: tl.tensor,
    projection: tl.tensor,
    projection_row: tl.tensor,
    count: tl.tensor,
    is_query: tl.tensor,
    is_key: tl.tensor,
    allowed: tl.tensor,
    width: tl.tensor,
    slope: tl.tensor,
    ACTIVATION: tl.constexpr,
    BIAS: tl.constexpr,
    LOW_RANK: tl.constexpr,
    UNITS: tl.constexpr,
) -> tl.tensor:
    """Scores of a few queries, from pointers to the rows. Each key is read once for them all."""
    total = tl.zeros((query.shape[0], key.shape[0], UNITS), tl.float32)
    for start in span(0, width, UNITS):
        unit = start + tl.arange(0, UNITS)[None, None, :]
        inside = unit < width
        x = tl.load(key[None, :, None] + unit, is_key[None, :, None] & inside, 0.0).to(tl.float32)
        x += tl.load(query[:, None, None] + unit, is_query[:, None, None] & inside, 0.0)
        if BIAS:
            x += tl.load(bias[:, :, None] + unit, allowed[:, :, None] & inside, 0.0)
        if LOW_RANK:
            units = start + tl.arange(0, UNITS)
            columns = projection + units * projection_row
            x += low_rank_term(features, columns, is_key, units < width, count)[None]
        total += tl.load(score_vector + unit, inside, 0.0) * activate(x, slope, ACTIVATION)
    return tl.sum(total, 2)


@kernel
def score(
    query: tl.tensor,
    key: tl.tensor,
    score_vector: tl.tensor,
    bias: tl.tensor,
    features: tl.tensor,
    projection: tl.tensor,
    records: tl.tensor,
    live: tl.tensor,
    mask: tl.tensor,
    scores: tl.tensor,
    query_batch: tl.int64,
    query_row: tl.int64,
    key_batch: tl.int64,
    key_row: tl.int64,
    vector_batch: tl.int64,
    bias_batch: tl.int64,
    bias_query: tl.int64,
    bias_key: tl.int64,
    features_batch: tl.int64,
    features_query: tl.int64,
    features_key: tl.int64,
    projection_row: tl.int64,
    live_batch: tl.int64,
    mask_batch: tl.int64,
    mask_query: tl.int64,
    mask_key: tl.int64,
    first_tile: tl.int64,
    first_row: tl.int64,
    queries: tl.int32,
    keys: tl.int32,
    width: tl.int32,
    count: tl.int32,
    slope: tl.float32,
    ACTIVATION: tl.constexpr,
    FACTORED: tl.constexpr,
    BIAS: tl.constexpr,
    LOW_RANK: tl.constexpr,
    ALIGN: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Fill scores, whose rows start at first_row of all B n, with -inf where not allowed.

    With a LOW_RANK term, of `count` features, a tile has one query.
    """
    query_tiles, key_tiles = tl.cdiv(queries, QUERIES), tl.cdiv(keys, KEYS)
    batch, query_tile, key_tile = place_tile(key_tiles, query_tiles, first_tile)
    width = aligned(width, ALIGN)
    i = query_tile * QUERIES + tl.arange(0, QUERIES)
    j = key_tile * KEYS + tl.arange(0, KEYS)
    is_query, is_key = i < queries, j < keys
    is_key = narrowed(is_key, live, batch * live_batch + j)
    flags = batch * mask_batch + i[:, None] * mask_query + j[None, :] * mask_key
    allowed = narrowed(is_query[:, None] & is_key[None, :], mask, flags)
    # The others are not read: they cost nothing, and may hold NaN.
    is_key = tl.max(allowed.to(tl.int32), 0) != 0

    query += aligned(batch * query_batch, ALIGN)
    key += aligned(batch * key_batch, ALIGN)
    tile_scores = tl.full((QUERIES, KEYS), -INFINITY, tl.float32)
    if tl.max(allowed.to(tl.int32)) != 0:
        if FACTORED:
            chunks = tl.cdiv(width, CHUNK)
            first = batch * (query_tiles + key_tiles)
            first_query, first_key = query_tile * QUERIES, key_tile.to(tl.int64) * KEYS
            tile_scores = factored_scores(
                records + (first + query_tile) * chunks * RECORD,
                records + (first + query_tiles + key_tile) * chunks * RECORD,
                (query + first_query * query_row, query_row, queries - first_query),
                (key + first_key * key_row, key_row, keys - first_key),
                width,
                slope,
                allowed,
                ACTIVATION,
            )
        else:
            biases = batch * bias_batch + i[:, None] * bias_query + j[None, :] * bias_key
            tile_scores = _direct_scores(
                query + aligned(i * query_row, ALIGN),
                key + aligned(j * key_row, ALIGN),
                score_vector + aligned(batch * vector_batch, ALIGN),
                bias + aligned(biases, ALIGN),
                features + batch * features_batch + query_tile * features_query + j * features_key,
                projection,
                projection_row,
                count,
                is_query,
                is_key,
                allowed,
                width,
                slope,
                ACTIVATION,
                BIAS,
                LOW_RANK,
                UNITS,
            )
        tile_scores = tl.where(allowed, tile_scores, -INFINITY)
    cell = (batch * queries + i - first_row)[:, None] * keys + j[None, :]
    tl.store(scores + cell, tile_scores, is_query[:, None] & (j < keys)[None, :])
