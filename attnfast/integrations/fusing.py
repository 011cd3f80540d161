"""Serves a model's repeated calls for the length of a block."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import nn

from attnfast.integrations import methods
from attnfast.integrations.patching import check_model
from attnfast.integrations.report import FusionReport
from attnfast.integrations.serving import served


def fused(model: nn.Module) -> contextlib.AbstractContextManager[FusionReport]:
    """A block in which the model's own decoder code runs faster, with the same results.

    The outermost method that a loop calls again and again is compiled, which takes seconds once.
    `str(report)` says what was done, and what was passed over and why.
    """
    check_model(model)
    is_traced = torch.compiler.is_compiling()
    return contextlib.nullcontext(FusionReport()) if is_traced else _block(model)


@contextlib.contextmanager
def _block(model: nn.Module) -> Iterator[FusionReport]:
    """The block of `fused`. Blocks may end in any order and thread, as in generators and tasks."""
    report, thread, found = FusionReport(), threading.get_ident(), list(methods.candidates(model))
    wrapped = methods.methods_among(found)
    known = [(served(module), name) for name, module, _ in found]
    del found
    served(model).wrappers = methods.wrap(wrapped)
    with methods.lock:
        for each, name in known:
            each.blocks[thread] = (*each.blocks.get(thread, ()), (report, name))
    try:
        yield report
    finally:
        with methods.lock:
            for each, _ in known:
                if others := [block for block in each.blocks[thread] if block[0] is not report]:
                    each.blocks[thread] = tuple(others)
                else:
                    del each.blocks[thread]
                if not each.blocks:
                    each.forget_tensors()
        methods.release(wrapped)
