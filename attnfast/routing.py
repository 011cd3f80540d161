"""Whether tensors may be handed to a kernel, which sees only their memory."""

import enum

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


class Route(enum.Enum):
    DIRECT = "plain tensors in eager mode"
    OPERATOR = "something records operators, so it must see the registered ones"
    REFERENCE = "only plain PyTorch operators will do"


def route(*tensors: Tensor | None) -> Route:
    # A registered operator gives zeros, silently, under forward-mode differentiation.
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return Route.REFERENCE
    if torch.compiler.is_compiling():
        # In torch 2.11, is_exporting() is true under torch.compile too.
        return Route.REFERENCE if torch.compiler._is_exporting_flag else Route.OPERATOR
    if torch._C._get_tracing_state() is not None:
        return Route.REFERENCE
    found = Route.OPERATOR if torch._C._len_torch_dispatch_stack() else Route.DIRECT
    for tensor in tensors:
        if tensor is None or type(tensor) in _PLAIN:
            continue
        if not isinstance(tensor, (FakeTensor, FunctionalTensor)):
            return Route.REFERENCE
        found = Route.OPERATOR
    return found


def backward_route(*gradients: Tensor | None) -> Route:
    """As `route`, inside a backward pass, which may itself be differentiated or batched."""
    if torch.is_grad_enabled():
        return Route.REFERENCE
    for gradient in gradients:
        if gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient):
            return Route.REFERENCE
    return route(*gradients)


def may_be_differentiated() -> bool:
    """A trace is later run with or without gradients, so it must not depend on the mode."""
    return torch.is_grad_enabled() or torch.jit.is_tracing()


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
