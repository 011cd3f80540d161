"""The interface between the operators and the kernels.

A backend implements `unavailable`, `supports` and `run`, and may implement `cache_keys`.
The other methods allocate the outputs, once for all backends. docs/architecture.md has the
contract of each kernel.
"""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Kernel = Literal["scores", "attend", "scores_backward", "attend_backward"]
Tensors = dict[str, Tensor | None]

# Kernels number these by position.
ACTIVATIONS = ("tanh", "relu", "leaky_relu")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Source(NamedTuple):
    """The side of attention that stays the same from one decoding step to the next."""

    key: Tensor  # (B, m, H)
    value: Tensor | None  # (B, m, Dv); None where only scores are wanted
    weight: Tensor  # (B, H), float32
    activation: str
    negative_slope: float
    key_cache: Tensor | None = None  # what this backend's `cache_keys` returned


class Problem(NamedTuple):
    """Sizes and options of one kernel call. Only value_width may be 0."""

    batch: int
    queries: int
    keys: int
    width: int
    value_width: int
    dtype: torch.dtype
    activation: str
    negative_slope: float


class Gradients(NamedTuple):
    """What a backward kernel gives. A gradient that was not computed is None."""

    scores: Tensor  # (B, n, m), float32
    query: Tensor  # (B, n, H)
    key: Tensor | None  # (B, m, H)
    weight: Tensor | None  # (B, H), float32
    key_bias: Tensor | None  # (B, n, m, H)


def describe(query: Tensor, source: Source) -> tuple[Problem, Tensors]:
    """The sizes and the inputs that every kernel takes."""
    key, value, weight, activation, negative_slope, key_cache = source
    batch, queries, width = query.shape
    value_width = 0 if value is None else value.shape[2]
    problem = Problem(
        batch, queries, key.shape[1], width, value_width, query.dtype, activation, negative_slope
    )
    return problem, {
        "query": unit_stride(query),
        "key": unit_stride(key),
        "value": None if value is None else unit_stride(value),
        "weight": unit_stride(weight),
        "key_cache": key_cache,
    }


def unit_stride(tensor: Tensor) -> Tensor:
    """Kernels take any stride but the last. Only a tensor that breaks this is copied."""
    if tensor.is_contiguous() or tensor.stride(-1) == 1:
        return tensor
    return tensor.contiguous()


class Backend(ABC):
    @abstractmethod
    def unavailable(self) -> str | None:
        """Why this backend cannot run on this machine, or None if it can."""

    @abstractmethod
    def supports(self, device: torch.device) -> str | None:
        """Why this (available) backend cannot serve tensors on the device, or None."""

    @abstractmethod
    def run(self, kernel: Kernel, problem: Problem, tensors: Tensors) -> None:
        """Fill every element of the kernel's outputs. An absent tensor is missing or None."""

    def cache_keys(self, source: Source) -> Tensor | None:
        """Work on the keys that pays off over many steps. Kernels must also run without it."""
        return None

    def scores(self, query: Tensor, source: Source) -> Tensor:
        problem, tensors = describe(query, source)
        tensors["scores"] = scores = query.new_empty(*problem[:3], dtype=torch.float32)
        self.run("scores", problem, tensors)
        return scores

    def attend(
        self,
        query: Tensor,
        source: Source,
        live: Tensor | None,
        mask: Tensor | None,
        key_bias: Tensor | None,
        dropout: Tensor | None,
        weights_dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the context, and the weights unless weights_dtype is None."""
        problem, tensors = describe(query, source)
        context = query.new_empty(problem.batch, problem.queries, problem.value_width)
        tensors["context"] = context
        weights = None
        if weights_dtype is not None:
            tensors["weights"] = weights = query.new_empty(*problem[:3], dtype=weights_dtype)
        if live is not None:
            tensors["live"] = unit_stride(live)
        if mask is not None:
            tensors["mask"] = mask
        if key_bias is not None:
            tensors["key_bias"] = unit_stride(key_bias)
        if dropout is not None:
            tensors["dropout"] = dropout.contiguous()
        self.run("attend", problem, tensors)
        return context, weights

    def scores_backward(
        self, query: Tensor, source: Source, grad_scores: Tensor, need_keys: bool
    ) -> Gradients:
        """Without need_keys, only the query's gradient is computed."""
        problem, tensors = describe(query, source)
        grad_scores = grad_scores.contiguous()
        return self._backward("scores_backward", problem, tensors, grad_scores, need_keys)

    def attend_backward(
        self,
        query: Tensor,
        source: Source,
        key_bias: Tensor | None,
        dropout: Tensor | None,
        weights: Tensor,
        grad_context: Tensor | None,
        grad_weights: Tensor | None,
        need_keys: bool,
    ) -> Gradients:
        """All gradients but the value's. Those of bias and weight come whenever a bias does."""
        problem, tensors = describe(query, source)
        tensors["weights"] = weights.contiguous()
        if key_bias is not None:
            tensors["key_bias"] = unit_stride(key_bias)
        if dropout is not None:
            tensors["dropout"] = dropout.contiguous()
        if grad_context is not None:
            tensors["grad_context"] = unit_stride(grad_context)
        if grad_weights is not None:
            tensors["grad_weights"] = grad_weights.contiguous()
        grad_scores = weights.new_empty(*problem[:3])
        return self._backward("attend_backward", problem, tensors, grad_scores, need_keys)

    def _backward(
        self,
        kernel: Kernel,
        problem: Problem,
        tensors: Tensors,
        grad_scores: Tensor,
        need_keys: bool,
    ) -> Gradients:
        batch, queries, keys, width, _, dtype, _, _ = problem
        grad_key = grad_weight = grad_bias = None
        grad_query = grad_scores.new_empty((batch, queries, width), dtype=dtype)
        if "key_bias" in tensors:
            grad_bias = grad_query.new_empty((batch, queries, keys, width))
        elif need_keys:
            grad_key = grad_query.new_empty((batch, keys, width))
        if need_keys or grad_bias is not None:
            grad_weight = grad_scores.new_empty((batch, width))
        tensors.update(
            grad_scores=grad_scores,
            grad_query=grad_query,
            grad_key=grad_key,
            grad_weight=grad_weight,
            grad_key_bias=grad_bias,
        )
        self.run(kernel, problem, tensors)
        if need_keys and grad_bias is not None:
            grad_key = grad_bias.sum(1)
        return Gradients(grad_scores, grad_query, grad_key, grad_weight, grad_bias)
