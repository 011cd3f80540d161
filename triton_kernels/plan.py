"""A call's allocations and launches, worked out once and run for every later call like it.

Triton's own launch inspects each argument to find the compiled kernel, which takes several times as
long as a decoding step runs. So only a plan's first run goes through that.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.triton_kernels.primitives import INTERPRETED

Tensors = dict[str, Tensor]


class Pointer(NamedTuple):
    """Stands for the tensor of this name. If a call has none, it is a null pointer to dtype."""

    name: str
    dtype: torch.dtype


@functools.cache
def _null(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


class Launch:
    def __init__(
        self, kernel: Any, programs: int, arguments: dict[str, Any], options: dict[str, int]
    ) -> None:
        self.kernel, self.programs = kernel, programs
        self.arguments, self.options = arguments, options
        self._start: Callable[..., None] | None = None

    def __call__(self, tensors: Tensors, device: torch.device, stream: int) -> None:
        if self._start is None:
            return self._compile_and_run(tensors, device)
        values = self._values.copy()
        for at, name in self._pointers:
            values[at] = tensors[name].data_ptr()
        self._start(*values, stream=stream)

    def _compile_and_run(self, tensors: Tensors, device: torch.device) -> None:
        def real(x: Any) -> Any:
            return tensors.get(x.name, _null(device, x.dtype)) if isinstance(x, Pointer) else x

        given = {name: real(x) for name, x in self.arguments.items()}
        compiled = self.kernel[(self.programs,)](**given, **self.options)
        if not INTERPRETED:
            ordered = [self.arguments[name] for name in self.kernel.arg_names]
            self._values = [0 if isinstance(x, Pointer) else x for x in ordered]
            pointers = [(at, x.name) for at, x in enumerate(ordered) if isinstance(x, Pointer)]
            self._pointers = [(at, name) for at, name in pointers if name in tensors]
            self._start = compiled[(self.programs, 1, 1)]


class LaunchPlan:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.scratch: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        self.steps: list[Callable[[Tensors, torch.device, int], object]] = []

    def then(self, work: Callable[[Tensors], object]) -> None:
        """A step in torch's operators."""
        self.steps.append(lambda tensors, *_: work(tensors))

    def run(self, given: Tensors, stream: int) -> None:
        tensors = given.copy()
        for name, kind in self.scratch.items():
            tensors[name] = self.allocate(*kind)
        for step in self.steps:
            step(tensors, self.device, stream)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return _null(self.device, dtype).new_empty(shape)
