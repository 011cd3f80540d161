"""The entry to `attnfast.integrations.block`, which is slow to import."""

import contextlib

import torch
from torch import nn

from attnfast.integrations.block.report import Report
from attnfast.integrations.patching import check_model


def fused(model: nn.Module) -> contextlib.AbstractContextManager[Report]:
    """A block in which the model's own decoder code runs faster, with the same results.

    It projects the same keys once, runs additive scores and small products on the kernels, and
    computes the gradients of weights, keys and values at the end of the backward pass, which may
    run after the block. `str(report)` says what it did, and what it passed over and why.
    """
    check_model(model)
    if torch.compiler.is_compiling():
        return contextlib.nullcontext(Report())
    from attnfast.integrations.block import scope

    return scope.opened(model)
