"""Launcher of the CUDA C++ kernels."""

from typing import Any

import torch
from torch import Tensor

from attnfast.backends.base import Backend, Kernel, Problem
from attnfast.core import torch_internals
from attnfast.core.operands import Tensors
from attnfast.support.native import import_native

OLDEST_CHIP = (7, 5)
# Rows are split up to this many blocks for each, which is as many as it runs at once.
BLOCKS_PER_MULTIPROCESSOR = 2


class CudaBackend(Backend):
    kernels = ("scores", "attend", "scores_backward", "attend_backward")
    activations = ("tanh", "relu", "leaky_relu")
    optional_operands = ("live", "mask", "dropout", "key_bias", "key_features", "key_projection")

    def __init__(self, module: Any, reason: str | None = None) -> None:
        self.module = module
        self._reason = reason
        self.blocks_per_multiprocessor = BLOCKS_PER_MULTIPROCESSOR
        self._multiprocessors: dict[int, int] = {}

    def unavailable(self) -> str | None:
        return self._reason

    def supports(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"it serves CUDA tensors, got {device}"
        index = torch.cuda.current_device() if device.index is None else device.index
        if reason := _chip_refusal(index):
            return reason
        try:
            with torch.cuda.device(index):
                self.module.check_kernels_load(index)
        except RuntimeError as error:
            return str(error)
        return None

    def run(self, kernel: Kernel, problem: Problem, tensors: Tensors) -> None:
        query = tensors["query"]
        index = query.get_device()
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self.run(kernel, problem, tensors)
        if index not in self._multiprocessors:
            properties = torch.cuda.get_device_properties(index)
            self._multiprocessors[index] = properties.multi_processor_count

        def allocate(floats: int) -> Tensor:
            return query.new_empty(floats, dtype=torch.float32)

        place = index, torch_internals.current_cuda_stream(index), self._multiprocessors[index]
        self.module.run(kernel, problem, tensors, allocate, *place, self.blocks_per_multiprocessor)


def _chip_refusal(index: int) -> str | None:
    chip = torch.cuda.get_device_properties(index)
    if (chip.major, chip.minor) >= OLDEST_CHIP:
        return None
    return f"it needs sm_75 or newer, but cuda:{index} ({chip.name}) is sm_{chip.major}{chip.minor}"


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _machine_refusal(module: Any) -> str | None:
    driver, runtime = module.driver_version(), module.runtime_version
    if driver == 0:
        return "no NVIDIA driver was found"
    # Within one major release, a driver also runs the machine code of later toolkits.
    if driver // 1000 < runtime // 1000:
        return (
            f"the driver runs CUDA {_release(driver)}, but attnfast was built with CUDA "
            f"{_release(runtime)}; update the driver, or reinstall attnfast with an older nvcc"
        )
    if not torch.cuda.is_available():
        return "torch sees no CUDA device" if torch.version.cuda else "torch was built without CUDA"
    refusals = [_chip_refusal(index) for index in range(torch.cuda.device_count())]
    return None if None in refusals else "; ".join(map(str, refusals))


def create() -> CudaBackend:
    if torch.version.hip:
        return CudaBackend(None, "it needs an NVIDIA GPU, but torch was built for ROCm")
    module = import_native("_cuda")
    if isinstance(module, str):
        return CudaBackend(None, module)
    return CudaBackend(module, _machine_refusal(module))
