"""When the CPU's decoding kernels may serve a call. Everywhere else torch's operators do."""

from typing import Any

import torch
from torch import Tensor

from attnfast import backends, heuristics
from attnfast.backends.base import NO_OPTIONS, Backend, Options
from attnfast.core import events
from attnfast.core.operands import DTYPES, Tensors
from attnfast.core.routing import DIRECT, route_of


def are_usable() -> bool:
    # Every small product asks, so this is `backends.for_decoding("cpu")` in fewer steps.
    backend = backends.loaded.get("cpu") or backends.load("cpu")
    return backends.forced.name in (None, "cpu") and backend.unavailable() is None


def is_intel() -> bool:
    """Only where the kernels are usable."""
    return backends.loaded["cpu"].is_intel


def outrun_blas(rows: Tensor, size: int) -> bool:
    """Whether the kernels beat torch on many rows, which they can read, and a weight of this size.

    Torch's float32 BLAS uses AVX-512 only on Intel's CPUs, and elsewhere has half our speed.
    """
    count, backend = rows.numel() // rows.shape[-1], backends.loaded["cpu"]
    return (
        count >= heuristics.FEWEST_ROWS_TO_OUTRUN_BLAS
        and size >= heuristics.SMALLEST_WEIGHT_TO_OUTRUN_BLAS
        and rows.dtype is torch.float32
        and backend.instruction_set.startswith("avx512")
        and not backend.is_intel
    )


def can_read(first: Tensor, *others: Tensor | None) -> bool:
    """Whether these are plain CPU tensors that hold something, in one dtype that kernels have."""
    if route_of(first, *others) is not DIRECT:
        return False
    dtype = first.dtype
    for x in (first, *others):
        if x is not None and not (
            x.dtype is dtype and x.is_cpu and x.layout is torch.strided and not x.is_nested
        ):
            return False
    return dtype in DTYPES and first.numel() > 0 and are_usable()


def launch(
    kernel: str,
    tensors: Tensors,
    options: Options = NO_OPTIONS,
    backend: Backend | None = None,
    **more: Any,
) -> None:
    """A decoding kernel, by default the CPU's. `more` is a product's `function`, or a `factor`."""
    run = (backend or backends.loaded["cpu"]).run_decoding
    if events.is_profiling():
        with events.current.kernel(kernel, tensors):
            run(kernel, options, tensors, **more)
    else:
        run(kernel, options, tensors, **more)


def with_dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()
