"""One step of each paper's decoder.

They hold no parameters: `RNNsearch` has them all, under the names that saved models use. Tensors
are `(B, size)` in training and `(B, beams, size)` in search, written `(..., size)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfast.core.cells import call_cell
from attnfast.core.products import call_linear

# From the bottom up, each layer's hidden state and, in an LSTM, its cell state. Luong's decoder
# adds its last attentional vector.
DecoderState = list[Tensor]
# From a query `(..., hidden)` to the context `(..., 2 * hidden)` and perhaps the weights.
Attend = Callable[[Tensor], tuple[Tensor, Tensor | None]]


class Decoder(ABC):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.cell_states = 2 if model.config.cell == "lstm" else 1

    @abstractmethod
    def step(
        self, word: Tensor, state: DecoderState, attend: Attend
    ) -> tuple[DecoderState, Tensor, Tensor | None]:
        """The new state, the features for `summarise`, and the weights."""

    @abstractmethod
    def summarise(self, features: Tensor) -> Tensor:
        """What the output layer reads, `(..., maxout)`."""

    def _update(self, inputs: Tensor, state: DecoderState) -> DecoderState:
        """Run the stack of cells, with dropout between them."""
        size = self.cell_states
        new = list(call_cell(self.model.decoder, inputs, tuple(state[:size])))
        for layer in range(1, self.model.config.layers):
            cell, own = self.model.upper_decoders[layer - 1], state[layer * size :][:size]
            new += call_cell(cell, self.model.drop(self._top(new)), tuple(own))
        return new

    def _top(self, cells: DecoderState) -> Tensor:
        return cells[-self.cell_states]


class BahdanauDecoder(Decoder):
    """Bahdanau, Cho and Bengio (2015): attend with the previous state, then update it."""

    def step(
        self, word: Tensor, state: DecoderState, attend: Attend
    ) -> tuple[DecoderState, Tensor, Tensor | None]:
        context, weights = attend(self._top(state))  # c_i, from s_(i-1)
        state = self._update(torch.cat([word, context], -1), state)  # s_i
        return state, torch.cat([self._top(state), context, word], -1), weights

    def summarise(self, features: Tensor) -> Tensor:
        halves = call_linear(self.model.maxout, features).chunk(2, -1)
        return self.model.drop(torch.maximum(*halves))  # t_i


class LuongDecoder(Decoder):
    """Luong, Pham and Manning (2015): update first, with input feeding, then attend."""

    def step(
        self, word: Tensor, state: DecoderState, attend: Attend
    ) -> tuple[DecoderState, Tensor, Tensor | None]:
        *cells, attentional = state
        cells = self._update(torch.cat([word, attentional], -1), cells)  # h_t
        context, weights = attend(self._top(cells))  # c_t
        both = torch.cat([context, self._top(cells)], -1)
        attentional = self.model.drop(call_linear(self.model.attentional, both, "tanh"))
        return [*cells, attentional], attentional, weights

    def summarise(self, features: Tensor) -> Tensor:
        return features
