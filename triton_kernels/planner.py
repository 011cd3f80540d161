"""What the host's sides of all kernels share. Nothing here waits for the device."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from attnfast.triton_kernels.plan import Launch, LaunchPlan, Pointer, Tensors
from attnfast.triton_kernels.primitives import INTERPRETED
from attnfast.triton_kernels.tiles import Tile

_REGISTERS = 65536  # of a multiprocessor


class Chip(NamedTuple):
    is_rocm: bool
    warp_size: int
    multiprocessors: int

    def most_programs(self, threads: int) -> int:
        # ROCm counts a grid's threads in 32 bits.
        return (2**32 - 1) // threads if self.is_rocm else 2**31 - 1

    def options(self, threads: int) -> dict[str, int]:
        # One stage: a load that the compiler moved to an earlier turn could pass a barrier.
        options = {"num_warps": threads // self.warp_size, "num_stages": 1}
        options["enable_fp_fusion"] = True  # multiply and add at once, whatever Triton's default is
        # Left to itself, ptxas spills to fit more programs on a multiprocessor than the two asked.
        return (
            options if self.is_rocm else options | {"maxnreg": min(255, _REGISTERS // 2 // threads)}
        )


@functools.cache
def _chip(driver: Any, _: torch.device) -> Chip:
    target = driver.get_current_target()
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Chip(target.backend == "hip", target.warp_size, properties["multiprocessor_count"])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Planner:
    """Each public method of a subclass adds one kernel's launches to `plan`."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors, device = tensors, next(iter(tensors.values())).device
        self.chip = None if INTERPRETED else _chip(triton.runtime.driver.active, device)
        self.plan = LaunchPlan(device)

    def _launch(self, kernel: Any, tile: Tile, programs: int, /, **arguments: object) -> None:
        options = {}
        if self.chip is not None:
            most, options = self.chip.most_programs(tile.threads), self.chip.options(tile.threads)
            if programs > most:
                raise ValueError(
                    f"this call needs {programs} programs, and a GPU launches at most {most}; "
                    "split the batch"
                )
        self.plan.steps.append(Launch(kernel, programs, arguments, options))

    def _strides(self, name: str, *parameters: str) -> dict[str, int]:
        """The tensor's first strides, under the names of a kernel's parameters."""
        tensor = self.tensors.get(name)
        strides = (0,) * len(parameters) if tensor is None else tensor.stride()
        return dict(zip(parameters, strides, strict=False))

    def _scratch(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Pointer:
        self.plan.scratch[name] = shape, dtype
        return Pointer(name, dtype)
