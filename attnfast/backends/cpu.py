"""Launcher of the C++ SIMD kernels."""

import ctypes
import os
from typing import Any

import torch
from torch import Tensor

from attnfast.backends.base import Backend, Kernel, Problem, Source, Tensors, unit_stride
from attnfast.backends.native import encode, import_native


class CpuBackend(Backend):
    def __init__(self, module: Any, instruction_set: str, reason: str | None = None) -> None:
        self.module = module
        self.instruction_set = instruction_set
        self._reason = reason

    def unavailable(self) -> str | None:
        return self._reason

    def supports(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"it serves CPU tensors, got {device}"

    def run(self, kernel: Kernel | str, problem: Problem, tensors: Tensors) -> None:
        self.module.run(self.instruction_set, kernel, encode(problem, tensors), tensors)

    def cache_keys(self, source: Source) -> Tensor | None:
        if source.activation != "tanh":
            return None
        key = unit_stride(source.key)
        batch, keys, width = key.shape
        cache = key.new_empty((batch, keys, self.module.cache_width(width)), dtype=torch.float32)
        problem = Problem(batch, 1, keys, width, 0, key.dtype, "tanh", 0.0)
        self.run("cache_keys", problem, {"key": key, "key_cache": cache})
        return cache


def create() -> CpuBackend:
    module = import_native("_cpu")
    if isinstance(module, str):
        return CpuBackend(None, "", module)
    try:
        # Looked up at run time, so that the module needs no link to one version of torch.
        library = ctypes.CDLL(torch._C.__file__)
        functions = library.torch_parallel_for, library.torch_get_num_threads
    except (OSError, AttributeError) as error:
        return CpuBackend(None, "", f"torch's thread pool was not found: {error}")
    module.use_thread_pool(*(ctypes.cast(f, ctypes.c_void_p).value for f in functions))

    supported = module.instruction_sets()
    chosen = os.environ.get("ATTNFAST_CPU_ISA") or supported[-1]
    if chosen not in supported:
        reason = f"ATTNFAST_CPU_ISA is {chosen!r}, but this CPU runs {', '.join(supported)}"
        return CpuBackend(None, "", reason)
    return CpuBackend(module, chosen)
