"""Corrects the shapes that torch infers for recurrent layers, while a step is traced."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    with _gru_cell_on_cuda(), _lstm_states():
        yield


@contextlib.contextmanager
def _gru_cell_on_cuda() -> Iterator[None]:
    """Torch cannot tell the shapes of the operator that a GRU cell calls on CUDA."""

    def shapes(_: Tensor, __: Tensor, hidden: Tensor, *biases: Any) -> tuple[Tensor, Tensor]:
        rows, units = hidden.shape
        return hidden.new_empty(rows, units), hidden.new_empty(rows, 5 * units)

    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_thnn_fused_gru_cell", "Meta"):
            library.impl("_thnn_fused_gru_cell", shapes, "Meta")
        yield


@contextlib.contextmanager
def _lstm_states() -> Iterator[None]:
    """Torch 2.11 gives an LSTM's new states an extra axis, which the traced code would see."""
    original = decompositions.one_layer_lstm

    def one_layer_lstm(*arguments: Any, **options: Any) -> Any:
        output, states = original(*arguments, **options)
        return output, tuple(x[0] if x.dim() == 3 else x for x in states)

    decompositions.one_layer_lstm = one_layer_lstm
    try:
        yield
    finally:
        decompositions.one_layer_lstm = original
