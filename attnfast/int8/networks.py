"""`nn.GRU` and `nn.LSTM` with int8 weights. They are subclasses, since decoders ask which it is."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from attnfast.core import sequences
from attnfast.core.modules import weights_of
from attnfast.int8 import operators
from attnfast.int8.layers import as_matrix, check_rows, checked_state, untrainable
from attnfast.int8.storage import Int8Module, Rounder, Weight

_OPTIONS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional")


def _layer(
    first: Sequence[Any],
    second: Sequence[Any],
    rows: Tensor,
    places: Tensor | None,
    state: list[Tensor],
    reverse: bool,
) -> Sequence[Tensor]:
    """A `sequences.Layer` with these two weights. A single position has no places."""
    if places is None:
        new = operators.cell(rows, state, *first, *second)
        return new[0], *new
    gates, state = operators.input_gates(rows, *first), [x.to(rows.dtype) for x in state]
    return operators.sequence(gates, places, state, reverse, *second)


class _Network(Int8Module, nn.RNNBase):
    float_kind: Any

    def __init__(self, network: nn.GRU | nn.LSTM, rounder: Rounder) -> None:
        options = {name: getattr(network, name) for name in _OPTIONS}
        bare = self.float_kind(**options, device="meta")
        for name, _ in list(bare.named_parameters()):
            setattr(bare, name, None)  # torch keeps them in a list too
            delattr(bare, name)
        vars(self).update(bare.__getstate__(), dropout=network.dropout)
        self.store_weights(rounder, network.weight_ih_l0.dtype)  # type: ignore[arg-type]

    def weights(self) -> list[Weight]:
        """The input's weight and the hidden one, for each layer and direction."""
        return [
            Weight(f"{end[1:]}_{side}", f"weight_{kind}{end}", f"bias_{kind}{end}")
            for end in sequences.suffixes_of(self)
            for side, kind in [("", "ih"), ("hidden_", "hh")]
        ]

    def __getattr__(self, name: str) -> Any:
        for weight in self.weights() if name.startswith(("weight_", "bias_")) else ():
            if name == weight.float_name:
                return weight.as_floats(self)
            if name == weight.bias_name and self.bias:
                return getattr(self, weight.names[-1])
        return super().__getattr__(name)

    def flatten_parameters(self) -> None:
        """Do nothing, since only cuDNN needs flat weights."""

    def layers_for(self, dtype: torch.dtype) -> list[sequences.Layer]:
        """Each layer and direction, for rows of this dtype."""
        tensors = [weight.tensors(self, dtype) for weight in self.weights()]
        pairs = zip(tensors[::2], tensors[1::2], strict=True)
        return [functools.partial(_layer, *pair) for pair in pairs]

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        is_packed, is_lstm = isinstance(input, PackedSequence), self.mode == "LSTM"
        given = input.data if is_packed else input
        check_rows("input", given, self.input_size)
        batch, places = self._places_of(input)
        directions, layers = 1 + self.bidirectional, self.layers_for(given.dtype)
        shape = (len(layers), *batch, self.hidden_size)
        state = checked_state(hx, is_lstm, given, shape)
        first, dropout = [x if batch else x[:, None] for x in state], self.dropout * self.training
        rows, *last = sequences.through_layers(
            layers, directions, as_matrix(given), places, first, dropout
        )
        sources = [given, *state, *weights_of(self, *[x.names[-1] for x in self.weights()])]
        output = untrainable(rows.view(*given.shape[:-1], rows.shape[-1]), *sources)
        ends = [untrainable(x.view(shape), *sources) for x in last]
        if is_packed:
            output = input._replace(data=output)
        return output, tuple(ends) if is_lstm else ends[0]

    def _places_of(self, input: Any) -> tuple[tuple[int, ...], Tensor | None]:
        """The batch's shape, and the places for `sequences.run`: none for a single position."""
        if isinstance(input, PackedSequence):
            places = sequences.places_in_packed(input)
            return (len(places),), places
        is_batch_first, got = self.batch_first and input.dim() == 3, tuple(input.shape)
        if input.dim() not in (2, 3) or got[int(is_batch_first)] == 0:
            raise ValueError(f"input must have 2 or 3 dimensions, and a position, got shape {got}")
        shape = got[:-1]
        batch = shape[:1] if is_batch_first else shape[1:]
        if shape[int(is_batch_first)] == 1:
            return batch, None
        return batch, sequences.places_in((*shape, 1), is_batch_first)


class Int8GRU(_Network, nn.GRU):
    float_kind = nn.GRU


class Int8LSTM(_Network, nn.LSTM):
    float_kind = nn.LSTM
