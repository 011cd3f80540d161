"""Proves, before the first capture, that the guards fire with the torch that is installed."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from attnfast.capture import dynamo
from attnfast.capture.guards import Guards
from attnfast.runtime.refusal import refuse

_asks = eval("lambda: torch.compiler.is_compiling()")  # as code that is not attnfast's


class _Probe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.factor, self.inner = 2.0, nn.Identity()
        self.weight = nn.Parameter(torch.ones(3, device="cpu"))

    def forward(self, x: Tensor, shift: int = 1) -> Tensor:
        if _asks():
            refuse("it would tell code that it is being compiled")
        return self.inner(x) * self.weight * self.factor + shift if x.shape[0] < 4 else x


def check_guards_fire() -> None:
    probe, x = _Probe(), torch.ones(2, 3, device="cpu")
    local = {"function": _Probe.forward, "module": probe, "args": (x,), "kwargs": {}}
    with dynamo.tracing(dynamo.call_frame, local) as trace:
        trace.fix_bound_sizes(), trace.free_unused_strides()  # type: ignore[func-returns-value]
        guards = Guards(trace)
    changes: dict[str, Callable[[], Any]] = {
        "an attribute": lambda: mock.patch.object(probe, "factor", 3.0),
        "a size": lambda: mock.patch.dict(local, args=(x.repeat(2, 1),)),
        "a weight's dtype": lambda: mock.patch.object(probe, "weight", nn.Parameter(x[0].half())),
        "a hook": lambda: probe.inner.register_forward_hook(print),
        "a default": lambda: mock.patch.object(_Probe.forward, "__defaults__", (2,)),
        "a replaced method": lambda: mock.patch.dict(vars(probe.inner), forward=abs),
        "a new property": lambda: mock.patch.object(_Probe, "weight", property(abs), create=True),
        "the gradient mode": lambda: torch.set_grad_enabled(not torch.is_grad_enabled()),
    }
    for name, change in changes.items():
        held = guards.hold(local)
        with change():
            if not held or guards.hold(local):
                raise RuntimeError(f"its guards misjudge {name}")
