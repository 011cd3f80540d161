"""When the CPU's decoding kernels may serve a call. Everywhere else torch's operators do."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfast import backends
from attnfast.core import torch_internals
from attnfast.core.operands import DTYPES, Tensors
from attnfast.core.routing import DIRECT, route_of


class Options(NamedTuple):
    """What a call has besides its tensors, which csrc/cpu/decoding/call.h lists."""

    end: int = 0
    step: int = 0
    min_length: int = 0
    reverse: bool = False
    length_penalty: float = 0.0
    scale: float = 1.0


NO_OPTIONS = Options()


def are_usable() -> bool:
    name = backends.forced.name
    return (name is None or name == "cpu") and backends.load("cpu").unavailable() is None


def can_read(first: Tensor, *others: Tensor | None) -> bool:
    """Whether these are plain CPU tensors that hold something, in one dtype that kernels have."""
    if route_of(first, *others) is not DIRECT or first.dtype not in DTYPES or not are_usable():
        return False
    dtype = first.dtype
    for x in (first, *others):
        if x is not None and not (
            x.dtype is dtype and x.is_cpu and x.layout is torch.strided and not x.is_nested
        ):
            return False
    return first.numel() > 0


def launch(kernel: str, tensors: Tensors, options: Options = NO_OPTIONS) -> None:
    run = backends.loaded["cpu"].run_decoding  # type: ignore[attr-defined]
    if torch_internals.is_profiling():
        with torch.profiler.record_function(f"attnfast {kernel} kernel"):
            run(kernel, options, tensors)
    else:
        run(kernel, options, tensors)


def with_dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()
