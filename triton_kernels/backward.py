"""Gradients. One program owns each output element and sums in a fixed order: no atomics."""

import triton
import triton.language as tl

from attnfast.triton_kernels.functions import (
    FACTORED_FLOOR,
    FACTORED_LIMIT,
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
    for start in span(0, value_width, UNITS):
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
    terms = tl.zeros((ROWS, KEYS), tl.float32)
    for start in span(0, keys, KEYS):
        j = start + tl.arange(0, KEYS)[None, :]
        cell, inside = row * keys + j, (row < rows) & (j < keys)
        terms += tl.load(weights + cell, inside, 0.0) * tl.load(gradient + cell, inside, 0.0)
    mean = tl.sum(terms, 1)[:, None]
    # No thread may overwrite what another has yet to read.
    tl.debug_barrier()
    for start in span(0, keys, KEYS):
        j = start + tl.arange(0, KEYS)[None, :]
        cell, inside = row * keys + j, (row < rows) & (j < keys)
        share = tl.load(weights + cell, inside, 0.0)
        centred = tl.load(gradient + cell, inside, 0.0) - mean
        tl.store(gradient + cell, tl.where(share == 0, 0.0, share * centred), inside)


@triton.jit
def _can_factor(
    own: tl.tensor, other: tl.tensor, other_row: tl.tensor, others: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """The range guard: this tile against all the rows that it will meet."""
    ROWS: tl.constexpr = 16
    largest = tl.zeros((1, ROWS, own.shape[2]), tl.float32)
    for start in span(0, others, ROWS):
        j = start + tl.arange(0, ROWS)[None, :, None]
        rows = tl.load(other + j * other_row, (j < others) & inside, 0.0)
        largest = tl.maximum(largest, magnitude(rows.to(tl.float32)))
    overall = tl.maximum(tl.max(largest), tl.max(magnitude(own)))
    return (overall >= FACTORED_FLOOR) & (overall <= FACTORED_LIMIT)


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

    own_terms = tl.zeros((OWNS, OTHERS, UNITS), tl.float32)
    vector_terms = tl.zeros((OWNS, OTHERS, UNITS), tl.float32)
    in_range = False
    # For a single row, factoring would save no exponential.
    if ACTIVATION == "tanh" and OWNS > 1 and not BIAS:
        in_range = _can_factor(mine, other, other_row, others, inside)
    if in_range:
        exponential = exp_twice(mine)
        for start in span(0, others, OTHERS):
            j = start + tl.arange(0, OTHERS)[None, :, None]
            theirs = tl.load(other + j * other_row, (j < others) & inside, 0.0).to(tl.float32)
            incoming = tl.load(grad_scores + j * scores_other, is_own & (j < others), 0.0)
            y = 1.0 - 2.0 * reciprocal(exponential * exp_twice(theirs) + 1.0)
            own_terms += incoming * (1.0 - y * y)
            vector_terms += incoming * y
    else:
        for start in span(0, others, OTHERS):
            j = start + tl.arange(0, OTHERS)[None, :, None]
            is_pair = is_own & (j < others)
            incoming = tl.load(grad_scores + j * scores_other, is_pair, 0.0)
            x = mine + tl.load(other + j * other_row, (j < others) & inside, 0.0)
            if BIAS:
                biases = aligned(batch * bias_batch + i * bias_own + j * bias_other, ALIGN)
                x += tl.load(bias + biases + unit, is_pair & inside, 0.0)
            # A pair without a gradient may hold NaN.
            x = tl.where(incoming == 0, 0.0, x)
            y = activate(x, slope, ACTIVATION)
            grad_input = chain_rule(incoming, x, y, slope, ACTIVATION)
            own_terms += grad_input
            vector_terms += incoming * y
            if BIAS:
                pair = (batch * owns + i) * others + j
                tl.store(grad_bias + pair * width + unit, grad_input * w, is_pair & inside)

    summed = tl.sum(own_terms, 1)[:, None, :]
    tl.store(grad_own + (batch * owns + i) * width + unit, summed * w, is_own & inside)
    if present(grad_score_vector):
        part = tl.sum(tl.sum(vector_terms, 0), 0)[None, None, :]
        tl.store(grad_score_vector + (batch * own_tiles + tile) * width + unit, part, inside)
