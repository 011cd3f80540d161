"""Corrects what torch infers for recurrent layers, convolutions and dropout, in a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnfast.core.compiler_internals import is_fake

_one_layer_lstm = decompositions.one_layer_lstm
_select_conv_backend = torch._C._select_conv_backend
_unrolled_network = decompositions._rnn_helper


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_thnn_fused_gru_cell", "Meta"):
            library.impl("_thnn_fused_gru_cell", _gru_cell_on_cuda, "Meta")
        with (
            mock.patch.multiple(decompositions, one_layer_lstm=_lstm_layer, _rnn_helper=_network),
            mock.patch.object(torch._C, "_select_conv_backend", _library_of_convolution),
            _idle_dropout_as_an_alias(),
        ):
            yield


@contextlib.contextmanager
def _idle_dropout_as_an_alias() -> Iterator[None]:
    """Torch 2.11 copies a fake tensor there, which hides that a later edit reaches the input."""
    operator = torch.ops.aten.dropout.default

    def around(kernel: Any) -> Any:
        return lambda x, p, train: kernel(x, p, train) if train and p != 0 else x

    kernels = {key: around(kernel) for key, kernel in operator.py_kernels.items()}
    try:
        with mock.patch.dict(operator.py_kernels, kernels):
            operator._dispatch_cache.clear()
            yield
    finally:
        operator._dispatch_cache.clear()


def _library_of_convolution(*arguments: Any, **options: Any) -> Any:
    """Torch chooses by the batch size, which changes no result, and so must not be guarded."""
    rows = arguments[0] if arguments else options["input"]
    shapes = rows.fake_mode.shape_env if is_fake(rows) else None
    with shapes.suppress_guards() if shapes else contextlib.nullcontext():
        return _select_conv_backend(*arguments, **options)


def _gru_cell_on_cuda(_: Tensor, __: Tensor, hidden: Tensor, *biases: Any) -> tuple[Tensor, Tensor]:
    """Torch cannot tell the shapes of the operator that a GRU cell calls on CUDA."""
    rows, units = hidden.shape
    return hidden.new_empty(rows, units), hidden.new_empty(rows, 5 * units)


def _network(rows: Tensor, *arguments: Any) -> tuple[Tensor, list[Any]]:
    """Torch loops over the positions, which would fix their number. One gives all the shapes."""
    time = int(arguments[-2])  # which is `batch_first`
    if not is_fake(rows) or statically_known_true(rows.shape[time] <= 1):
        return _unrolled_network(rows, *arguments)
    output, states = _unrolled_network(rows.narrow(time, 0, 1), *arguments)
    return output.expand(*rows.shape[:2], -1).contiguous(), states


def _lstm_layer(*arguments: Any, **options: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Torch 2.11 gives an LSTM's new states an extra axis, which the traced code would see."""
    output, states = _one_layer_lstm(*arguments, **options)
    return output, tuple(x[0] if x.dim() == 3 else x for x in states)
