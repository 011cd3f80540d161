"""RNNsearch (Bahdanau, Cho and Bengio, 2015) and its baseline without attention, RNNencdec.

With one of Luong's scores, the decoder is that of Luong, Pham and Manning (2015).

Shapes: B sentences, m source tokens, T target tokens. The decoder's tensors are `(B, size)` in
training and `(B, beams, size)` in search, written `(..., size)`.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from attnfast.core.deferred import weights as deferred_weights
from attnfast.core.products import call_linear
from attnfast.core.recurrence import train_packed
from attnfast.core.routing import is_traced_for_search
from attnfast.core.sequences import run_network, trace_network
from attnfast.int8.networks import Int8GRU, Int8LSTM
from attnfast.layers import AdditiveAttention, LuongAttention
from attnfast.memory import Memory
from attnfast.rnnsearch.batching import padded
from attnfast.rnnsearch.config import PAD, START, ModelConfig
from attnfast.rnnsearch.decoders import BahdanauDecoder, Decoder, DecoderState, LuongDecoder


def pad(sentences: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Stack token lists as `(B, longest)`, filled with PAD."""
    return torch.tensor(padded(sentences), device=device)


def without_underflow(device_type: str) -> contextlib.AbstractContextManager[object]:
    """Under any autocast cuDNN runs recurrent layers in float16, where small gradients become 0.

    Training in float16 has a loss scaler against that. In bfloat16 it has none, so autocast stops.
    """
    if device_type == "cuda" and torch.get_autocast_dtype("cuda") == torch.bfloat16:
        return torch.autocast("cuda", enabled=False)
    return contextlib.nullcontext()


@dataclass(frozen=True)
class FixedContext:
    """All that RNNencdec keeps of its sources: one vector each, `(B, 2 * hidden)`."""

    vector: Tensor

    def select(self, index: Tensor | Sequence[int]) -> "FixedContext":
        return FixedContext(self.vector[index])


class RNNsearch(nn.Module):
    """A bidirectional recurrent encoder, and a recurrent decoder that attends to its states."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        embedding, hidden, context = config.embedding, config.hidden, 2 * config.hidden
        network, cell = (nn.LSTM, nn.LSTMCell) if config.cell == "lstm" else (nn.GRU, nn.GRUCell)
        self.source_embedding = nn.Embedding(config.source_vocabulary, embedding)
        self.target_embedding = nn.Embedding(config.target_vocabulary, embedding)
        self.encoder = network(
            embedding,
            hidden,
            config.layers,
            batch_first=True,
            dropout=config.dropout if config.layers > 1 else 0.0,
            bidirectional=True,
        )
        self.first_state = nn.Linear(hidden, config.layers * hidden)
        self.decoder = cell(embedding + (config.maxout if config.luong else context), hidden)
        self.upper_decoders = nn.ModuleList(cell(hidden, hidden) for _ in range(config.layers - 1))
        if config.luong:
            self.attentional = nn.Linear(context + hidden, config.maxout, bias=False)
        else:
            self.maxout = nn.Linear(hidden + context + embedding, 2 * config.maxout)
        self.output = nn.Linear(config.maxout, config.target_vocabulary)
        self.dropout = nn.Dropout(config.dropout)
        self.attention = _attention(config)
        for table in (self.source_embedding, self.target_embedding):
            nn.init.normal_(table.weight, std=embedding**-0.5)
        if config.maxout == embedding:
            self.output.weight = self.target_embedding.weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _decoding(self) -> Decoder:
        return (LuongDecoder if self.config.luong else BahdanauDecoder)(self)

    def drop(self, x: Tensor) -> Tensor:
        dropout = self.dropout
        return dropout(x) if dropout.training else x

    def encode(
        self, source: Tensor, multiple: int = 1
    ) -> tuple[Memory | FixedContext, DecoderState]:
        """Read padded tokens `(B, m)`; return their memory and the decoder's first state.

        The memory is padded to a multiple of this many tokens.
        """
        lengths = (source != PAD).sum(1).cpu()
        states = self._read(self._embed(self.source_embedding, source), lengths)
        lstm = self.config.cell == "lstm"
        forward, backward = states.chunk(2, -1)
        backward_at_first_word = backward[:, 0]

        first = call_linear(self.first_state, backward_at_first_word).tanh()
        state: DecoderState = []
        for hidden in first.chunk(self.config.layers, -1):
            state += [hidden, torch.zeros_like(hidden)] if lstm else [hidden]
        if self.config.luong:
            state.append(first.new_zeros(len(first), self.config.maxout))

        if self.attention is None:
            last = (lengths - 1).to(source.device)[:, None, None].expand(-1, 1, forward.shape[-1])
            forward_at_last_word = forward.gather(1, last)[:, 0]
            summary = torch.cat([forward_at_last_word, backward_at_first_word], -1)
            return FixedContext(self.drop(summary)), state
        if missing := -states.shape[1] % multiple:
            states = nn.functional.pad(states, (0, 0, 0, missing))
        keys = values = self.drop(states)
        if self.attention.key_dim == self.config.hidden:
            keys = torch.add(*values.chunk(2, -1))
        if is_traced_for_search():  # a Program neither checks lengths nor branches on sizes
            mask = torch.arange(keys.shape[1], device=lengths.device) < lengths[:, None]
            return self.attention.prepare(keys, values, mask=mask.to(keys.device)), state
        # One sentence has no padding to mask. A graph needs the same tensors for every source.
        is_whole = len(source) == 1 and multiple == 1
        return self.attention.prepare(
            keys, values, key_lengths=None if is_whole else lengths
        ), state

    def embed(self, target: Tensor) -> Tensor:
        """Turn target tokens `(...)` into vectors `(..., embedding)`."""
        return self._embed(self.target_embedding, target)

    def step(
        self,
        word: Tensor,
        state: DecoderState,
        memory: Memory | FixedContext,
        need_weights: bool = False,
    ) -> tuple[DecoderState, Tensor, Tensor | None]:
        """Read the previous word `(..., embedding)`.

        Returns the new state, the features for `readout` and, if they are asked for and the model
        attends, the weights `(..., m)`.
        """
        attend = functools.partial(self._attend, memory=memory, need_weights=need_weights)
        return self._decoding().step(word, state, attend)

    def summarise(self, features: Tensor) -> Tensor:
        """What the output layer reads, `(..., maxout)`."""
        return self._decoding().summarise(features)

    def readout(self, features: Tensor) -> Tensor:
        """Score the next token, `(..., target_vocabulary)`."""
        if self.training:
            return call_linear(self.output, self.summarise(features))
        return self.output(self.summarise(features))

    def forward(self, source: Tensor, target: Tensor, teacher_forcing: float = 1.0) -> Tensor:
        """Return the logits of `target[target != PAD]`, from `source (B, m)` and `target (B, T)`.

        Each previous word is the true one with probability `teacher_forcing`, and otherwise the
        model's own best guess.
        """
        previous = nn.functional.pad(target[:, :-1], (1, 0), value=START)
        steps: list[Tensor] = []
        with (
            contextlib.nullcontext()
            if torch.compiler.is_compiling()
            else deferred_weights.deferring({})
        ):
            memory, state = self.encode(source)
            for word in self.embed(previous).unbind(1):
                if steps and teacher_forcing < 1:
                    with torch.no_grad():
                        guess = self.readout(steps[-1]).argmax(-1)
                    forced = torch.rand(len(word), 1, device=word.device) < teacher_forcing
                    word = torch.where(forced, word, self.embed(guess))
                state, features, _ = self.step(word, state, memory)
                steps.append(features)
        # The readout does not feed the recurrence, so it runs once, and skips the padding.
        real = (target != PAD).flatten().nonzero().squeeze(1)
        return self.readout(torch.stack(steps, 1).flatten(0, 1).index_select(0, real))

    def _read(self, words: Tensor, lengths: Tensor) -> Tensor:
        """The encoder's states `(B, longest, 2 * hidden)`, with zeros as padding.

        A Program cannot read the lengths, so there the states are as many as the words.
        """
        is_for_kernels = words.is_cpu and is_traced_for_search()
        if is_for_kernels and (states := trace_network(self.encoder, words, lengths)) is not None:
            return states
        if not torch.compiler.is_compiling() and min(listed := lengths.tolist()) > 0:
            states = run_network(self.encoder, words[:, : max(listed)], lengths)
            if states is not None:
                return states
            packing_is_slow = words.is_cuda or isinstance(self.encoder, Int8GRU | Int8LSTM)
            if packing_is_slow and min(listed) == words.shape[1]:
                with without_underflow(words.device.type):
                    return self.encoder(words)[0]  # there is no padding to pack away
        packed = pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
        if (trained := train_packed(self.encoder, packed)) is not None:
            return pad_packed_sequence(trained, batch_first=True)[0]
        with without_underflow(words.device.type):
            return pad_packed_sequence(self.encoder(packed)[0], batch_first=True)[0]

    def _embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        # The table is small enough to serve as an output layer; the cells want unit variance.
        return self.drop(table(tokens) * self.config.embedding**0.5)

    def _attend(
        self, query: Tensor, memory: Memory | FixedContext, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(memory, FixedContext):
            vector = memory.vector if query.dim() == 2 else memory.vector[:, None]
            return vector.expand(*query.shape[:-1], -1), None
        assert self.attention is not None
        return self.attention(query, memory, need_weights=need_weights)


def _attention(config: ModelConfig) -> AdditiveAttention | LuongAttention | None:
    hidden = config.hidden
    if config.luong:
        # A dot product needs keys as wide as the query, so `encode` sums the two directions.
        width = hidden if config.attention.endswith("dot") else 2 * hidden
        return LuongAttention(hidden, width, score=config.attention, max_length=config.locations)
    return AdditiveAttention(hidden, 2 * hidden, hidden) if config.attention == "additive" else None
