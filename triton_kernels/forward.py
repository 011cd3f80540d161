"""Scores, softmax and weighted sum. `attend` covers a split of the keys; `merge` joins splits."""

import triton
import triton.language as tl

from attnfast.triton_kernels.factored import CHUNK, RECORD, factored_scores
from attnfast.triton_kernels.functions import INFINITY, activate, aligned, place, present, product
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


@triton.jit
def _add_values(
    partial: tl.tensor,
    value: tl.tensor,
    shares: tl.tensor,
    rescale: tl.tensor,
    is_query: tl.tensor,
    started: tl.tensor,
    is_key: tl.tensor,
    value_width: tl.tensor,
    UNITS: tl.constexpr,
) -> None:
    """partial = partial * rescale + shares @ value. It is in memory, as Dv outgrows registers."""
    for start in span(0, value_width, UNITS):
        unit = start + tl.arange(0, UNITS)[None, :]
        inside = unit < value_width
        values = tl.load(value[:, None] + unit, is_key[:, None] & inside, 0.0)
        before = tl.load(partial[:, None] + unit, started[:, None] & inside, 0.0)
        after = before * rescale[:, None] + product(shares, values)
        tl.store(partial[:, None] + unit, after, is_query[:, None] & inside)
    # For the next tile of keys, another thread may load what this one stored.
    tl.debug_barrier()


@triton.jit
def _finite_shift(peak: tl.tensor) -> tl.tensor:
    """What to subtract before exp, in a row that may have had no allowed key so far."""
    return tl.where(peak == -INFINITY, 0.0, peak)


@kernel
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    score_vector: tl.tensor,
    bias: tl.tensor,
    features: tl.tensor,
    projection: tl.tensor,
    records: tl.tensor,
    live: tl.tensor,
    mask: tl.tensor,
    dropout: tl.tensor,
    scores: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    query_batch: tl.int64,
    query_row: tl.int64,
    key_batch: tl.int64,
    key_row: tl.int64,
    value_batch: tl.int64,
    value_row: tl.int64,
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
    queries: tl.int32,
    keys: tl.int32,
    width: tl.int32,
    value_width: tl.int32,
    count: tl.int32,
    splits: tl.int32,
    split_tiles: tl.int32,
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
    """One tile of queries against one split of the keys, with a running softmax.

    It writes scores (B, n, m), -inf where not allowed, if they are present. If statistics
    (B, n, splits, 2) are present, they get each row's peak and its sum of exp(score - peak), and
    partials (B, n, splits, Dv) the values weighted by those terms, wherever that sum is not 0.
    With a LOW_RANK term, of `count` features, a tile has one query.
    """
    query_tiles, key_tiles = tl.cdiv(queries, QUERIES), tl.cdiv(keys, KEYS)
    batch, query_tile, split = place(splits, query_tiles)
    width, value_width = aligned(width, ALIGN), aligned(value_width, ALIGN)
    i = query_tile * QUERIES + tl.arange(0, QUERIES)
    is_query = i < queries
    row = batch * queries + i

    peak = tl.full((QUERIES,), -INFINITY, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    last_tile = tl.minimum((split + 1) * split_tiles, key_tiles)
    for key_tile in span(split * split_tiles, last_tile):
        j = key_tile * KEYS + tl.arange(0, KEYS)
        is_key = j < keys
        if present(live):
            is_key &= tl.load(live + batch * live_batch + j, is_key, False)
        allowed = is_query[:, None] & is_key[None, :]
        if present(mask):
            flags = mask + batch * mask_batch + i[:, None] * mask_query + j[None, :] * mask_key
            allowed &= tl.load(flags, allowed, False)
            # The others are not read: they cost nothing, and may hold NaN.
            is_key = tl.max(allowed.to(tl.int32), 0) != 0
        cell = row[:, None] * keys + j[None, :]

        tile_scores = tl.full((QUERIES, KEYS), -INFINITY, tl.float32)
        if tl.max(allowed.to(tl.int32)) != 0:
            if FACTORED:
                chunks = tl.cdiv(width, CHUNK)
                first = batch * (query_tiles + key_tiles)
                tile_scores = factored_scores(
                    records + (first + query_tile) * chunks * RECORD,
                    records + (first + query_tiles + key_tile) * chunks * RECORD,
                    chunks,
                    slope,
                    allowed,
                    ACTIVATION,
                )
            else:
                biases = batch * bias_batch + i[:, None] * bias_query + j[None, :] * bias_key
                tile_scores = _direct_scores(
                    query + aligned(batch * query_batch + i * query_row, ALIGN),
                    key + aligned(batch * key_batch + j * key_row, ALIGN),
                    score_vector + aligned(batch * vector_batch, ALIGN),
                    bias + aligned(biases, ALIGN),
                    features
                    + batch * features_batch
                    + query_tile * features_query
                    + j * features_key,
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
            if present(statistics):
                # NaN stays out of the peak, and spoils the row through its total.
                higher = tl.maximum(
                    peak, tl.max(tl.where(tile_scores == tile_scores, tile_scores, -INFINITY), 1)
                )
                shift = _finite_shift(higher)
                shares, rescale = tl.exp(tile_scores - shift[:, None]), tl.exp(peak - shift)
                started = total != 0
                peak, total = higher, total * rescale + tl.sum(shares, 1)
                if present(dropout):
                    shares *= tl.load(dropout + cell, allowed, 0.0)
                _add_values(
                    partials + (row * splits + split) * value_width,
                    value + aligned(batch * value_batch + j * value_row, ALIGN),
                    shares,
                    rescale,
                    is_query,
                    started & is_query,
                    is_key,
                    value_width,
                    UNITS,
                )
        if present(scores):
            tl.store(scores + cell, tile_scores, is_query[:, None] & (j < keys)[None, :])

    if present(statistics):
        pair = statistics + (row * splits + split) * 2
        tl.store(pair, peak, is_query)
        tl.store(pair + 1, total, is_query)


@kernel
def merge(
    partials: tl.tensor,
    statistics: tl.tensor,
    scores: tl.tensor,
    context: tl.tensor,
    weights: tl.tensor,
    rows: tl.int64,
    keys: tl.int32,
    value_width: tl.int32,
    splits: tl.int32,
    blocks: tl.int32,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Join the splits in a fixed order, for a block of columns of the context and the weights."""
    value_width = aligned(value_width, ALIGN)
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row = row < rows

    peaks = tl.full((ROWS, SPLITS), -INFINITY, tl.float32)
    for start in span(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS)[None, :]
        pair = statistics + (row * splits + split) * 2
        peaks = tl.maximum(peaks, tl.load(pair, is_row & (split < splits), -INFINITY))
    shift = _finite_shift(tl.max(peaks, 1))[:, None]

    totals = tl.zeros((ROWS, SPLITS), tl.float32)
    sums = tl.zeros((ROWS, SPLITS, COLUMNS), tl.float32)
    for start in span(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS)[None, :]
        part, exists = row * splits + split, is_row & (split < splits)
        rescale = tl.exp(tl.load(statistics + part * 2, exists, -INFINITY) - shift)
        part_total = tl.load(statistics + part * 2 + 1, exists, 0.0)
        totals += part_total * rescale
        written = (part_total != 0)[:, :, None] & (column < value_width)[:, None, :]
        partial = partials + part[:, :, None] * value_width + column[:, None, :]
        sums += tl.load(partial, written, 0.0) * rescale[:, :, None]
    total = tl.sum(totals, 1)[:, None]

    joined = tl.where(total == 0, 0.0, tl.sum(sums, 1) / total)
    tl.store(context + row * value_width + column, joined, is_row & (column < value_width))
    if present(weights):
        cell, inside = row * keys + column, is_row & (column < keys)
        tile_scores = tl.load(scores + cell, inside, -INFINITY)
        shares = tl.where(tile_scores == -INFINITY, 0.0, tl.exp(tile_scores - shift) / total)
        tl.store(weights + cell, shares, inside)
