"""One step of a search's bookkeeping. attnfast/decoding/bookkeeping.py defines it.

A program has one sentence, whose slots fit in one tile. So a sort is a comparison of all pairs.
"""

import triton
import triton.language as tl

from attnfast.triton_kernels.functions import (
    INFINITY,
    NO_TOKEN,
    SLOTS_IN_A_NUMBER,
    as_float64,
    present,
)
from attnfast.triton_kernels.primitives import as_mask, kernel, span


@triton.jit
def _count(flags: tl.tensor, axis: tl.constexpr = None) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), axis)


@triton.jit
def _picked(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    """x[places]"""
    return tl.sum(tl.where(places[:, None] == tl.arange(0, x.shape[0])[None, :], x[None, :], 0), 1)


@triton.jit
def _normalised(total: tl.tensor, length: tl.tensor, penalty: tl.tensor) -> tl.tensor:
    tokens = (length + 1).to(tl.float64)
    return total / tl.where(penalty == 1, tokens, tl.exp(penalty * tl.log(tokens)))


@triton.jit
def _take_best(
    choices: tl.tuple, old: tl.tensor, at_limit: tl.tensor, may_end: tl.tensor, has_ended: tl.tensor
) -> tl.tuple:
    scores, tokens, stepped, count, others, width = choices
    slot, choice = tl.arange(0, old.shape[0]), tl.arange(0, 2 * old.shape[0])[None, :]
    at, is_end = slot[:, None] * count + choice, choice >= others
    inside = (slot < stepped)[:, None] & (choice < count)
    score = tl.load(scores + at, inside, -INFINITY)
    left = old[:, None] + score.to(tl.float64)
    permitted = tl.where(is_end, may_end, ~at_limit)
    left = tl.where(permitted & (left > -INFINITY), left, -INFINITY)
    totals, picked = tl.full(old.shape, -INFINITY, tl.float64), tl.zeros(old.shape, tl.int32)
    for rank in span(0, width):
        top = tl.max(left)
        first = tl.min(tl.where(inside & (left == top), at, stepped * count - 1))
        totals, picked = tl.where(slot == rank, top, totals), tl.where(slot == rank, first, picked)
        left = tl.where(at == first, -INFINITY, left)
    of_ends = tl.max(tl.where(is_end, score, -INFINITY), 1)
    would_go_on = (tl.max(tl.where(is_end, -INFINITY, score), 1) > of_ends).to(tl.int32)
    has_no_end = at_limit & as_mask(tl.max(totals) == -INFINITY) & ~has_ended
    return (
        tl.where(has_no_end, old, totals),
        tl.where(has_no_end, NO_TOKEN, tl.load(tokens + picked)),
        tl.where(has_no_end, slot, picked // count),
        has_no_end | (picked % count >= others),
        has_no_end | (at_limit & (_picked(would_go_on, picked // count) != 0)),
    )


@triton.jit
def _take_samples(choices: tl.tuple, old: tl.tensor, at_limit: tl.tensor) -> tl.tuple:
    scores, tokens, _, count, draws, width = choices
    slot = tl.arange(0, old.shape[0])
    extends, end = tl.where(slot < width, slot // draws, 0), draws + slot[None, :]
    own = extends * count + slot % draws
    score, token = tl.load(scores + own), tl.load(tokens + own)
    drew_end = _count(tl.load(tokens + end, end < count, NO_TOKEN) == token[:, None], 1) > 0
    drew_end &= score > -INFINITY
    is_cut = at_limit & ~drew_end
    of_ends = tl.load(scores + extends[:, None] * count + end, end < count, -INFINITY)
    end_score = tl.max(of_ends, 1)
    best_end = tl.min(tl.where(of_ends == end_score[:, None], end, count - 1), 1)
    has_end = end_score > -INFINITY
    score = tl.where(is_cut, tl.where(has_end, end_score, 0.0), score)
    token = tl.where(is_cut, tl.load(tokens + best_end, has_end, NO_TOKEN), token)
    return _picked(old, extends) + score.to(tl.float64), token, extends, drew_end | is_cut, is_cut


@triton.jit
def _insert(array: tl.tensor, old: tl.tensor, new: tl.tensor, places: tl.tuple) -> None:
    tl.store(array + places[0], old, places[1])
    tl.store(array + places[2], new, places[3])


@triton.jit
def _move(
    source: tl.tensor, target: tl.tensor, words: tl.tensor, rows: tl.tuple, WORDS: tl.constexpr
) -> None:
    origin, row, is_slot = rows
    for start in span(0, words, WORDS):
        word = start + tl.arange(0, WORDS)[None, :]
        inside = is_slot[:, None] & (word < words)
        moved = tl.load(source + origin[:, None] * words + word, inside)
        tl.store(target + row[:, None] * words + word, moved, inside)


@kernel
def advance(
    choice_scores: tl.tensor,
    choice_tokens: tl.tensor,
    limits: tl.tensor,
    widths: tl.tensor,
    step_counters: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    origins: tl.tensor,
    moves: tl.tensor,
    best_scores: tl.tensor,
    best_totals: tl.tensor,
    best_places: tl.tensor,
    best_endings: tl.tensor,
    trail: tl.tensor,
    source_0: tl.tensor,
    target_0: tl.tensor,
    source_1: tl.tensor,
    target_1: tl.tensor,
    source_2: tl.tensor,
    target_2: tl.tensor,
    source_3: tl.tensor,
    target_3: tl.tensor,
    slots_row: tl.int64,
    length_penalty: tl.int64,
    words_0: tl.int32,
    words_1: tl.int32,
    words_2: tl.int32,
    words_3: tl.int32,
    width: tl.int32,
    stepped: tl.int32,
    count: tl.int32,
    end_count: tl.int32,
    n_best: tl.int32,
    room: tl.int32,
    min_length: tl.int32,
    log_softmax: tl.int32,
    SAMPLES: tl.constexpr,
    SLOTS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """It also gives each target the rows of its source that the new beams go on from.

    A trail (room, 2, B, W) gets the moves and the totals' bits, at the step modulo its room.
    """
    sentence, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    own, is_slot = sentence * slots_row + slot, slot < width
    best, is_best = sentence * n_best, slot < n_best
    step, limit = tl.load(step_counters + sentence), tl.load(limits + sentence)
    living, old = tl.load(widths + sentence), tl.load(totals + own, is_slot, -INFINITY)
    last_token = tl.load(tokens + sentence * slots_row)
    old_scores = tl.load(best_scores + best + slot, is_best, -INFINITY)
    old_totals = tl.load(best_totals + best + slot, is_best)
    old_places = tl.load(best_places + best + slot, is_best)
    old_endings = tl.load(best_endings + best + slot, is_best)

    first = sentence * stepped * count
    last = tl.load(choice_scores + first + slot * count + count - 1, slot < stepped, 0.0)
    has_nan = as_mask(_count((old > -INFINITY) & (last != last)) > 0)
    at_limit, may_end = as_mask(step >= limit), as_mask(step >= min_length)
    choices = choice_scores + first, choice_tokens + first, stepped, count, count - end_count, width
    if SAMPLES:
        total, token, extends, is_end, is_cut = _take_samples(choices, old, at_limit)
    else:
        has_ended = as_mask(_count(old_scores != -INFINITY) > 0)
        total, token, extends, is_end, is_cut = _take_best(
            choices, old, at_limit, may_end, has_ended
        )
    exists = is_slot & (slot < living) & (total > -INFINITY)
    ended, alive = exists & is_end, exists & ~is_end

    penalty, is_earlier = as_float64(length_penalty), slot[None, :] < slot[:, None]
    score = tl.where(ended, _normalised(total, step, penalty), -INFINITY)
    old_rank = slot + _count(score[None, :] > old_scores[:, None], 1)
    is_ahead = (score[None, :] > score[:, None]) | ((score[None, :] == score[:, None]) & is_earlier)
    rank = _count(is_ahead, 1) + _count(old_scores[None, :] >= score[:, None], 1)
    worst = tl.maximum(
        tl.max(tl.where(old_rank == n_best - 1, old_scores, -INFINITY)),
        tl.max(tl.where(rank == n_best - 1, score, -INFINITY)),
    )

    # The living move up to the first slots, in their order.
    is_next = alive[None, :] & (_count(alive[None, :] & is_earlier, 1)[None, :] == slot[:, None])
    order, survivors = tl.sum(tl.where(is_next, slot[None, :], 0), 1), _count(alive)
    new_totals = tl.where(slot < survivors, _picked(total, order), -INFINITY)
    upper_bound = _normalised(tl.max(tl.where(slot == 0, new_totals, -INFINITY)), limit, penalty)
    goes_on = as_mask((survivors > 0) & ((log_softmax == 0) | (upper_bound > worst))) & ~has_nan
    is_taken = goes_on & (slot < survivors)
    new_totals = tl.where(is_taken, new_totals, -INFINITY)
    new_tokens = _picked(token, order)
    filler = tl.where(goes_on, tl.sum(tl.where(slot == 0, new_tokens, 0)), last_token)
    new_tokens = tl.where(is_taken, new_tokens, filler)
    new_slots = tl.where(is_taken, _picked(extends, order), 0)
    origin, move = sentence * stepped + new_slots, new_tokens * SLOTS_IN_A_NUMBER + new_slots

    tl.debug_barrier()  # every thread has loaded what is now overwritten
    places = best + old_rank, old_rank < n_best, best + rank, ended & (rank < n_best)
    old_scores = tl.where(has_nan & (old_rank == 0), float("nan"), old_scores)
    _insert(best_scores, old_scores, tl.where(has_nan & (rank == 0), float("nan"), score), places)
    _insert(best_totals, old_totals, total, places)
    _insert(best_places, old_places, step * SLOTS_IN_A_NUMBER + extends, places)
    _insert(best_endings, old_endings, token * 2 + is_cut.to(tl.int64), places)
    tl.store(widths + sentence, tl.where(goes_on, living - _count(ended), 0))
    tl.store(step_counters + sentence, step + 1)
    tl.store(totals + own, new_totals, is_slot)
    tl.store(tokens + own, new_tokens, is_slot)
    tl.store(origins + own, origin, is_slot)
    tl.store(moves + own, move, is_slot)

    row, all_rows = sentence * width + slot, tl.num_programs(0).to(tl.int64) * width
    noted, is_noted = trail + step % room * 2 * all_rows + row, is_slot & as_mask(present(trail))
    tl.store(noted, move, is_noted)
    tl.store(noted + all_rows, new_totals.to(tl.int64, bitcast=True), is_noted)
    _move(source_0, target_0, words_0, (origin, row, is_slot), WORDS)
    _move(source_1, target_1, words_1, (origin, row, is_slot), WORDS)
    _move(source_2, target_2, words_2, (origin, row, is_slot), WORDS)
    _move(source_3, target_3, words_3, (origin, row, is_slot), WORDS)
