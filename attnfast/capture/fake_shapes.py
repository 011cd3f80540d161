"""Corrects the shapes that torch infers for recurrent layers, while a step is traced."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._decomp import decompositions

_one_layer_lstm = decompositions.one_layer_lstm


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_thnn_fused_gru_cell", "Meta"):
            library.impl("_thnn_fused_gru_cell", _gru_cell_on_cuda, "Meta")
        with mock.patch.object(decompositions, "one_layer_lstm", _lstm_layer):
            yield


def _gru_cell_on_cuda(_: Tensor, __: Tensor, hidden: Tensor, *biases: Any) -> tuple[Tensor, Tensor]:
    """Torch cannot tell the shapes of the operator that a GRU cell calls on CUDA."""
    rows, units = hidden.shape
    return hidden.new_empty(rows, units), hidden.new_empty(rows, 5 * units)


def _lstm_layer(*arguments: Any, **options: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Torch 2.11 gives an LSTM's new states an extra axis, which the traced code would see."""
    output, states = _one_layer_lstm(*arguments, **options)
    return output, tuple(x[0] if x.dim() == 3 else x for x in states)
