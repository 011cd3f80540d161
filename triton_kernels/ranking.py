"""Each row's best tokens and their scores. attnfast/decoding/choices.py defines them.

A key is one integer that orders tokens by their logits, and equal logits by the earlier token.
"""

import triton
import triton.language as tl

from attnfast.triton_kernels.functions import (
    INFINITY,
    aligned,
    finite_shift,
    narrowed,
    without_nan,
)
from attnfast.triton_kernels.primitives import as_mask, kernel, span
from attnfast.triton_kernels.products import bias_of, product_of

LAST_TOKEN = tl.constexpr(2**31 - 1)
_NO_KEY = tl.constexpr((0x807FFFFF - 2**32) << 32)  # the least that a logit of -inf could have
_ABOVE_ALL_KEYS = tl.constexpr(2**63 - 1)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def without_ends(x: tl.tensor, token: tl.tensor, ends: tl.tensor, count: tl.tensor) -> tl.tensor:
    for at in span(0, count):
        x = tl.where(token == tl.load(ends + at), -INFINITY, x)
    return x


@triton.jit
def _keys_of(logits: tl.tensor, token: tl.tensor) -> tl.tensor:
    high = _ordered(logits.to(tl.int32, bitcast=True)).to(tl.int64)
    return tl.where(logits > -INFINITY, (high << 32) | (LAST_TOKEN - token), _NO_KEY)


@triton.jit
def _joined(peak: tl.tensor, total: tl.tensor, peaks: tl.tensor, totals: tl.tensor) -> tl.tuple:
    """A total is a sum of exp(logit - peak). It is NaN if a logit is NaN or +inf."""
    higher = tl.maximum(peak, tl.max(without_nan(peaks)))
    shift = finite_shift(higher)
    return higher, total * tl.exp(peak - shift) + tl.sum(totals * tl.exp(peaks - shift))


@triton.jit
def peak_and_total(logits: tl.tensor, vocabulary: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    peak, total = tl.full((), -INFINITY, tl.float32), tl.zeros((), tl.float32)
    for start in span(0, vocabulary, TOKENS):
        token = start + tl.arange(0, TOKENS)
        x = tl.load(logits + token, token < vocabulary, -INFINITY).to(tl.float32)
        peak, total = _joined(peak, total, x, 1.0)
    return peak, total


@triton.jit
def score_of(x: tl.tensor, peak: tl.tensor, total: tl.tensor, normalises: tl.tensor) -> tl.tensor:
    is_shifted = (normalises != 0) & (total != 0)
    return x - tl.where(is_shifted, peak, 0.0) - tl.where(is_shifted, tl.log(total), 0.0)


@triton.jit
def store_ends(
    scores: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    is_end: tl.tensor,
    score: tl.tensor,
    is_bad: tl.tensor,
) -> None:
    tl.store(scores, tl.where(is_bad, float("nan"), score), is_end)
    tl.store(tokens, end, is_end)


@kernel
def shortlist(
    input: tl.tensor,
    input_2: tl.tensor,
    input_3: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    ends: tl.tensor,
    statistics: tl.tensor,
    keys: tl.tensor,
    end_logits: tl.tensor,
    input_row: tl.int64,
    input_2_row: tl.int64,
    input_3_row: tl.int64,
    weight_row: tl.int64,
    mask_batch: tl.int64,
    mask_beam: tl.int64,
    input_width: tl.int32,
    input_2_width: tl.int32,
    input_3_width: tl.int32,
    rows: tl.int32,
    beams: tl.int32,
    vocabulary: tl.int32,
    count: tl.int32,
    end_count: tl.int32,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The output layer on one tile of tokens, for all rows. Its logits stay in registers.

    statistics (rows, tiles, 2) get their peak and total, and keys (rows, tiles, count) the best.
    """
    tile, row = tl.program_id(0), tl.arange(0, ROWS).to(tl.int64)
    token = tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    is_row, is_token = row < rows, token < vocabulary
    parts = (
        (input, input_row, input_width),
        (input_2, input_2_row, input_2_width),
        (input_3, input_3_row, input_3_width),
    )
    weights = weight + aligned(token * weight_row, ALIGN)
    x = product_of(parts, row, is_row, weights, is_token, ALIGN, DEPTH, STAGES)
    x = tl.where(is_token[None, :], x + bias_of(bias, token, is_token), -INFINITY)

    own, peak = row * tl.num_programs(0) + tile, tl.max(without_nan(x), 1)
    tl.store(statistics + own * 2, peak, is_row)
    tl.store(statistics + own * 2 + 1, tl.sum(tl.exp(x - finite_shift(peak)[:, None]), 1), is_row)
    for at in span(0, end_count):
        end = tl.load(ends + at)
        logit = tl.sum(tl.where(token[None, :] == end, x, 0.0), 1)
        tl.store(end_logits + row * end_count + at, logit, is_row & as_mask(end // TOKENS == tile))

    flags = (row // beams * mask_batch + row % beams * mask_beam)[:, None] + token[None, :]
    x = tl.where(narrowed(is_row[:, None] & is_token[None, :], mask, flags), x, -INFINITY)
    left = _keys_of(without_ends(x, token[None, :], ends, end_count), token[None, :])
    for rank in span(0, count):
        top = tl.max(left, 1)
        tl.store(keys + own * count + rank, top, is_row)
        left = tl.where(left == top[:, None], _NO_KEY, left)


@kernel
def top_tokens(
    logits: tl.tensor,
    statistics: tl.tensor,
    keys: tl.tensor,
    end_logits: tl.tensor,
    mask: tl.tensor,
    ends: tl.tensor,
    top_scores: tl.tensor,
    top_tokens: tl.tensor,
    logits_row: tl.int64,
    mask_batch: tl.int64,
    mask_beam: tl.int64,
    beams: tl.int32,
    vocabulary: tl.int32,
    tiles: tl.int32,
    count: tl.int32,
    end_count: tl.int32,
    normalises: tl.int32,
    has_dead_ends: tl.int32,
    SHORTLISTED: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One row's choices, from its logits or from what `shortlist` left of them."""
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    flags, is_end = row // beams * mask_batch + row % beams * mask_beam, slot < end_count
    end = tl.load(ends + slot, is_end, 0)
    if SHORTLISTED:
        peak, total = tl.full((), -INFINITY, tl.float32), tl.zeros((), tl.float32)
        for start in span(0, tiles, TOKENS):
            tile = start + tl.arange(0, TOKENS)
            pair = statistics + (row * tiles + tile) * 2
            peaks = tl.load(pair, tile < tiles, -INFINITY)
            peak, total = _joined(peak, total, peaks, tl.load(pair + 1, tile < tiles, 0.0))
        of_ends, length = tl.load(end_logits + row * end_count + slot, is_end, 0.0), tiles * count
    else:
        logits += row * logits_row
        peak, total = peak_and_total(logits, vocabulary, TOKENS)
        of_ends, length = tl.load(logits + end, is_end, 0.0).to(tl.float32), vocabulary

    # No two are equal, so a better key takes the place of exactly one.
    best = tl.where(slot < count, _NO_KEY - 1 - slot.to(tl.int64), _ABOVE_ALL_KEYS)
    for start in span(0, length, TOKENS):
        at = start + tl.arange(0, TOKENS)
        if SHORTLISTED:
            left = tl.load(keys + row * length + at, at < length, _NO_KEY)
        else:
            x = tl.load(logits + at, narrowed(at < length, mask, flags + at), -INFINITY)
            left = _keys_of(without_ends(x.to(tl.float32), at, ends, end_count), at)
        top, worst = tl.max(left), tl.min(best)
        while top > tl.maximum(worst, _NO_KEY):
            best, left = tl.where(best == worst, top, best), tl.where(left == top, _NO_KEY, left)
            top, worst = tl.max(left), tl.min(best)

    first, exists = row * (count + end_count), best > _NO_KEY
    is_ahead = (best[None, :] > best[:, None]) & (slot < count)[None, :]
    place = first + tl.sum(is_ahead.to(tl.int32), 1)
    logit = _ordered((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    score = tl.where(exists, score_of(logit, peak, total, normalises), -INFINITY)
    token = tl.where(exists, LAST_TOKEN - (best & LAST_TOKEN), tl.load(ends))
    tl.store(top_scores + place, score, slot < count)
    tl.store(top_tokens + place, token, slot < count)

    is_bad = (total != total) | ((total == 0) & (has_dead_ends == 0))
    of_ends = score_of(of_ends, peak, total, normalises)
    of_ends = tl.where(narrowed(is_end, mask, flags + end), of_ends, -INFINITY)
    place = first + count + slot
    store_ends(top_scores + place, top_tokens + place, end, is_end, of_ends, is_bad)
