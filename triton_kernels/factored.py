"""Scores of many queries, with the exponentials taken out of the inner loop.

    tanh(q + k) = 1 - 2 / d,  where d = 1 + exp(2q) exp(2k)
    w0 / d0 + w1 / d1 = (w0 d1 + w1 d0) / (d0 d1)

`factor` writes a record for each tile of queries or keys and each chunk of H. `factored_scores`
sums outer products of their columns in registers.
"""

import triton
import triton.language as tl

from attnfast.triton_kernels import tiles
from attnfast.triton_kernels.functions import (
    FACTORED_FLOOR,
    INFINITY,
    PAIRED_LIMIT,
    SMALLEST_SCORE,
    VECTOR_LIMIT,
    activate,
    aligned,
    exp_twice,
    magnitude,
    narrowed,
    place,
)
from attnfast.triton_kernels.primitives import kernel, reciprocal, span

# A thread holds SIDE x SIDE scores, and LANES x LANES threads hold the tile. GROUPS such sets of
# threads share a chunk, and take UNITS of it each.
ROWS = tl.constexpr(tiles.FACTOR.rows)
CHUNK = tl.constexpr(tiles.FACTOR.columns)
SIDE = tl.constexpr(4)
LANES = ROWS // SIDE
GROUPS = tl.constexpr(tiles.MANY.threads) // (LANES * LANES)
UNITS = CHUNK // GROUPS

# Where each part of a record starts, in floats. First comes a plane (CHUNK, ROWS): for tanh the
# exponentials, and otherwise the inputs themselves.
VECTOR = CHUNK * ROWS
VECTOR_SUMS = VECTOR + CHUNK  # one for each group
LARGEST = VECTOR_SUMS + GROUPS  # the largest magnitude, for the range guard
VECTOR_SQUARES = LARGEST + 1
RECORD = VECTOR + 2 * CHUNK


@kernel
def factor(
    query: tl.tensor,
    key: tl.tensor,
    score_vector: tl.tensor,
    live: tl.tensor,
    records: tl.tensor,
    query_batch: tl.int64,
    query_row: tl.int64,
    key_batch: tl.int64,
    key_row: tl.int64,
    vector_batch: tl.int64,
    live_batch: tl.int64,
    queries: tl.int32,
    keys: tl.int32,
    width: tl.int32,
    ACTIVATION: tl.constexpr,
    ALIGN: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Fill records (B, tiles of queries and then of keys, chunks, RECORD), padded with zeros."""
    chunks, query_tiles = tl.cdiv(width, CHUNK), tl.cdiv(queries, ROWS)
    all_tiles = query_tiles + tl.cdiv(keys, ROWS)
    batch, tile, block = place(tl.cdiv(chunks, CHUNKS), all_tiles)
    row, within = tl.arange(0, ROWS), tl.arange(0, CHUNK)
    chunk = block * CHUNKS + tl.arange(0, CHUNKS)
    unit = chunk[:, None] * CHUNK + within
    inside = unit < aligned(width, ALIGN)
    if tile < query_tiles:
        i = tile * ROWS + row
        query_rows = query + aligned(batch * query_batch + i * query_row, ALIGN)
        x = tl.load(query_rows + unit[:, :, None], (i < queries) & inside[:, :, None], 0.0)
    else:
        j = (tile - query_tiles) * ROWS + row
        is_key = narrowed(j < keys, live, batch * live_batch + j)
        key_rows = key + aligned(batch * key_batch + j * key_row, ALIGN)
        x = tl.load(key_rows + unit[:, :, None], is_key & inside[:, :, None], 0.0)
    x = x.to(tl.float32)
    w = tl.load(score_vector + batch * vector_batch + unit, inside, 0.0)

    record = records + ((batch * all_tiles + tile) * chunks + chunk) * RECORD
    exists = chunk < chunks
    plane = record[:, None, None] + within[:, None] * ROWS + row
    tl.store(plane, exp_twice(x) if ACTIVATION == "tanh" else x, exists[:, None, None])
    tl.store(record[:, None] + VECTOR + within, w, exists[:, None])
    if ACTIVATION == "tanh":
        sums = tl.sum(tl.reshape(w, (CHUNKS, GROUPS, UNITS)), 2)
        tl.store(record[:, None] + VECTOR_SUMS + tl.arange(0, GROUPS), sums, exists[:, None])
        largest = tl.where(tl.abs(w) <= VECTOR_LIMIT, tl.max(magnitude(x), 2), INFINITY)
        tl.store(record + LARGEST, tl.max(largest, 1), exists)
        tl.store(record + VECTOR_SQUARES, tl.sum(w * w, 1), exists)


@triton.jit
def _largest(query_record: tl.tensor, key_record: tl.tensor, exists: tl.tensor) -> tl.tensor:
    of_queries = tl.load(query_record + LARGEST, exists, 0.0)
    return tl.maximum(of_queries, tl.load(key_record + LARGEST, exists, 0.0))


@triton.jit
def _paired_chunk(
    query: tl.tensor, key: tl.tensor, score_vector: tl.tensor, start: tl.tensor
) -> tl.tensor:
    """start + the sum of w / d over a group's units."""
    total = start
    for unit in tl.static_range(0, UNITS, 2):
        d0 = tl.load(query + unit * ROWS) * tl.load(key + unit * ROWS) + 1.0
        d1 = tl.load(query + (unit + 1) * ROWS) * tl.load(key + (unit + 1) * ROWS) + 1.0
        numerator = tl.load(score_vector + unit) * d1 + tl.load(score_vector + (unit + 1)) * d0
        total = tl.fma(numerator, reciprocal(d0 * d1), total)
    return total


@triton.jit
def _direct_chunk(
    query: tl.tensor,
    key: tl.tensor,
    score_vector: tl.tensor,
    slope: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((SIDE, SIDE, query.shape[2]), tl.float32)
    for unit in range(UNITS):
        x = tl.load(query + unit * ROWS) + tl.load(key + unit * ROWS)
        total += tl.load(score_vector + unit) * activate(x, slope, ACTIVATION)
    return total


@triton.jit
def _unit_of(
    rows: tl.tuple, first_row: tl.tensor, side: tl.tensor, unit: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """rows has a pointer to a tile's first row in its own tensor, the stride, and the rows left."""
    pointer, stride, count = rows
    x = tl.zeros((side + first_row).shape, tl.float32)
    # A row at a time: loaded at once, they would come in another layout, through shared memory.
    for step in tl.static_range(SIDE):
        row = first_row + step
        own = tl.load(pointer + row * stride + unit, (row < count) & (unit < width), 0.0)
        x = tl.where(side == step, own.to(tl.float32), x)
    return x


@triton.jit
def _own_part() -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A thread's group, its first query and first key, and the steps from those to its others."""
    # Triton spreads the last axis over the threads, which leaves the other two in registers.
    thread, side = tl.arange(0, GROUPS * LANES * LANES)[None, None, :], tl.arange(0, SIDE)
    i, j = thread // LANES % LANES * SIDE, thread % LANES * SIDE
    return thread // (LANES * LANES), i, j, side[:, None, None], side[None, :, None]


@triton.jit
def _joined(total: tl.tensor) -> tl.tensor:
    by_lane = tl.sum(tl.reshape(total, (SIDE, SIDE, GROUPS, LANES, LANES)), 2)
    return tl.reshape(tl.permute(by_lane, (2, 0, 3, 1)), (ROWS, ROWS))


@triton.jit
def _in_range(largest: tl.tensor) -> tl.tensor:
    return (largest >= FACTORED_FLOOR) & (largest <= PAIRED_LIMIT)


@triton.jit
def _from_records(
    query_record: tl.tensor,
    key_record: tl.tensor,
    chunks: tl.tensor,
    slope: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sums over the chunks in range, their sum of w^2, and how many chunks that leaves."""
    group, i, j, down, across = _own_part()
    query_offset, key_offset = (
        group * (UNITS * ROWS) + i + down,
        group * (UNITS * ROWS) + j + across,
    )
    total = tl.zeros((SIDE, SIDE, GROUPS * LANES * LANES), tl.float32)
    vector_squares, left = tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    if ACTIVATION == "tanh":
        largest = _largest(query_record, key_record, True)
    for chunk in span(0, chunks):
        query, key = query_record + query_offset, key_record + key_offset
        score_vector = query_record + VECTOR + group * UNITS
        if ACTIVATION == "tanh":
            in_range = _in_range(largest)
            # Loaded a turn ahead, so that the branch does not wait for memory.
            largest = _largest(query_record + RECORD, key_record + RECORD, chunk + 1 < chunks)
            if in_range:
                vector_squares += tl.load(query_record + VECTOR_SQUARES)
                # The 1 of 1 - 2 / d is added chunk by chunk: at the end it would cancel digits.
                start = -0.5 * tl.load(query_record + VECTOR_SUMS + group)
                start = tl.broadcast_to(start, total.shape)
                total = tl.fma(_paired_chunk(query, key, score_vector, start), -2.0, total)
            else:
                left += 1
        else:
            total += _direct_chunk(query, key, score_vector, slope, ACTIVATION)
        query_record += RECORD
        key_record += RECORD
    return total, vector_squares, left


@triton.jit
def _from_tensors(
    query_record: tl.tensor,
    key_record: tl.tensor,
    query_rows: tl.tuple,
    key_rows: tl.tuple,
    width: tl.tensor,
    TAKES_ALL: tl.constexpr,
) -> tl.tensor:
    """Direct tanh, for all chunks or those out of range. It is rare, so no record serves it."""
    group, i, j, down, across = _own_part()
    total = tl.zeros((SIDE, SIDE, GROUPS * LANES * LANES), tl.float32)
    for start in span(0, width, CHUNK):
        if (_in_range(_largest(query_record, key_record, True)) == 0) | TAKES_ALL:
            for offset in range(UNITS):
                within = group * UNITS + offset
                x = _unit_of(query_rows, i, down, start + within, width)
                x = x + _unit_of(key_rows, j, across, start + within, width)
                total += tl.load(query_record + VECTOR + within) * activate(x, 0.0, "tanh")
        query_record += RECORD
        key_record += RECORD
    return _joined(total)


@triton.jit
def factored_scores(
    query_record: tl.tensor,
    key_record: tl.tensor,
    query_rows: tl.tuple,
    key_rows: tl.tuple,
    width: tl.tensor,
    slope: tl.tensor,
    allowed: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """The (ROWS, ROWS) scores of two tiles, given the first record and the rows of each."""
    chunks = tl.cdiv(width, CHUNK)
    total, squares, left = _from_records(query_record, key_record, chunks, slope, ACTIVATION)
    scores = _joined(total)
    if ACTIVATION == "tanh":
        if left > 0:
            scores += _from_tensors(query_record, key_record, query_rows, key_rows, width, False)
        least = squares * (SMALLEST_SCORE * SMALLEST_SCORE)
        surplus = tl.sum(tl.where(allowed & (scores == scores), scores * scores - least, 0.0))
        if surplus < 0:
            scores = _from_tensors(query_record, key_record, query_rows, key_rows, width, True)
    return scores
