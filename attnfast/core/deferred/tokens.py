"""The empty tensor whose backward runs after that of every step which took it as an input."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfast.core import torch_internals

Grads = tuple[Tensor | None, ...]


def used_on_this_stream(tensor: Tensor) -> Tensor:
    """Keep the stream that saved it from reusing its memory while this stream still reads it."""
    if tensor.is_cuda:
        index = tensor.get_device()
        tensor.record_stream(_current_stream(index, torch_internals.current_cuda_stream(index)))
    return tensor


@functools.lru_cache(64)
def _current_stream(device_index: int, _handle: int) -> torch.cuda.Stream:
    """Building one takes as long as a launch, and a pass asks several times for each step."""
    return torch.cuda.current_stream(device_index)


class PassBuffers:
    """One buffer for each running backward pass, so that passes never see each other's steps."""

    def __init__(self) -> None:
        self._of_pass: dict[int, weakref.ref[Any]] = {}
        self.were_used = False

    def current(self, new: Callable[[], Any] | None = None) -> Any:
        running = torch_internals.current_backward_pass()
        if new is None or running in self._of_pass:
            return self._of_pass[running]()
        buffer, of_pass = new(), self._of_pass
        of_pass[running] = weakref.ref(buffer, lambda _: of_pass.pop(running))
        self.were_used = True
        # The pass holds the only strong reference: the buffer dies with it, even if it raises.
        torch_internals.after_backward_pass(buffer.clear)
        return buffer


class Token(torch.autograd.Function):
    """Inputs -> a token. It saves nothing, so any number of passes may reach it."""

    @staticmethod
    def forward(
        ctx: Any, buffers: PassBuffers, gradients: Callable[[Any], Grads], *inputs: Any
    ) -> Any:
        """gradients gives those of the inputs, from the running pass's buffer."""
        ctx.buffers, ctx.gradients = buffers, gradients
        ctx.layouts = [(tuple(x.shape), x.dtype) for x in inputs]
        ctx.set_materialize_grads(False)
        return inputs[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grad_token: Tensor | None) -> Grads:
        if grad_token[0] is not None and torch_internals.in_compiled_autograd():
            # No step has deferred anything, but the compiled pass cannot add None to a tensor.
            zeros = [grad_token[0].new_zeros(shape, dtype=dtype) for shape, dtype in ctx.layouts]
            return None, None, *zeros
        if grad_token[0] is None:  # the steps have given their gradients themselves
            return (None,) * (2 + len(ctx.layouts))
        return None, None, *ctx.gradients(ctx.buffers.current())
