"""The model's side of beam search: hold the decoder's state, and score the next tokens."""

import torch
from torch import Tensor

from attnfast.rnnsearch.decoders import State
from attnfast.rnnsearch.model import RNNsearch


class Stepper:
    """Steps only the sentences and beams that are alive, so its shapes shrink as they finish."""

    def __init__(self, model: RNNsearch, source: Tensor, need_weights: bool = False) -> None:
        self.model, self.need_weights = model, need_weights
        self.memory, state = model.encode(source)
        self.state = [part[:, None] for part in state]

    def advance(self, choices: Tensor) -> tuple[Tensor, Tensor | None]:
        """Extend beams by `choices (B, beams, 2)`: a token, and the slot of the beam it follows.

        Returns log-probabilities `(B, beams, vocabulary)`, which the caller may edit, and weights.
        """
        self.state, log_probabilities, weights = self.compute(choices)
        return log_probabilities, weights

    def keep(self, rows: Tensor) -> None:
        """Go on with these of the current sentences."""
        self.memory = self.memory.select(rows)
        self.state = [part[rows] for part in self.state]

    def compute(self, choices: Tensor) -> tuple[State, Tensor, Tensor | None]:
        word = self.model.embed(choices[..., 0])
        state = [part.take_along_dim(choices[..., 1:], 1) for part in self.state]
        state, features, weights = self.model.step(word, state, self.memory, self.need_weights)
        return state, self.score(features), weights

    def score(self, features: Tensor) -> Tensor:
        return self.model.readout(features).log_softmax(-1, dtype=torch.float32)


class StaticStepper(Stepper):
    """Steps every sentence and beam in fixed buffers. On CUDA the step is replayed as a graph."""

    def __init__(
        self, model: RNNsearch, source: Tensor, beam: int, need_weights: bool = False
    ) -> None:
        super().__init__(model, source, need_weights)
        self.state = [part.repeat(1, beam, 1) for part in self.state]
        self.choices = source.new_zeros(len(source), beam, 2)
        self.rows = torch.arange(len(source), device=source.device)
        self.graph = self._capture() if source.is_cuda else None

    def advance(self, choices: Tensor) -> tuple[Tensor, Tensor | None]:
        alive = self.rows, slice(choices.shape[1])
        self.choices[alive] = choices
        if self.graph is None:
            self._run()
        else:
            self.graph.replay()
        return self.scores[alive], None if self.weights is None else self.weights[alive]

    def keep(self, rows: Tensor) -> None:
        self.rows = self.rows[rows]

    def _run(self) -> None:
        state, self.scores, self.weights = self.compute(self.choices)
        for buffer, part in zip(self.state, state, strict=True):
            buffer.copy_(part)

    def _capture(self) -> torch.cuda.CUDAGraph:
        with torch.cuda.device(self.choices.device):
            # Kernels must be loaded and compiled before capture, and away from the default stream.
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.compute(self.choices)
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph, stream=stream):
                self._run()
        return graph
