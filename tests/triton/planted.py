"""Small kernels with a fault each, to show that the checks can fail."""

import triton
import triton.language as tl

from attnfast.triton_kernels.primitives import as_mask


@triton.jit
def copy(source, destination, loads, stores):
    i = tl.arange(0, 16)
    tl.store(destination + i, tl.load(source + i, i < loads, 0.0), i < stores)


@triton.jit
def reverse_twice(data, BARRIER: tl.constexpr):
    i = tl.arange(0, 16)
    tl.store(data + 16 + i, tl.load(data + 15 - i))
    if BARRIER:
        tl.debug_barrier()
    tl.store(data + i, tl.load(data + 31 - i))


@triton.jit
def shift(data, read_step, write_step):
    program = tl.program_id(0)
    tl.store(data + program * write_step, tl.load(data + 1 + program * read_step))


@triton.jit
def fill_if(data, wanted, AS_MASK: tl.constexpr):
    condition = as_mask(wanted > 0) if AS_MASK else wanted > 0
    tl.store(data + tl.arange(0, 16), 1.0, condition)


@triton.jit
def widen(data, size):
    # Triton makes a size of 1 a Python int, which has no `to`. The interpreter does not.
    tl.store(data, size.to(tl.float32))


@triton.jit
def square(data):
    i = tl.arange(0, 16)
    cells = data + i[:, None] * 16 + i
    matrix = tl.load(cells)
    tl.store(cells, tl.dot(matrix, matrix))  # TF32 is the default


def launch(name, programs, *arguments):
    globals()[name][(programs,)](*arguments)
