"""Keeps the results of `once` for as long as its inputs keep their bytes.

An address or a version proves nothing: NumPy, `.data` and a CUDA graph all write without a trace.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.runtime.interpreter import span_of
from attnfast.runtime.state import CaptureState
from attnfast.training.hoisting import Once
from attnfast.training.sharing import Attachment, Computation


class CachedResults:
    """One evaluation of `once`, on private copies of its inputs."""

    def __init__(
        self,
        once: Once,
        inputs: list[Tensor],
        rows: int,
        fixed: list[int],
        sizes: list[int],
        trains: bool,
    ) -> None:
        self._has_rows, self._fixed, self.attachment = once.has_rows, fixed, None
        self.rows = self.all_rows = rows
        self._copies = [span_of(x.detach()).clone().as_strided(x.shape, x.stride()) for x in inputs]
        self._same_bytes = comparison_for(inputs)
        if trains:
            needs = [x.requires_grad for x in inputs]
            computation = Computation(lambda *x: once.function(*sizes, *x), self._copies, needs)
            self.attachment = Attachment(computation, inputs, is_first=True)
        self.whole = (
            self.attachment.results if self.attachment else once.function(*sizes, *self._copies)
        )
        self.results = self.whole  # with the rows of the latest call

    def serves(self, inputs: list[Tensor], rows: int, fixed: list[int]) -> bool:
        attachment = self.attachment
        if rows > self.all_rows or fixed != self._fixed:
            return False
        is_detached = attachment is not None and not attachment.leads_to(inputs)
        if (is_detached and rows != self.all_rows) or not self._same_bytes(inputs, self._copies):
            return False
        if attachment is not None and is_detached:
            self.attachment = Attachment(attachment.computation, inputs, is_first=False)
            self.whole = self.attachment.results
        if is_detached or rows != self.rows:
            self.rows, pairs = rows, zip(self.whole, self._has_rows, strict=True)
            is_part = rows != self.all_rows
            self.results = [
                x[: len(x) // self.all_rows * rows] if has_rows and is_part else x
                for x, has_rows in pairs
            ]
        return True


def cached_results(
    once: Once, state: CaptureState, arguments: Sequence[Any], symbols: Sequence[int], trains: bool
) -> CachedResults:
    inputs = [arguments[at] for at in once.inputs]
    rows = 1 if once.rows is None else symbols[once.rows]
    fixed, known = [symbols[at] for at in once.fixed], state.shared.get(once.identity)
    if known is not None and known.serves(inputs, rows, fixed):
        state.notes += once.notes
    else:
        known = state.shared[once.identity] = state.cached = state.runner = None  # to free it
        known = CachedResults(once, inputs, rows, fixed, once.sizes(*symbols), trains)
        state.shared[once.identity] = known
    if known is not state.cached:
        state.cached, state.runner = known, None
    return known


def comparison_for(tensors: list[Tensor]) -> Callable[[list[Tensor], list[Tensor]], bool]:
    """Of such tensors with copies, which have their strides and may have more rows."""
    backend: Any = backends.for_decoding("cpu")
    is_native = backend is not None and all(x.is_cpu for x in tensors)
    return backend.same_bytes if is_native else same_bytes_in_torch


def same_bytes_in_torch(tensors: list[Tensor], copies: list[Tensor]) -> bool:
    """It compares on the device, and waits for one flag."""
    differs: Any = False
    for tensor, copy in zip(tensors, copies, strict=True):
        own, kept = (span_of(x.detach()).view(torch.uint8) for x in (tensor, copy))
        differs = (own != kept[: len(own)]).any() | differs
    return not differs
