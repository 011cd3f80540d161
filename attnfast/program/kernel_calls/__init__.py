"""Turns an operation into the kernel calls that do its work, where there are any."""

from attnfast.program.ir import Operation, views_in
from attnfast.program.kernel_calls import indexing, layers, products, reductions, strided
from attnfast.program.kernel_calls.base import FLOATS, Calls, KernelCall, Scalar, Unserved, require
from attnfast.program.kernel_calls.speed import torch_is_faster

__all__ = ["FLOATS", "KernelCall", "Scalar", "calls_for", "torch_is_faster"]

_RULES = layers.RULES | strided.RULES | reductions.RULES | indexing.RULES | products.RULES
_WITH_INDICES = {*layers.WITH_INDICES, *indexing.WITH_INDICES}


def calls_for(operation: Operation) -> Calls | None:
    views = views_in(operation)
    if operation.kind == "attend" and not operation.arguments["need_weights"]:
        views.pop()  # an empty tensor stands for them
    if operation.kind not in _RULES or any(0 in x.shape for x in views):
        return None
    try:
        require(not (operation.is_past_retry and operation.kind in _WITH_INDICES))
        return _RULES[operation.kind](operation, *operation.arguments.values())
    except Unserved:
        return None
