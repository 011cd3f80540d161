"""One step of each paper's decoder.

They hold no parameters: `RNNsearch` has them all, under the names that saved models use. Tensors
are `(B, size)` in training and `(B, beams, size)` in search, written `(..., size)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# From the bottom up, each layer's hidden state and, in an LSTM, its cell state. Luong's decoder
# adds its last attentional vector.
State = list[Tensor]
# From a query `(..., hidden)` to the context `(..., 2 * hidden)` and perhaps the weights.
Attend = Callable[[Tensor], tuple[Tensor, Tensor | None]]


class Decoder(ABC):
    def __init__(self, model: Any) -> None:
        self.model = model

    def start(self, cells: State) -> State:
        """The first state, given that of the cells."""
        return cells

    @abstractmethod
    def step(
        self, word: Tensor, state: State, attend: Attend
    ) -> tuple[State, Tensor, Tensor | None]:
        """The new state, the features for `summarise`, and the weights."""

    def summarise(self, features: Tensor) -> Tensor:
        """What the output layer reads, `(..., maxout)`."""
        return features

    def _update(self, inputs: Tensor, cells: State) -> State:
        """Run the stack of cells, with dropout between them."""
        model = self.model
        old = (part.flatten(0, -2) for part in cells)
        new: State = []
        for cell in (model.decoder, *model.upper_decoders):
            inputs = model.dropout(self._top(new)) if new else inputs.flatten(0, -2)
            if model.config.cell == "lstm":
                new += cell(inputs, (next(old), next(old)))
            else:
                new.append(cell(inputs, next(old)))
        return [part.view_as(cells[0]) for part in new]

    def _top(self, cells: State) -> Tensor:
        return cells[-2 if self.model.config.cell == "lstm" else -1]


class BahdanauDecoder(Decoder):
    """Bahdanau, Cho and Bengio (2015): attend with the previous state, then update it."""

    def step(
        self, word: Tensor, state: State, attend: Attend
    ) -> tuple[State, Tensor, Tensor | None]:
        context, weights = attend(self._top(state))  # c_i, from s_(i-1)
        state = self._update(torch.cat([word, context], -1), state)  # s_i
        return state, torch.cat([self._top(state), context, word], -1), weights

    def summarise(self, features: Tensor) -> Tensor:
        pairs = self.model.maxout(features).chunk(2, -1)  # (..., maxout) each
        return self.model.dropout(torch.maximum(*pairs))  # t_i


class LuongDecoder(Decoder):
    """Luong, Pham and Manning (2015): update first, with input feeding, then attend."""

    def start(self, cells: State) -> State:
        return [*cells, cells[0].new_zeros(cells[0].shape[0], self.model.config.maxout)]

    def step(
        self, word: Tensor, state: State, attend: Attend
    ) -> tuple[State, Tensor, Tensor | None]:
        *cells, attentional = state
        cells = self._update(torch.cat([word, attentional], -1), cells)  # h_t
        context, weights = attend(self._top(cells))  # c_t
        attentional = self.model.attentional(torch.cat([context, self._top(cells)], -1)).tanh()
        attentional = self.model.dropout(attentional)  # (..., maxout)
        return [*cells, attentional], attentional, weights
