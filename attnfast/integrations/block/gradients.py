"""Autograd for results that are computed later than they were asked for, or only once."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.core import torch_internals

Gradients = list[Tensor | None]


class Mode(NamedTuple):
    """The settings that change what an operator returns."""

    records: bool
    inference: bool
    device_type: str
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device_type: str) -> "Mode":
        casts = torch.is_autocast_enabled(device_type)
        autocast = torch.get_autocast_dtype(device_type) if casts else None
        return cls(
            torch.is_grad_enabled(), torch.is_inference_mode_enabled(), device_type, autocast
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self != Mode.now(self.device_type):
                stack.enter_context(torch.inference_mode(self.inference))
                stack.enter_context(torch.set_grad_enabled(self.records))
                casts = self.autocast is not None
                stack.enter_context(torch.autocast(self.device_type, self.autocast, casts))
            if torch_internals.has_saved_tensor_hooks():  # they were not there at the time
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_detach, _detach))
            yield


def _detach(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _differentiate(
    output: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool], gradient: Tensor
) -> Gradients:
    wanted = [x for x, needed in zip(inputs, needs, strict=True) if needed]
    options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
    gradients = iter(torch.autograd.grad(output, wanted, gradient, **options))  # type: ignore[arg-type]
    return [next(gradients) if needed else None for needed in needs]


class Recomputed(torch.autograd.Function):
    """stand_in(), with the gradients of function(*inputs), whose inputs no one may edit."""

    @staticmethod
    def forward(ctx: Any, stand_in: Any, function: Any, mode: Mode, *inputs: Tensor) -> Tensor:
        ctx.function, ctx.mode, ctx.inputs = function, mode, inputs
        return stand_in()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Any:
        with ctx.mode.restored():
            inputs = [x.view_as(x) for x in ctx.inputs]  # one may derive from another
            output = ctx.function(*inputs)
        return (
            None,
            None,
            None,
            *_differentiate(output, inputs, ctx.needs_input_grad[3:], *gradient),
        )


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: None, function: Any, mode: Mode, *inputs: Tensor) -> Tensor:
        ctx.function, ctx.mode, ctx.inputs = function, mode, inputs
        ctx.leaves = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        with torch.enable_grad():
            ctx.output = function(*ctx.leaves)
        return ctx.output.detach()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            return Recomputed.backward(ctx, *gradient)
        needs = ctx.needs_input_grad[3:]
        return None, None, None, *_differentiate(ctx.output, ctx.leaves, needs, *gradient)


def shared(function: Callable[..., Tensor], mode: Mode, *inputs: Tensor) -> Tensor:
    """function(*inputs) for many steps, each of which may have a backward pass of its own."""
    if mode.records and any(x.requires_grad for x in inputs):
        return _Shared.apply(None, function, mode, *inputs)
    return function(*inputs)
