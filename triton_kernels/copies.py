"""Kernels that copy, and do one thing more on the way."""

import triton.language as tl

from attnfast.triton_kernels.functions import aligned
from attnfast.triton_kernels.primitives import kernel


@kernel
def embed(
    table: tl.tensor,
    picks: tl.tensor,
    picked: tl.tensor,
    table_row: tl.int64,
    table_rows: tl.int64,
    width: tl.int32,
    factor: tl.float32,
    COLUMNS: tl.constexpr,
) -> None:
    """Rows of a table, times a factor. A pick beyond the table gets zeros."""
    blocks = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    pick = tl.load(picks + row)
    inside = column < tl.where(pick < table_rows, width, 0)
    x = tl.load(table + pick * table_row + column, inside, 0.0)
    tl.store(picked + row * width + column, x.to(tl.float32) * factor, column < width)


@kernel
def refresh(
    source: tl.tensor,
    copy: tl.tensor,
    stale: tl.tensor,
    length: tl.int64,
    ALIGN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Give the copy the source's bits, and set the flag `stale` if it had others."""
    at = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside = at < aligned(length, ALIGN)
    new, old = tl.load(source + at, inside, 0), tl.load(copy + at, inside, 0)
    if new.dtype.is_floating():
        BITS: tl.constexpr = tl.core.get_int_dtype(new.dtype.primitive_bitwidth, True)
        differs = new.to(BITS, bitcast=True) != old.to(BITS, bitcast=True)
    else:
        differs = new != old
    if tl.max(differs.to(tl.int32)) != 0:
        tl.store(copy + at, new, inside)
        tl.atomic_xchg(stale, 1, sem="relaxed")
