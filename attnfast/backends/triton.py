"""Launcher of the Triton kernels. Triton is imported only once a call needs it."""

import importlib.util
import os

import numpy as np
import torch

from attnfast.backends.base import Backend, Kernel, Problem
from attnfast.core.operands import Tensors, with_all_axes

OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)


def interpreter_requested() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class TritonBackend(Backend):
    kernels = ("scores", "attend", "scores_backward", "attend_backward")
    activations = ("tanh", "relu", "leaky_relu")
    optional_operands = ("live", "mask", "dropout", "key_bias", "key_features", "key_projection")

    def __init__(self, interpreted: bool) -> None:
        self.interpreted = interpreted

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        if not self.interpreted and not torch.cuda.is_available():
            return "torch sees no GPU (TRITON_INTERPRET=1 runs the kernels slowly on the CPU)"
        return None

    def supports(self, device: torch.device) -> str | None:
        if device.type != "cuda" and not (self.interpreted and device.type == "cpu"):
            return f"it serves CUDA and ROCm tensors, got {device}"
        if not self.interpreted and torch.version.hip is None:
            capability = torch.cuda.get_device_capability(device)
            if capability < OLDEST_CAPABILITY:
                return "Triton needs compute capability 8.0, got {}.{}".format(*capability)
        try:
            return self._start_triton()
        except Exception as error:  # a missing C compiler or Python.h, above all
            return f"Triton did not start ({type(error).__name__}: {error})"

    def _start_triton(self) -> str | None:
        import triton
        import triton.language as tl

        if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
            return f"it needs Triton 3.6 or later, got {triton.__version__}"
        # Triton's own functions and these kernels each read the variable when they are imported.
        modes = {not isinstance(tl.sum, triton.JITFunction), bool(triton.knobs.runtime.interpret)}
        if modes != {self.interpreted}:
            return "TRITON_INTERPRET changed while Python ran; set it before Python starts"
        if not self.interpreted:
            triton.runtime.driver.active.get_current_target()
        return None

    def run(self, kernel: Kernel, problem: Problem, tensors: Tensors) -> None:
        if not self.interpreted:
            # Triton launches on the current device, in its current stream.
            with torch.cuda.device(tensors["query"].get_device()):
                launch(kernel, problem, tensors)
        elif problem.dtype == torch.bfloat16:
            raise RuntimeError(
                "Triton's interpreter computes bfloat16 wrongly; debug in float32 or float16"
            )
        else:
            # NumPy would warn of the infinities in lanes whose results are discarded.
            with np.errstate(all="ignore"):
                launch(kernel, problem, tensors)


def launch(kernel: Kernel, problem: Problem, tensors: Tensors) -> None:
    from attnfast.triton_kernels.launch import Call

    call = Call(problem[:5], problem.activation, problem.negative_slope, with_all_axes(tensors))
    getattr(call, kernel)()


def create() -> TritonBackend:
    return TritonBackend(interpreter_requested())
