"""Gradients. One program owns each output element and sums in a fixed order: no atomics."""

import triton
import triton.language as tl

from attnfast.triton_kernels.functions import (
    FACTORED_FLOOR,
    FACTORED_LIMIT,
    SMALLEST_GRADIENT,
    activate,
    aligned,
    chain_rule,
    exp_twice,
    magnitude,
    place,
    present,
    product,
)
from attnfast.triton_kernels.primitives import kernel, reciprocal, span


@kernel
def weights_backward(
    value: tl.tensor,
    grad_context: tl.tensor,
    weights: tl.tensor,
    dropout: tl.tensor,
    grad_weights: tl.tensor,
    gradient: tl.tensor,
    value_batch: tl.int64,
    value_row: tl.int64,
    context_batch: tl.int64,
    context_row: tl.int64,
    queries: tl.int32,
    keys: tl.int32,
    value_width: tl.int32,
    ALIGN: tl.constexpr,
    QUERIES: tl.constexpr,
    UNITS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The whole gradient of the weights, (B, n, m), and 0 where a weight is 0."""
    batch, query_tile, key_tile = place(tl.cdiv(keys, KEYS), tl.cdiv(queries, QUERIES))
    value_width = aligned(value_width, ALIGN)
    i = query_tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    j = key_tile * KEYS + tl.arange(0, KEYS)[None, :]
    cell, inside = (batch * queries + i) * keys + j, (i < queries) & (j < keys)
    attended = tl.load(weights + cell, inside, 0.0) != 0
    is_key = tl.max(attended.to(tl.int32), 0)[None, :] != 0

    value += aligned(batch * value_batch + j * value_row, ALIGN)
    grad_context += aligned(batch * context_batch + i * context_row, ALIGN)
    total = tl.zeros((QUERIES, KEYS), tl.float32)
    for start in span(0, tl.where(tl.max(is_key.to(tl.int32)) != 0, value_width, 0), UNITS):
        unit = start + tl.arange(0, UNITS)
        across, down = unit[None, :], unit[:, None]
        incoming = tl.load(grad_context + across, (i < queries) & (across < value_width), 0.0)
        total += product(incoming, tl.load(value + down, is_key & (down < value_width), 0.0))
    if present(dropout):
        total *= tl.load(dropout + cell, inside, 0.0)
    if present(grad_weights):
        total += tl.load(grad_weights + cell, inside, 0.0)
    tl.store(gradient + cell, tl.where(attended, total, 0.0), inside)


@kernel
def softmax_backward(
    weights: tl.tensor,
    gradient: tl.tensor,
    rows: tl.int64,
    keys: tl.int32,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Turn the gradient of the weights into that of the scores, in place."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    terms = tl.zeros((ROWS, KEYS), tl.float64)  # in float32, a million would lose digits
    for start in span(0, keys, KEYS):
        j = start + tl.arange(0, KEYS)[None, :]
        cell, inside = row * keys + j, (row < rows) & (j < keys)
        terms += tl.load(weights + cell, inside, 0.0) * tl.load(gradient + cell, inside, 0.0)
    mean = tl.sum(terms.to(tl.float32), 1)[:, None]
    # No thread may overwrite what another has yet to read.
    tl.debug_barrier()
    for start in span(0, keys, KEYS):
        j = start + tl.arange(0, KEYS)[None, :]
        cell, inside = row * keys + j, (row < rows) & (j < keys)
        share = tl.load(weights + cell, inside, 0.0)
        centred = tl.load(gradient + cell, inside, 0.0) - mean
        tl.store(gradient + cell, tl.where(share == 0, 0.0, share * centred), inside)


@triton.jit
def _largest(
    other: tl.tensor, other_row: tl.tensor, first: tl.tensor, last: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """For the range guard: the largest magnitude in these rows."""
    ROWS: tl.constexpr = 16
    largest = tl.zeros((1, ROWS, inside.shape[2]), tl.float32)
    for start in span(first, last, ROWS):
        j = start + tl.arange(0, ROWS)[None, :, None]
        rows = tl.load(other + j * other_row, (j < last) & inside, 0.0)
        largest = tl.maximum(largest, magnitude(rows.to(tl.float32)))
    return tl.max(largest)


@kernel
def activation_backward(
    own: tl.tensor,
    other: tl.tensor,
    score_vector: tl.tensor,
    bias: tl.tensor,
    grad_scores: tl.tensor,
    grad_own: tl.tensor,
    grad_score_vector: tl.tensor,
    grad_bias: tl.tensor,
    own_batch: tl.int64,
    own_row: tl.int64,
    other_batch: tl.int64,
    other_row: tl.int64,
    vector_batch: tl.int64,
    bias_batch: tl.int64,
    bias_own: tl.int64,
    bias_other: tl.int64,
    scores_own: tl.int64,
    scores_other: tl.int64,
    owns: tl.int32,
    others: tl.int32,
    width: tl.int32,
    slope: tl.float32,
    ACTIVATION: tl.constexpr,
    BIAS: tl.constexpr,
    ALIGN: tl.constexpr,
    OWNS: tl.constexpr,
    OTHERS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """The gradient of the queries or of the keys ("own"), which enter a score alike.

    It recomputes the activation. grad_score_vector (B, tiles, H), if there, gets each tile's part.
    """
    own_tiles = tl.cdiv(owns, OWNS)
    batch, tile, block = place(tl.cdiv(width, UNITS), own_tiles)
    width, other_row = aligned(width, ALIGN), aligned(other_row, ALIGN)
    i = tile * OWNS + tl.arange(0, OWNS)[:, None, None]
    unit = block * UNITS + tl.arange(0, UNITS)[None, None, :]
    is_own, inside = i < owns, unit < width
    own += aligned(batch * own_batch + i * own_row, ALIGN) + unit
    mine = tl.load(own, is_own & inside, 0.0).to(tl.float32)
    w = tl.load(score_vector + aligned(batch * vector_batch, ALIGN) + unit, inside, 0.0)
    other += aligned(batch * other_batch, ALIGN) + unit
    grad_scores += batch * owns * others + i * scores_own

    # The others come in runs. A run without a gradient, as where a mask was, is not read. Each has
    # its own float32 sums, since one sum over a million rows would lose digits.
    RUN: tl.constexpr = 64 if OWNS > 1 else 128
    # For a single row, factoring would save no exponential.
    FACTORS: tl.constexpr = ACTIVATION == "tanh" and OWNS > 1 and not BIAS
    largest_own = tl.max(magnitude(mine))
    limit = tl.full((), FACTORED_LIMIT, tl.float32)
    while limit >= 0:
        own_sum = tl.zeros((OWNS, UNITS), tl.float64)
        vector_sum = tl.zeros((UNITS,), tl.float64)
        squares = tl.zeros((), tl.float32)  # of the gradients that met the factored form
        for first in span(0, others, RUN):
            last = tl.minimum(first + RUN, others)
            run = first + tl.arange(0, RUN)[None, :, None]
            gradients = tl.load(grad_scores + run * scores_other, is_own & (run < last), 0.0)
            if tl.max((gradients != 0).to(tl.int32)) + BIAS != 0:
                own_terms = tl.zeros((OWNS, OTHERS, UNITS), tl.float32)
                vector_terms = tl.zeros((OTHERS, UNITS), tl.float32)
                in_range = False
                if FACTORS:
                    largest = tl.maximum(
                        largest_own, _largest(other, other_row, first, last, inside)
                    )
                    in_range = (largest >= FACTORED_FLOOR) & (largest <= limit)
                if in_range:
                    squares += tl.sum(gradients * gradients)
                    exponential = exp_twice(mine)
                    for start in span(first, last, OTHERS):
                        j = start + tl.arange(0, OTHERS)[None, :, None]
                        theirs = tl.load(other + j * other_row, (j < last) & inside, 0.0)
                        incoming = tl.load(grad_scores + j * scores_other, is_own & (j < last), 0.0)
                        y = exponential * exp_twice(theirs.to(tl.float32))
                        y = 1.0 - 2.0 * reciprocal(y + 1.0)
                        own_terms += incoming * (1.0 - y * y)
                        vector_terms += tl.sum(incoming * y, 0)
                else:
                    for start in span(first, last, OTHERS):
                        j = start + tl.arange(0, OTHERS)[None, :, None]
                        is_pair = is_own & (j < last)
                        incoming = tl.load(grad_scores + j * scores_other, is_pair, 0.0)
                        x = mine + tl.load(other + j * other_row, (j < last) & inside, 0.0)
                        if BIAS:
                            biases = batch * bias_batch + i * bias_own + j * bias_other
                            x += tl.load(
                                bias + aligned(biases, ALIGN) + unit, is_pair & inside, 0.0
                            )
                        # A pair without a gradient may hold NaN.
                        x = tl.where(incoming == 0, 0.0, x)
                        y = activate(x, slope, ACTIVATION)
                        grad_input = chain_rule(incoming, x, y, slope, ACTIVATION)
                        own_terms += grad_input
                        vector_terms += tl.sum(incoming * y, 0)
                        if BIAS:
                            cell = ((batch * owns + i) * others + j) * width + unit
                            tl.store(grad_bias + cell, grad_input * w, is_pair & inside)
                own_sum += tl.sum(own_terms, 1)
                vector_sum += tl.sum(vector_terms, 0)

        part = vector_sum.to(tl.float32)[None, None, :]
        # A few large units cannot speak for the rest, as they may cancel against another tile's.
        least = squares * (SMALLEST_GRADIENT * SMALLEST_GRADIENT)
        surplus = tl.sum(tl.where(inside, tl.minimum(part * part, 4 * least) - least, 0.0))
        # With a limit of 0 nothing is factored, so that turn is the last.
        limit = tl.where(present(grad_score_vector) & (surplus < 0), 0.0, -1.0)
        if limit < 0:
            summed = own_sum.to(tl.float32)[:, None, :]
            tl.store(grad_own + (batch * owns + i) * width + unit, summed * w, is_own & inside)
            if present(grad_score_vector):
                tl.store(
                    grad_score_vector + (batch * own_tiles + tile) * width + unit, part, inside
                )
