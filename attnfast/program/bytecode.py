"""Kernel calls as bytes, which csrc/cpu/program/reader.h reads.

A call is its kernel's name, its function's, a slope, and a count of operands. An operand is its
name, a buffer and a rank, followed by the places of its offset, shape and strides in the table of
sizes. Names take 24 bytes, and numbers 8.
"""

import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from attnfast.program.kernel_calls import KernelCall
from attnfast.program.sizes import SizeTable


class Segment(NamedTuple):
    """Calls that follow one another with no torch between them."""

    code: bytes
    buffers: tuple[Hashable, ...]  # in the order in which the code numbers them


def encode(
    calls: Sequence[KernelCall], table: SizeTable, buffers: dict[Hashable, int] | None = None
) -> Segment:
    """`buffers` has the numbers of those that other code uses too, and gets any that are new."""
    code, buffers = [], {} if buffers is None else buffers
    for kernel, operands, function, slope in calls:
        names = kernel.encode(), function.encode()
        code.append(struct.pack("24s24sdq", *names, slope, len(operands)))
        for name, x in operands.items():
            places = map(table.place_of, (x.offset, *x.shape, *x.strides))
            numbers = buffers.setdefault(x.buffer, len(buffers)), len(x.shape), *places
            code.append(struct.pack(f"24s{len(numbers)}q", name.encode(), *numbers))
    return Segment(b"".join(code), tuple(buffers))
