"""One step of each paper's decoder.

They hold no parameters: `RNNsearch` has them all, under the names that saved models use. Tensors
are `(B, size)` in training and `(B, beams, size)` in search, written `(..., size)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnfast.decoding import bound
from attnfast.decoding.bound import Parts

# From the bottom up, each layer's hidden state and, in an LSTM, its cell state. Luong's decoder
# adds its last attentional vector.
State = list[Tensor]
# From a query `(..., hidden)` to the context `(..., 2 * hidden)` and perhaps the weights.
Attend = Callable[[Tensor], tuple[Tensor, Tensor | None]]


class Decoder(ABC):
    def __init__(self, model: Any, like: Tensor | None = None) -> None:
        """A search gives a tensor `like` its states, and so has each layer bound to its kernel."""
        self.cells = [bound.cell(cell, like) for cell in (model.decoder, *model.upper_decoders)]
        self.drop = model.dropout if model.dropout.training else lambda x: x
        self.cell_states = 2 if model.config.cell == "lstm" else 1

    @abstractmethod
    def step(
        self, word: Tensor, state: State, attend: Attend
    ) -> tuple[State, Parts, Tensor | None]:
        """The new state, the features for `summarise`, and the weights."""

    @abstractmethod
    def summarise(self, features: Parts) -> Tensor:
        """What the output layer reads, `(..., maxout)`."""

    def _update(self, inputs: Parts, state: State) -> State:
        """Run the stack of cells, with dropout between them."""
        size = self.cell_states
        new = list(self.cells[0](inputs, tuple(state[:size])))
        for layer in range(1, len(self.cells)):
            own = tuple(state[layer * size : (layer + 1) * size])
            new += self.cells[layer]((self.drop(self._top(new)),), own)
        return new

    def _top(self, cells: State) -> Tensor:
        return cells[-self.cell_states]


class BahdanauDecoder(Decoder):
    """Bahdanau, Cho and Bengio (2015): attend with the previous state, then update it."""

    def __init__(self, model: Any, like: Tensor | None = None) -> None:
        super().__init__(model, like)
        self.maxout = bound.maxout(model.maxout, like)

    def step(
        self, word: Tensor, state: State, attend: Attend
    ) -> tuple[State, Parts, Tensor | None]:
        context, weights = attend(self._top(state))  # c_i, from s_(i-1)
        state = self._update((word, context), state)  # s_i
        return state, (self._top(state), context, word), weights

    def summarise(self, features: Parts) -> Tensor:
        return self.drop(self.maxout(features))  # t_i


class LuongDecoder(Decoder):
    """Luong, Pham and Manning (2015): update first, with input feeding, then attend."""

    def __init__(self, model: Any, like: Tensor | None = None) -> None:
        super().__init__(model, like)
        self.attentional = bound.linear(model.attentional, like)

    def step(
        self, word: Tensor, state: State, attend: Attend
    ) -> tuple[State, Parts, Tensor | None]:
        *cells, attentional = state
        cells = self._update((word, attentional), cells)  # h_t
        context, weights = attend(self._top(cells))  # c_t
        attentional = self.drop(self.attentional((context, self._top(cells))).tanh())
        return [*cells, attentional], (attentional,), weights

    def summarise(self, features: Parts) -> Tensor:
        return features[0]
