"""A decoder that knows nothing of attnfast, for the demo to run inside the fused block."""

import torch
from torch import Tensor, nn


class PlainDecoder(nn.Module):
    """As tutorials write it: the keys are projected again at every step."""

    def __init__(self, width: int, words: int) -> None:
        super().__init__()
        self.embed, self.cell = nn.Embedding(words, width), nn.GRUCell(2 * width, width)
        self.of_state, self.of_keys = nn.Linear(width, width), nn.Linear(width, width)
        self.score, self.output = nn.Linear(width, 1), nn.Linear(width, words)

    def step(self, token: Tensor, state: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.score(torch.tanh(self.of_state(state)[:, None] + self.of_keys(encoded)))
        context = scores.softmax(1).mT.bmm(encoded)[:, 0]
        state = self.cell(torch.cat([self.embed(token), context], 1), state)
        return self.output(state), state

    def forward(self, encoded: Tensor, tokens: Tensor) -> Tensor:
        """(B, m, width) and (B, steps) -> logits (B, steps, words)"""
        state, steps = encoded.mean(1), []
        for token in tokens.unbind(1):
            logits, state = self.step(token, state, encoded)
            steps.append(logits)
        return torch.stack(steps, 1)
