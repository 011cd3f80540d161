"""Launcher of the C++ SIMD kernels."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.backends.base import Backend, Kernel, Options, Problem
from attnfast.core import torch_internals
from attnfast.core.operands import Tensors
from attnfast.support.native import import_cpu_kernels


class CpuBackend(Backend):
    kernels = ("scores", "attend", "scores_backward", "attend_backward", "cache_keys")
    activations = ("tanh", "relu", "leaky_relu", "dot")
    optional_operands = (
        "live",
        "mask",
        "dropout",
        "key_bias",
        "key_features",
        "key_projection",
        "history",
        "filters",
        "key_cache",
        "group_vectors",
        "score_bias",
    )
    writes_value_gradient = True
    operations = frozenset(
        [
            *("attend", "scores", "cache_keys"),
            *("linear", "linear_with_next", "maxout", "cell", "gather", "strided"),
            *("int8_lookup", "sequence", "reverse_sequence"),
            *("linear_backward", "weight_gradient", "cell_backward", "sequence_backward"),
            *("top_tokens", "allow_tokens", "advance"),
        ]
    )

    def __init__(self, module: Any, instruction_set: str, reason: str | None = None) -> None:
        self.module = module
        self.instruction_set = instruction_set
        self._reason = reason

    def unavailable(self) -> str | None:
        return self._reason

    def supports(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"it serves CPU tensors, got {device}"

    def run(self, kernel: Kernel, problem: Problem, tensors: Tensors) -> None:
        self.module.run(self.instruction_set, kernel, problem, tensors)

    def run_decoding(
        self, kernel: str, options: Options, tensors: Tensors, function: str = ""
    ) -> None:
        """The function follows a product, as in a Program's calls."""
        name = f"{kernel}+{function}" if function else kernel
        self.module.run_decoding(self.instruction_set, name, options, tensors)

    def run_program(
        self, code: bytes, sizes: Sequence[int], buffers: list[Tensor], observer: Any = None
    ) -> bool:
        return self.module.run_program(self.instruction_set, code, sizes, buffers, observer)

    def conclude(self, beams: Any, logits: Tensors) -> tuple[int, int, bool]:
        """Extend a native search by a token: see csrc/cpu/search/search.h."""
        return beams.conclude(logits)

    def run_loop(self, loop: Any, steps: int, observer: Any = None) -> int:
        """Make up to this many tokens on torch's threads: see csrc/cpu/search/loop.h."""
        return loop.run(steps, 0, observer)

    def same_bytes(self, tensors: list[Tensor], copies: list[Tensor]) -> bool:
        """Whether each copy's memory starts with its tensor's, from first element to last."""
        return self.module.same_bytes(tensors, copies)

    def cache_width(self, width: int, activation: str) -> int:
        return self.module.cache_width(width) if activation == "tanh" else 0


def create() -> CpuBackend:
    if isinstance(imported := import_cpu_kernels(), str):
        return CpuBackend(None, "", imported)
    module, chosen = imported
    try:
        # Looked up at run time, so that the module needs no link to one version of torch.
        library = ctypes.CDLL(torch_internals.native_library())
        functions = library.torch_parallel_for, library.torch_get_num_threads
    except (OSError, AttributeError) as error:
        return CpuBackend(None, "", f"torch's thread pool was not found: {error}")
    module.use_thread_pool(*(ctypes.cast(f, ctypes.c_void_p).value for f in functions))
    backend = CpuBackend(module, chosen)
    backend.is_intel = module.is_intel()
    return backend
