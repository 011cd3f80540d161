"""Draws a row's tokens. attnfast/decoding/sampling.py defines the draws.

A key is one integer that orders tokens by their gap to the best score, and equal gaps by the
earlier token. A cut of the tail is the last key that it keeps.
"""

import triton
import triton.language as tl

from attnfast.triton_kernels.functions import (
    INFINITY,
    SLOTS_IN_A_NUMBER,
    as_float64,
    narrowed,
    without_nan,
)
from attnfast.triton_kernels.primitives import kernel, span
from attnfast.triton_kernels.ranking import (
    LAST_TOKEN,
    peak_and_total,
    score_of,
    store_ends,
    without_ends,
)

_LAST_KEY = tl.constexpr(0x7F800000 << 32 | LAST_TOKEN.value)  # with a gap of infinity


@triton.jit
def _weighed(row: tl.tuple, start: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """A tile's keys and integer weights. Past the vocabulary, its keys lie beyond every cut."""
    scores, vocabulary, best, scale, unit = row
    token = start + tl.arange(0, TOKENS)
    score = tl.load(scores + token, token < vocabulary, -INFINITY)
    gap = tl.where(score > -INFINITY, tl.abs(best - score), INFINITY)
    gap = tl.where(gap == gap, gap, INFINITY)
    weight = tl.where(gap < INFINITY, tl.exp(gap * -scale) * unit, 0.0).to(tl.int64)
    key = (gap.to(tl.int32, bitcast=True).to(tl.int64) << 32) | token
    return tl.where(token < vocabulary, key, _LAST_KEY + 1), weight


@triton.jit
def _measure(row: tl.tuple, cut: tl.tensor, COUNTS: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """The weight or the count of what a cut keeps, its last key, and the first that it drops."""
    kept, last = tl.zeros((TOKENS,), tl.int64), tl.zeros((TOKENS,), tl.int64)
    following = tl.full((TOKENS,), _LAST_KEY, tl.int64)
    for start in span(0, row[1], TOKENS):
        key, weight = _weighed(row, start, TOKENS)
        kept += tl.where(key <= cut, 1 if COUNTS else weight, 0)
        last = tl.maximum(last, tl.where(key <= cut, key, 0))
        following = tl.minimum(following, tl.where(key > cut, key, _LAST_KEY))
    return tl.sum(kept), tl.max(last), tl.min(following)


@triton.jit
def _least_cut(
    row: tl.tuple, high: tl.tensor, wanted: tl.tensor, COUNTS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    """That keeps this much. Each bisection moves on to a key that exists, which saves most."""
    low = tl.zeros((), tl.int64)
    while low < high:
        kept, last, following = _measure(row, low + (high - low) // 2, COUNTS, TOKENS)
        is_enough = (kept.to(tl.float64) >= wanted) & (kept > 0)
        low, high = tl.where(is_enough, low, following), tl.where(is_enough, last, high)
    return high


@triton.jit
def _shifted(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (x >> BITS) & ((1 << (64 - BITS)) - 1)


@triton.jit
def _uniform(seed: tl.tensor, step: tl.tensor, slot: tl.tensor) -> tl.tensor:
    x = seed + (step * SLOTS_IN_A_NUMBER + slot + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return _shifted(x, 11).to(tl.float64) * 2.0**-53


@kernel
def draw_tokens(
    logits: tl.tensor,
    mask: tl.tensor,
    ends: tl.tensor,
    seeds: tl.tensor,
    step_counters: tl.tensor,
    scores: tl.tensor,
    top_scores: tl.tensor,
    top_tokens: tl.tensor,
    logits_row: tl.int64,
    mask_batch: tl.int64,
    mask_beam: tl.int64,
    top_p: tl.int64,
    beams: tl.int32,
    vocabulary: tl.int32,
    count: tl.int32,
    end_count: tl.int32,
    normalises: tl.int32,
    min_length: tl.int32,
    top_k: tl.int32,
    scale: tl.float32,
    unit: tl.float32,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One row's choices. scores (rows, vocabulary) is scratch, and unit the best token's weight."""
    number = tl.program_id(0).to(tl.int64)
    sentence, beam, first = number // beams, number % beams, number * (count + end_count)
    flags, step = sentence * mask_batch + beam * mask_beam, tl.load(step_counters + sentence)
    logits += number * logits_row
    scores += number * vocabulary
    peak, total = peak_and_total(logits, vocabulary, TOKENS)

    slot = tl.arange(0, SLOTS)
    end = tl.load(ends + slot, slot < end_count, 0)
    of_ends = tl.load(logits + end, narrowed(slot < end_count, mask, flags + end), -INFINITY)
    of_ends = score_of(of_ends.to(tl.float32), peak, total, normalises)
    place = first + count + slot
    store_ends(
        top_scores + place, top_tokens + place, end, slot < end_count, of_ends, total != total
    )

    best = tl.full((), -INFINITY, tl.float32)
    for start in span(0, vocabulary, TOKENS):
        token = start + tl.arange(0, TOKENS)
        x = tl.load(logits + token, narrowed(token < vocabulary, mask, flags + token), -INFINITY)
        x = without_nan(score_of(x.to(tl.float32), peak, total, normalises))
        x = without_ends(x, token, ends, tl.where(step < min_length, end_count, 0))
        tl.store(scores + token, x, token < vocabulary)
        best = tl.maximum(best, tl.max(x))
    tl.debug_barrier()

    row, cut = (scores, vocabulary, best, scale, unit), tl.full((), _LAST_KEY, tl.int64)
    if top_k > 0:
        cut = _least_cut(row, cut, top_k.to(tl.float64), True, TOKENS)
    if as_float64(top_p) < 1:
        wanted = _measure(row, cut, False, TOKENS)[0].to(tl.float64) * as_float64(top_p)
        cut = _least_cut(row, cut, wanted, False, TOKENS)
    whole = _measure(row, cut, False, TOKENS)[0]

    for draw in span(0, count):
        share = _uniform(tl.load(seeds + sentence), step, beam * count + draw)
        left = tl.minimum((share * whole.to(tl.float64)).to(tl.int64), whole - 1)
        drawn = tl.zeros((), tl.int32)
        for start in span(0, vocabulary, TOKENS):
            key, weight = _weighed(row, start, TOKENS)
            weight = tl.where(key <= cut, weight, 0)
            drawn += tl.sum((tl.cumsum(weight, 0) <= left).to(tl.int32))
            left -= tl.sum(weight)
        drawn = tl.minimum(drawn, vocabulary - 1)
        tl.store(top_scores + first + draw, tl.load(scores + drawn))
        tl.store(top_tokens + first + draw, drawn)
