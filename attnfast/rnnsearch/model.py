"""RNNsearch (Bahdanau, Cho and Bengio, 2015) and its baseline without attention, RNNencdec.

Shapes: B sentences, m source tokens, T target tokens. The decoder's tensors are `(B, size)` in
training and `(B, beams, size)` in search, written `(..., size)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from attnfast import AdditiveAttention, Memory
from attnfast.rnnsearch.config import PAD, START, ModelConfig


def pad(sentences: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Stack token lists as `(B, longest)`, filled with PAD."""
    longest = max(map(len, sentences))
    rows = [[*tokens, *[PAD] * (longest - len(tokens))] for tokens in sentences]
    return torch.tensor(rows, device=device)


@dataclass(frozen=True)
class FixedContext:
    """All that RNNencdec keeps of its sources: one vector each, `(B, 2 * hidden)`."""

    vector: Tensor

    def select(self, index: Tensor) -> "FixedContext":
        return FixedContext(self.vector[index])


class RNNsearch(nn.Module):
    """A bidirectional GRU encoder, and a GRU decoder that attends to its states."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        embedding, hidden, context = config.embedding, config.hidden, 2 * config.hidden
        self.source_embedding = nn.Embedding(config.source_vocabulary, embedding)
        self.target_embedding = nn.Embedding(config.target_vocabulary, embedding)
        self.encoder = nn.GRU(embedding, hidden, batch_first=True, bidirectional=True)
        self.first_state = nn.Linear(hidden, hidden)
        self.decoder = nn.GRUCell(embedding + context, hidden)
        self.maxout = nn.Linear(hidden + context + embedding, 2 * config.maxout)
        self.output = nn.Linear(config.maxout, config.target_vocabulary)
        self.dropout = nn.Dropout(config.dropout)
        self.attention = (
            AdditiveAttention(hidden, context, hidden) if config.attention == "additive" else None
        )
        for table in (self.source_embedding, self.target_embedding):
            nn.init.normal_(table.weight, std=embedding**-0.5)
        if config.maxout == embedding:
            self.output.weight = self.target_embedding.weight

    @property
    def device(self) -> torch.device:
        return self.output.weight.device

    def encode(self, source: Tensor) -> tuple[Memory | FixedContext, Tensor]:
        """Read padded tokens `(B, m)`; return their memory and the first state `(B, hidden)`."""
        lengths = (source != PAD).sum(1).cpu()
        words = self._embed(self.source_embedding, source)
        packed = pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
        packed, (forward_at_last_word, backward_at_first_word) = self.encoder(packed)
        state = torch.tanh(self.first_state(backward_at_first_word))
        if self.attention is None:
            summary = torch.cat([forward_at_last_word, backward_at_first_word], -1)
            return FixedContext(self.dropout(summary)), state
        annotations, _ = pad_packed_sequence(packed, batch_first=True)
        return self.attention.prepare(self.dropout(annotations), key_lengths=lengths), state

    def embed(self, target: Tensor) -> Tensor:
        """Turn target tokens `(...)` into vectors `(..., embedding)`."""
        return self._embed(self.target_embedding, target)

    def step(
        self, word: Tensor, state: Tensor, memory: Memory | FixedContext, need_weights: bool = False
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Attend with the previous state, then update it from the previous word and the context.

        Returns the state `(..., hidden)`, the context `(..., 2 * hidden)` and, if they are asked
        for and the model attends, the weights `(..., m)`.
        """
        if isinstance(memory, FixedContext):
            vector = memory.vector if state.dim() == 2 else memory.vector[:, None]
            context, weights = vector.expand(*state.shape[:-1], -1), None
        else:
            assert self.attention is not None
            context, weights = self.attention(state, memory, need_weights=need_weights)
        inputs = torch.cat([word, context], -1)
        state = self.decoder(inputs.flatten(0, -2), state.flatten(0, -2)).view_as(state)
        return state, context, weights

    def readout(self, state: Tensor, context: Tensor, word: Tensor) -> Tensor:
        """Score the next token, `(..., target_vocabulary)`, through one maxout layer."""
        first, second = self.maxout(torch.cat([state, context, word], -1)).chunk(2, -1)
        return self.output(self.dropout(torch.maximum(first, second)))

    def forward(self, source: Tensor, target: Tensor, teacher_forcing: float = 1.0) -> Tensor:
        """Return the logits of `target[target != PAD]`, from `source (B, m)` and `target (B, T)`.

        Each previous word is the true one with probability `teacher_forcing`, and otherwise the
        model's own best guess.
        """
        memory, state = self.encode(source)
        previous = nn.functional.pad(target[:, :-1], (1, 0), value=START)
        steps: list[tuple[Tensor, Tensor, Tensor]] = []
        for word in self.embed(previous).unbind(1):
            if steps and teacher_forcing < 1:
                with torch.no_grad():
                    guess = self.readout(*steps[-1]).argmax(-1)
                forced = torch.rand(len(word), 1, device=word.device) < teacher_forcing
                word = torch.where(forced, word, self.embed(guess))
            state, context, _ = self.step(word, state, memory)
            steps.append((state, context, word))
        # The readout does not feed the recurrence, so it runs once, and skips the padding.
        real = (target != PAD).flatten().nonzero().squeeze(1)
        columns = (torch.stack(column, 1).flatten(0, 1) for column in zip(*steps, strict=True))
        return self.readout(*(column.index_select(0, real) for column in columns))

    def _embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        # The table is small enough to serve as an output layer; the GRUs want unit variance.
        return self.dropout(table(tokens) * self.config.embedding**0.5)
