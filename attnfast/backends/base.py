"""The interface between the operators and the kernels.

A backend declares its features, and implements `unavailable`, `supports` and `run`. The other
methods lay out the inputs and allocate the outputs, once for all backends.
docs/internals/architecture.md has the contract of each kernel.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnfast.core import events
from attnfast.core.operands import (
    DOT,
    KERNEL_KINDS,
    KEY_TERMS,
    KINDS,
    Operands,
    Setting,
    Tensors,
    new_gradient,
)
from attnfast.support.native import Options

Kernel = Literal["scores", "attend", "scores_backward", "attend_backward", "cache_keys"]
_GRADIENT_NAMES = {name: f"grad_{name}" for name in KERNEL_KINDS}


class Problem(NamedTuple):
    """Sizes and options of one kernel call. Only value_width may be 0."""

    batch: int
    queries: int
    keys: int
    width: int
    value_width: int
    dtype: torch.dtype
    activation: str
    slope: float


NO_OPTIONS = Options()


def laid_out(name: str, tensor: Tensor) -> Tensor:
    """Kernels take any stride but the last. Only a tensor that breaks this is copied."""
    # The stride comes first, since `is_contiguous` would guard the length of a traced slice.
    if name == "mask" or (tensor.stride(-1) == 1 and not KERNEL_KINDS[name].dense):
        return tensor
    return tensor if tensor.is_contiguous() else tensor.contiguous()


def all_laid_out(tensors: Tensors) -> Tensors:
    return {name: x if x.is_contiguous() else laid_out(name, x) for name, x in tensors.items()}


def problem_of(operands: Operands, setting: Setting) -> Problem:
    query, key = operands["query"], operands["key"]
    batch, keys, width = key.shape
    queries = query.shape[1] if query.dim() == 3 else 1
    value_width = operands["value"].shape[2] if "value" in operands else 0
    return Problem(batch, queries, keys, width, value_width, key.dtype, setting[0], setting[1])


def new_key_sums(key: Tensor) -> Tensor:
    return key.new_zeros(key.shape, dtype=torch.float32)


class Backend(ABC):
    # Each backend spells these out, so that none claims a new feature by accident.
    kernels: tuple[Kernel, ...]
    activations: tuple[str, ...]
    optional_operands: tuple[str, ...]
    # The kernels that `run_decoding` and `run_program` serve. Torch does the work of all others.
    operations: frozenset[str] = frozenset()
    writes_value_gradient = False  # in `attend_backward`; otherwise torch multiplies it out
    is_intel = False  # it runs on a CPU of that maker
    instruction_set = ""  # of a CPU

    @abstractmethod
    def unavailable(self) -> str | None:
        """Why this backend cannot run on this machine, or None if it can."""

    @abstractmethod
    def supports(self, device: torch.device) -> str | None:
        """Why this (available) backend cannot serve tensors on the device, or None."""

    @abstractmethod
    def run(self, kernel: Kernel, problem: Problem, tensors: Tensors) -> None:
        """Fill every element of the kernel's outputs."""

    def run_decoding(self, kernel: str, options: Options, tensors: Tensors) -> None:
        """One of its `operations`, on whole tensors."""
        raise NotImplementedError(f"{type(self).__name__} does not serve {kernel}")

    def run_program(
        self, code: bytes, sizes: Sequence[int], buffers: list[Tensor], observer: Any = None
    ) -> bool:
        """Make the calls that `attnfast.program.bytecode` wrote. False means a bad index."""
        raise NotImplementedError(f"{type(self).__name__} runs no programs")

    def cache_width(self, width: int, activation: str) -> int:
        """The floats that `cache_keys` writes for each key, or 0 if it has nothing to offer."""
        return 0

    @functools.cached_property
    def features(self) -> frozenset[str]:
        required = [name for name, kind in KINDS.items() if not kind.optional]
        return frozenset([*self.kernels, *self.activations, *required, *self.optional_operands])

    def cache_keys(self, key: Tensor, setting: Setting) -> Tensor:
        """Work on the keys that pays off over many steps. Kernels must also run without it."""
        batch, keys, width = key.shape
        floats = self.cache_width(width, setting.activation)
        cache = key.new_empty((batch, keys, floats), dtype=torch.float32)
        problem = Problem(batch, 1, keys, width, 0, key.dtype, *setting[:2])
        self._launch("cache_keys", problem, {"key": laid_out("key", key), "key_cache": cache})
        return cache

    def forward(
        self, operands: Operands, problem: Problem, weights_dtype: torch.dtype | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The context, and the weights if given a dtype. Without values: None and the scores.

        The operands are `laid_out` already, so that a loop need not look again at every step. The
        outputs are added to that dict.
        """
        batch, queries, keys, _, value_width, dtype, _, _ = problem
        query = operands["query"]
        new, is_step = query.new_empty, query.dim() == 2
        launch = self._launch if events.is_profiling() else self.run
        context = matrix = None
        if "value" in operands:
            context = new(batch, value_width) if is_step else new(batch, queries, value_width)
            operands["context"] = context
        else:
            weights_dtype = torch.float32
        if weights_dtype is dtype:
            matrix = new(batch, keys) if is_step else new(batch, queries, keys)
        elif weights_dtype is not None:
            matrix = new(*query.shape[:-1], keys, dtype=weights_dtype)
        if matrix is not None:
            operands["scores" if context is None else "weights"] = matrix
        launch("scores" if context is None else "attend", problem, operands)
        return context, matrix

    def backward(
        self, operands: Operands, problem: Problem, given: Tensors, needs: Container[str]
    ) -> Tensors:
        """The gradients, by name, of the scores and of the inputs.

        given is grad_scores, or else the weights with grad_context, grad_weights or both. needs
        says which of "query", "key" and "value" are wanted; the others may be left out. "key" also
        stands for the score vector. Without it, given may have a low-rank term's key_sums.
        """
        key = operands["key"]
        # A hook on saved tensors may have given any of them other strides.
        tensors, need_keys = all_laid_out(operands | given), "key" in needs
        has_terms = "key_bias" in operands or "key_projection" in operands
        terms = [name for name in KEY_TERMS if name in operands] if has_terms else []
        if problem.activation == DOT:
            wanted = [name for name in ("query", "key") if name in needs]
        elif terms:
            wanted = ["query", *terms, "score_vector"]
        elif "group_vectors" in operands:
            wanted = ["query", "group_vectors"] if need_keys else ["query"]
        else:
            wanted = ["query", "score_vector", "key"] if need_keys else ["query"]
        if "value" in needs and "grad_context" in given and self.writes_value_gradient:
            wanted.append("value")
        gradients = {name: new_gradient(name, operands) for name in wanted}
        if need_keys and "key_projection" in operands:
            tensors["key_sums"] = new_key_sums(key)
        if "group_vectors" in gradients:
            groups = operands["group_vectors"].shape[1]
            gradients["group_keys"] = key.new_empty(problem.batch, groups, *key.shape[1:])
        if "value" in operands:
            gradients["scores"] = given["weights"].new_empty(*given["weights"].shape)
        for name, gradient in gradients.items():
            tensors[_GRADIENT_NAMES[name]] = gradient
        self._launch(
            "attend_backward" if "value" in operands else "scores_backward", problem, tensors
        )
        if "score_bias" in operands:
            gradients["score_bias"] = gradients["scores"].to(problem.dtype)
        if "group_keys" in gradients:
            gradients["key"] = gradients.pop("group_keys").sum(1)
        elif need_keys and "key_bias" in gradients:
            bias = gradients["key_bias"]
            gradients["key"] = bias.sum(1) if bias.dim() == 4 else bias.clone()
        elif need_keys and terms:
            gradients["key"] = tensors["key_sums"].to(problem.dtype)
        return gradients

    def _launch(self, kernel: Kernel, problem: Problem, tensors: Tensors) -> None:
        if events.is_profiling():
            with events.current.kernel(kernel, tensors):
                self.run(kernel, problem, tensors)
        else:
            self.run(kernel, problem, tensors)
