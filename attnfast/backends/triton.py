"""Launcher of the Triton kernels. Triton is imported only once a call needs it."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attnfast.backends.base import Backend, Kernel, Options, Problem
from attnfast.core import torch_internals
from attnfast.core.operands import Tensors, with_all_axes
from attnfast.triton_kernels.tiles import PROGRAMS_PER_MULTIPROCESSOR

OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)
_MOST_PLANS = 1024


def interpreter_requested() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class TritonBackend(Backend):
    kernels = ("scores", "attend", "scores_backward", "attend_backward")
    activations = ("tanh", "relu", "leaky_relu")
    optional_operands = ("live", "mask", "dropout", "key_bias", "key_features", "key_projection")
    operations = frozenset(
        [
            "linear",
            "linear_with_next",
            "maxout",
            "cell",
            "embed",
            "refresh",
            "top_tokens",
            "advance",
        ]
    )

    def __init__(self, interpreted: bool) -> None:
        self.interpreted = interpreted
        self.blocks_per_multiprocessor = PROGRAMS_PER_MULTIPROCESSOR
        self._plans: dict[Any, Any] = {}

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
        self._in_stream(self.launch, tensors["query"], kernel, problem, tensors)

    def run_decoding(
        self,
        kernel: str,
        options: Options,
        tensors: Tensors,
        function: str = "",
        factor: float = 1.0,
    ) -> None:
        """The function follows a product, as in a Program's calls, and the factor a lookup."""
        first = next(iter(tensors.values()))
        self._in_stream(self.launch_decoding, first, kernel, (options, function, factor), tensors)

    def launch(self, kernel: Kernel, problem: Problem, tensors: Tensors, stream: int) -> None:
        setting = problem, self.blocks_per_multiprocessor
        self._plan(_attention_call, kernel, setting, tensors).run(tensors, stream)

    def launch_decoding(self, kernel: str, setting: Any, tensors: Tensors, stream: int) -> None:
        self._plan(_decoding_call, kernel, setting, tensors).run(tensors, stream)

    def _in_stream(self, launch: Callable[..., None], first: torch.Tensor, *call: Any) -> None:
        if not self.interpreted:
            # Triton launches on the current device, in its current stream.
            index = first.get_device()
            if index == torch.cuda.current_device():
                launch(*call, torch_internals.current_cuda_stream(index))
            else:
                with torch.cuda.device(index):
                    self._in_stream(launch, first, *call)
        elif first.dtype == torch.bfloat16:
            raise RuntimeError(
                "Triton's interpreter computes bfloat16 wrongly; debug in float32 or float16"
            )
        else:
            # NumPy would warn of the infinities in lanes whose results are discarded.
            with np.errstate(all="ignore"):
                launch(*call, 0)

    def _plan(self, new_call: Any, kernel: str, setting: Any, tensors: Tensors) -> Any:
        # All that a plan, or the choice of a compiled kernel, depends on.
        key: list[Any] = [kernel, setting, next(iter(tensors.values())).device]
        for name, x in tensors.items():
            key += name, x.shape, x.stride(), x.dtype, x.data_ptr() % 16 == 0
        plan = self._plans.get(signature := tuple(key))
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            getattr(call := new_call(tensors, *setting), kernel)()
            plan = self._plans[signature] = call.plan
        return plan


def _attention_call(tensors: Tensors, problem: Problem, programs: int) -> Any:
    from attnfast.triton_kernels.launch import AttentionPlanner

    setting = problem.activation, problem.slope
    return AttentionPlanner(problem[:5], *setting, with_all_axes(tensors), programs)


def _decoding_call(tensors: Tensors, *setting: Any) -> Any:
    from attnfast.triton_kernels.launch_decoding import DecodingCall

    return DecodingCall(tensors, *setting)


def create() -> TritonBackend:
    return TritonBackend(interpreter_requested())
