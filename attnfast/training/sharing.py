"""Autograd for results that many steps share, where each step would have had its own.

Each step may have a backward pass of its own, so the shared node cannot free what it needs after
the first. Nor may it hold that for good, or a loss that is kept would keep it. So every step saves
an anchor, which holds it: it goes when autograd has freed the last step.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.core import torch_internals
from attnfast.core.deferred.tokens import Grads


class Computation:
    """function(*copies), with a graph of its own that ends at the copies."""

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], copies: list[Tensor], needs: list[bool]
    ) -> None:
        self.function, device = function, copies[0].device.type
        self.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self.leaves = [x.detach().requires_grad_(y) for x, y in zip(copies, needs, strict=True)]
        self.results = function(*self.leaves)
        self._attachment: Callable[[], Attachment | None] = lambda: None
        self.attachments = 0

    def attached_to(self, inputs: list[Tensor], has_all_rows: bool) -> "Attachment | None":
        """Attach the results to these inputs. A smaller batch needs the last attachment."""
        if (found := self._attachment()) is not None and found.leads_to(inputs):
            return found
        if not has_all_rows:
            return None
        new, self.attachments = Attachment(self, inputs), self.attachments + 1
        self._attachment = weakref.ref(new)
        return new

    def gradients(self, stand_ins: Sequence[Tensor], grad_results: Grads) -> Grads:
        inputs, results, create_graph = self.leaves, self.results, torch.is_grad_enabled()
        if create_graph:
            with torch.autocast(*self.autocast):
                inputs = [x.view_as(x) for x in stand_ins]
                results = self.function(*inputs)
        pairs = zip(results, grad_results, strict=True)
        used: list[Any] = [(x, grad) for x, grad in pairs if grad is not None and x.requires_grad]
        if not used:
            return (None,) * len(inputs)
        outputs, seeds = zip(*used, strict=True)
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(outputs, wanted, seeds, True, create_graph, True, True))
        return tuple([next(found) if x.requires_grad else None for x in inputs])


class Link:
    """A weak reference from autograd's nodes to an attachment, which the anchors keep alive."""

    def __init__(self, attachment: "Attachment") -> None:
        self.attachment, self.was_used = weakref.ref(attachment), False
        self._for_good: Attachment | None = None

    def hold(self) -> None:
        """Keep the attachment alive until this backward pass ends, as it frees the anchors."""
        attachment, self.was_used = self.attachment(), True
        if torch.is_grad_enabled():  # the gradient's own graph leads around the steps
            self._for_good = attachment
        torch_internals.after_backward_pass(lambda: attachment and None)


class Attachment:
    """A computation's results, with gradients that lead to these very tensors.

    Equal tensors are not interchangeable: each may be hooked, or asked for its gradient.
    """

    def __init__(self, computation: Computation, inputs: list[Tensor]) -> None:
        self.computation, self.link = computation, Link(self)
        pairs = zip(inputs, computation.leaves, strict=True)
        self._inputs = [(weakref.ref(x), x.grad_fn) if y.requires_grad else None for x, y in pairs]
        self.stand_ins = _StandIns.apply(computation.leaves, *inputs)
        self.results: Sequence[Tensor] = _Shared.apply(self.link, *self.stand_ins)
        self.derived: dict[Any, Any] = {}  # from the results, such as tokens

    def leads_to(self, inputs: list[Tensor]) -> bool:
        for tensor, known in zip(inputs, self._inputs, strict=True):
            if known is not None and (known[0]() is not tensor or known[1] is not tensor.grad_fn):
                return False
        # As with a weight's token, the next pass gets a new node.
        return not self.link.was_used

    def anchored(self, tensor: Tensor) -> Tensor:
        """Wrap a result, or something small through which all of a step's use of them goes."""
        if not tensor.requires_grad:
            return tensor
        vars(anchor := torch.empty(0, device="cpu"))["held"] = self
        return _Anchored.apply(tensor, anchor, self.link)


def _aliases(ctx: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    aliases = tuple([x.detach() for x in tensors])
    pairs = zip(aliases, tensors, strict=True)
    ctx.mark_non_differentiable(*[alias for alias, x in pairs if not x.requires_grad])
    ctx.set_materialize_grads(False)
    return aliases


class _StandIns(torch.autograd.Function):
    """Gives the private copies' values, and passes their gradients to the real inputs."""

    @staticmethod
    def forward(ctx: Any, leaves: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        return _aliases(ctx, leaves)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Grads:
        return None, *gradients


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Any, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.link = link
        return _aliases(ctx, link.attachment().computation.results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Grads:
        attachment = ctx.link.attachment()
        return None, *attachment.computation.gradients(attachment.stand_ins, gradients)


class _Anchored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, link: Link) -> Tensor:
        ctx.link = link
        ctx.save_for_backward(anchor)
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor | None) -> Grads:
        _ = ctx.saved_tensors  # raises autograd's own error for a second pass
        ctx.link.hold()
        return gradient[0], None, None
