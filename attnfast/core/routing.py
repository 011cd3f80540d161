"""Whether tensors may be handed to a kernel, which sees only their memory."""

import contextlib
import enum
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from attnfast.core import torch_internals

_PLAIN = (Tensor, torch.nn.Parameter, type(None))


class Route(enum.Enum):
    DIRECT = "plain tensors in eager mode"
    OPERATOR = "something watches operators as they run, so it must see the registered ones"
    COMPILED = "torch.compile captures the registered operators, and derives their backward"
    REFERENCE = "only plain PyTorch operators will do"


# Looking a member up in its enum is slow enough to show in a small step.
DIRECT, OPERATOR, COMPILED, REFERENCE = Route


def route_of(*tensors: Tensor | None) -> Route:
    # A registered operator gives zeros, silently, under forward-mode differentiation.
    if torch_internals.is_transformed():
        return REFERENCE
    if torch.compiler.is_compiling():
        return REFERENCE if torch_internals.is_exporting() else COMPILED
    if torch_internals.is_tracing():
        return REFERENCE
    route = OPERATOR if torch_internals.count_dispatch_modes() else DIRECT
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            if isinstance(tensor, torch_internals.STAND_INS):
                route = OPERATOR
            else:
                return REFERENCE
    return route


_thread = threading.local()


@contextlib.contextmanager
def tracing_for_search() -> Iterator[None]:
    """Mark this thread as tracing code for a search's Program."""
    _thread.traces_for_search = True
    try:
        yield
    finally:
        _thread.traces_for_search = False


@torch_internals.constant_when_compiled
def is_traced_for_search() -> bool:
    """Whether the code is becoming a search's Program, which must serve all sizes on kernels.

    That is not so under `torch.compile` or `fused`.
    """
    return getattr(_thread, "traces_for_search", False)


def backward_route_of(*gradients: Tensor | None) -> Route:
    """As `route_of`, inside a backward pass, which may itself be differentiated or batched."""
    if torch.is_grad_enabled():
        return REFERENCE
    route = route_of(*gradients)
    if route is not REFERENCE and torch_internals.in_compiled_autograd():
        return COMPILED
    for gradient in gradients:
        if gradient is not None and torch_internals.is_batched_gradient(gradient):
            return REFERENCE
    return route


def may_be_differentiated() -> bool:
    """A trace is later run with or without gradients, so it must not depend on the mode."""
    if torch.is_grad_enabled():
        return True
    return not torch.compiler.is_compiling() and torch_internals.is_tracing()


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
