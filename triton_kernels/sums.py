"""Softmax and weighted sum. `weighted_sum` covers a split of the keys; `merge` joins splits."""

import triton
import triton.language as tl

from attnfast.triton_kernels.functions import (
    INFINITY,
    aligned,
    finite_shift,
    place_tile,
    present,
    without_nan,
)
from attnfast.triton_kernels.primitives import as_mask, dot, kernel, span


@triton.jit
def _sum_for_one(
    scores: tl.tensor,
    dropout: tl.tensor,
    has_dropout: tl.tensor,
    value: tl.tensor,
    value_row: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    ALIGN: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row of the tile keeps a softmax of its own, so no thread waits for another's keys."""
    peaks = tl.full((KEYS, 1), -INFINITY, tl.float32)
    totals = tl.zeros((KEYS, 1), tl.float32)
    sums = tl.zeros((KEYS, value.shape[1]), tl.float32)
    for start in span(first, last, KEYS):
        j = start + tl.arange(0, KEYS)[:, None]
        own = tl.load(scores + j, j < last, -INFINITY)
        kept = tl.load(dropout + j, as_mask(has_dropout) & (j < last), 1.0)
        values = tl.load(value + aligned(j * value_row, ALIGN), (own != -INFINITY) & inside, 0.0)
        higher = tl.maximum(peaks, without_nan(own))
        shares, rescale = tl.exp(own - finite_shift(higher)), tl.exp(peaks - finite_shift(higher))
        peaks, totals = higher, totals * rescale + shares
        sums = sums * rescale + shares * kept * values.to(tl.float32)
    peak = tl.max(peaks, 0)[:, None]
    rescale = tl.exp(peaks - finite_shift(peak))
    return peak, tl.sum(totals * rescale, 0)[:, None], tl.sum(sums * rescale, 0)[None, :]


@triton.jit
def _sum_for_many(
    scores: tl.tensor,
    dropout: tl.tensor,
    has_dropout: tl.tensor,
    is_query: tl.tensor,
    value: tl.tensor,
    value_row: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    ALIGN: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.full(scores.shape, -INFINITY, tl.float32)
    total = tl.zeros(scores.shape, tl.float32)
    sums = tl.zeros((scores.shape[0], value.shape[1]), tl.float32)
    for start in span(first, last, KEYS):
        j = start + tl.arange(0, KEYS)
        is_pair = is_query & (j < last)[None, :]
        own = tl.load(scores + j[None, :], is_pair, -INFINITY)
        kept = tl.load(dropout + j[None, :], as_mask(has_dropout) & is_pair, 1.0)
        # A key that none of these queries may attend to is not read, and may hold NaN.
        is_key = tl.max((own != -INFINITY).to(tl.int32), 0) != 0
        if tl.max(is_key.to(tl.int32)) != 0:
            rows = value + aligned(j * value_row, ALIGN)[:, None]
            values = tl.load(rows, is_key[:, None] & inside, 0.0)
            higher = tl.maximum(peak, tl.max(without_nan(own), 1)[:, None])
            shift = finite_shift(higher)
            shares, rescale = tl.exp(own - shift), tl.exp(peak - shift)
            peak, total = higher, total * rescale + tl.sum(shares, 1)[:, None]
            sums = sums * rescale + dot((shares * kept).to(values.dtype), values)
    return peak, total, sums


@kernel
def weighted_sum(
    scores: tl.tensor,
    value: tl.tensor,
    dropout: tl.tensor,
    context: tl.tensor,
    weights: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    value_batch: tl.int64,
    value_row: tl.int64,
    first_tile: tl.int64,
    first_row: tl.int64,
    queries: tl.int32,
    keys: tl.int32,
    value_width: tl.int32,
    blocks: tl.int32,
    splits: tl.int32,
    split_keys: tl.int32,
    ALIGN: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One tile of queries, one block of the values' columns and one split of the keys.

    A single split writes the context and the weights. With more, statistics (B, n, splits, 2) get
    each row's peak and its sum of exp(score - peak), and partials (B, n, splits, Dv) the values
    weighted by those terms.
    """
    batch, query_tile, part = place_tile(blocks * splits, tl.cdiv(queries, QUERIES), first_tile)
    split, block = part // blocks, part % blocks
    value_width = aligned(value_width, ALIGN)
    i = query_tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_query, inside, row = i < queries, column < value_width, batch * queries + i
    first = split * split_keys
    last = first + tl.minimum(split_keys, keys - first)
    value += aligned(batch * value_batch, ALIGN) + column
    if QUERIES == 1:
        only = batch * queries + query_tile
        peak, total, sums = _sum_for_one(
            scores + (only - first_row) * keys,
            dropout + only * keys,
            present(dropout),
            value,
            value_row,
            inside,
            first,
            last,
            ALIGN,
            KEYS,
        )
    else:
        peak, total, sums = _sum_for_many(
            scores + (row - first_row) * keys,
            dropout + row * keys,
            present(dropout),
            is_query,
            value,
            value_row,
            inside,
            first,
            last,
            ALIGN,
            KEYS,
        )

    if splits > 1:
        slot = row * splits + split
        tl.store(partials + slot * value_width + column, sums, is_query & inside)
        tl.store(statistics + slot * 2, peak, is_query & as_mask(block == 0))
        tl.store(statistics + slot * 2 + 1, total, is_query & as_mask(block == 0))
    else:
        # A query without keys gets zeros, though another query's values may hold NaN.
        joined = tl.where(total == 0, 0.0, sums / total)
        tl.store(context + row * value_width + column, joined, is_query & inside)
        # The blocks of columns share out the weights too.
        for start in span(block * KEYS, tl.where(present(weights), keys, 0), blocks * KEYS):
            j = start + tl.arange(0, KEYS)[None, :]
            own = tl.load(scores + (row - first_row) * keys + j, is_query & (j < keys), -INFINITY)
            shares = tl.where(own == -INFINITY, 0.0, tl.exp(own - finite_shift(peak)) / total)
            tl.store(weights + row * keys + j, shares, is_query & (j < keys))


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
    shift = finite_shift(tl.max(peaks, 1))[:, None]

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
