"""Products and recurrent cells, which read the parts of their input where those lie.

Each reads its weight once for a tile of rows, and applies its activation before it stores.
"""

import triton
import triton.language as tl

from attnfast.triton_kernels.functions import activate, aligned, present
from attnfast.triton_kernels.primitives import as_mask, dot, kernel, reciprocal, span


@triton.jit
def product_of(
    parts: tl.tuple,
    row: tl.tensor,
    is_row: tl.tensor,
    weights: tl.tensor,
    is_output: tl.tensor,
    ALIGN: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """(rows, outputs), from pointers to a weight's rows and (pointer, stride, width) of parts."""
    if row.shape[0] >= 16:
        total = tl.zeros((row.shape[0], weights.shape[0]), tl.float32)
    else:
        total = tl.zeros((row.shape[0], weights.shape[0], DEPTH), tl.float32)
    for at in tl.static_range(len(parts)):
        rows = parts[at][0] + aligned(row * parts[at][1], ALIGN)
        width = aligned(parts[at][2], ALIGN)
        for start in span(0, width, DEPTH, num_stages=STAGES):
            k = start + tl.arange(0, DEPTH)
            if row.shape[0] >= 16:
                x = tl.load(rows[:, None] + k[None, :], is_row[:, None] & (k < width)[None, :], 0.0)
                inside = is_output[None, :] & (k < width)[:, None]
                total += dot(x, tl.load(weights[None, :] + k[:, None], inside, 0.0))
            else:
                k = k[None, None, :]
                x = tl.load(rows[:, None, None] + k, is_row[:, None, None] & (k < width), 0.0)
                w = tl.load(weights[None, :, None] + k, is_output[None, :, None] & (k < width), 0.0)
                total += x.to(tl.float32) * w.to(tl.float32)
        weights += width
    return total if row.shape[0] >= 16 else tl.sum(total, 2)


@triton.jit
def bias_of(bias: tl.tensor, output: tl.tensor, is_output: tl.tensor) -> tl.tensor:
    return tl.load(bias + output, is_output & as_mask(present(bias)), 0.0).to(tl.float32)[None, :]


@triton.jit
def _place(
    rows: tl.tensor, units: tl.tensor, GROUPS: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr
) -> tl.tuple:
    """This program's rows and units, and those units' outputs in each group, such as a gate."""
    blocks = tl.cdiv(units, UNITS)
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first, own = (tl.program_id(0) % blocks).to(tl.int64) * UNITS, tl.arange(0, GROUPS * UNITS)
    output, is_output = own // UNITS * units + first + own % UNITS, first + own % UNITS < units
    return row, row < rows, first + tl.arange(0, UNITS), output, is_output


@triton.jit
def _group(tile: tl.tensor, at: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    grouped = tl.reshape(tile, (tile.shape[0], GROUPS, tile.shape[1] // GROUPS))
    return tl.sum(tl.where(tl.arange(0, GROUPS)[None, :, None] == at, grouped, 0.0), 1)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + tl.exp(-x))


@kernel
def linear(
    input: tl.tensor,
    input_2: tl.tensor,
    input_3: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    stale: tl.tensor,
    input_row: tl.int64,
    input_2_row: tl.int64,
    input_3_row: tl.int64,
    weight_row: tl.int64,
    output_row: tl.int64,
    input_width: tl.int32,
    input_2_width: tl.int32,
    input_3_width: tl.int32,
    rows: tl.int64,
    units: tl.int32,
    ACTIVATION: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """If there is a flag `stale`, and it is 0, the output is left as it is."""
    GROUPS: tl.constexpr = 2 if ACTIVATION == "maxout" else 1
    row, is_row, unit, own, is_own = _place(rows, units, GROUPS, ROWS, OUTPUTS // GROUPS)
    if tl.load(stale, as_mask(present(stale)), 1) != 0:
        parts = (
            (input, input_row, input_width),
            (input_2, input_2_row, input_2_width),
            (input_3, input_3_row, input_3_width),
        )
        weights = weight + aligned(own * weight_row, ALIGN)
        x = product_of(parts, row, is_row, weights, is_own, ALIGN, DEPTH, STAGES)
        x += bias_of(bias, own, is_own)
        if ACTIVATION == "maxout":
            x = tl.maximum(_group(x, 0, 2), _group(x, 1, 2), propagate_nan=tl.PropagateNan.ALL)
        elif ACTIVATION == "sigmoid":
            x = _sigmoid(x)
        elif ACTIVATION != "":
            x = activate(x, 0.0, ACTIVATION)
        inside = is_row[:, None] & (unit < units)[None, :]
        tl.store(output + row[:, None] * output_row + unit[None, :], x, inside)


@kernel
def cell(
    input: tl.tensor,
    input_2: tl.tensor,
    input_3: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    cell: tl.tensor,
    new_hidden: tl.tensor,
    new_cell: tl.tensor,
    input_row: tl.int64,
    input_2_row: tl.int64,
    input_3_row: tl.int64,
    weight_row: tl.int64,
    hidden_row: tl.int64,
    hidden_weight_row: tl.int64,
    cell_row: tl.int64,
    new_hidden_row: tl.int64,
    new_cell_row: tl.int64,
    input_width: tl.int32,
    input_2_width: tl.int32,
    input_3_width: tl.int32,
    rows: tl.int64,
    units: tl.int32,
    GATES: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """A step of torch's GRU, which has 3 gates, or of its LSTM, which has 4."""
    row, is_row, unit, own, is_own = _place(rows, units, 4, ROWS, OUTPUTS // 4)
    is_own &= own < GATES * units
    parts = (
        (input, input_row, input_width),
        (input_2, input_2_row, input_2_width),
        (input_3, input_3_row, input_3_width),
    )
    weights = weight + aligned(own * weight_row, ALIGN)
    x = product_of(parts, row, is_row, weights, is_own, ALIGN, DEPTH, STAGES)
    x += bias_of(bias, own, is_own)
    state = ((hidden, hidden_row, units),)
    weights = hidden_weight + aligned(own * hidden_weight_row, ALIGN)
    h = product_of(state, row, is_row, weights, is_own, ALIGN, DEPTH, STAGES)
    h += bias_of(hidden_bias, own, is_own)

    gates = _sigmoid(x + h)
    inside, row, unit = is_row[:, None] & (unit < units)[None, :], row[:, None], unit[None, :]
    if GATES == 3:
        fresh = activate(_group(x, 2, 4) + _group(gates, 0, 4) * _group(h, 2, 4), 0.0, "tanh")
        old = tl.load(hidden + row * hidden_row + unit, inside, 0.0).to(tl.float32)
        new = fresh + _group(gates, 1, 4) * (old - fresh)
    else:
        fresh = activate(_group(x + h, 2, 4), 0.0, "tanh")
        old = tl.load(cell + row * cell_row + unit, inside, 0.0).to(tl.float32)
        kept = _group(gates, 1, 4) * old + _group(gates, 0, 4) * fresh
        tl.store(new_cell + row * new_cell_row + unit, kept, inside)
        new = _group(gates, 3, 4) * activate(kept, 0.0, "tanh")
    tl.store(new_hidden + row * new_hidden_row + unit, new, inside)
