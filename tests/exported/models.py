"""Models with encoders, on attnfast's layers and in the ways that people write them."""

import collections
import dataclasses
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import attnfast
from tests.exported.common import WIDTH, WORDS, Model, mask_of


class Masked(Model):
    def inputs(self, batch, keys):
        frames, lengths = super().inputs(batch, keys)
        return frames, mask_of(frames, lengths)

    def encode(self, frames, mask):
        return frames.mean(1), self.attention.prepare(frames, mask=mask)


class TimeFirst(Model):
    def build(self):
        self.attention = attnfast.AdditiveAttention(WIDTH, WIDTH, 5, batch_first=False)
        self.listen = nn.GRU(WIDTH, WIDTH)

    def inputs(self, batch, keys):
        frames, lengths = super().inputs(batch, keys)
        return frames.transpose(0, 1), lengths

    def encode(self, frames, lengths):
        heard, last = self.listen(frames)
        return last[0], self.attention.prepare(heard, key_lengths=lengths)

    def attend(self, hidden, memory):
        return self.attention(hidden.transpose(0, 1), memory)[0].transpose(0, 1)


class Luong(Model):
    def build(self):
        sizes = {"concat": {"attention_dim": 5}, "location": {"max_length": 40}}.get(self.score, {})
        self.attention = attnfast.LuongAttention(WIDTH, WIDTH, score=self.score, **sizes)


class Multihead(Model):
    def build(self):
        self.attention = attnfast.MultiheadAttention(WIDTH, 2, batch_first=True, score=self.score)

    def encode(self, frames, lengths):
        padding = ~mask_of(frames, lengths)
        return frames.mean(1), self.attention.prepare(frames, key_padding_mask=padding)


class LocationSensitive(Model):
    def build(self):
        self.attention = attnfast.LocationSensitiveAttention(*[WIDTH] * 3, filters=3, kernel_size=5)

    def encode(self, frames, lengths):
        return *super().encode(frames, lengths), frames.new_zeros(len(frames), 2, frames.shape[1])

    def step(self, tokens, state):
        hidden, memory, history = state
        context, weights, history = self.attention(hidden, memory, state=history)
        hidden = self.advance(tokens, context, hidden)
        return hidden, (hidden, memory, history), {"weights": weights, "fed": (tokens, None)}


class Pointer(Model):
    """Its vocabulary is the positions of its input."""

    fewest_keys = 2  # for the start

    def build(self):
        self.attention = attnfast.PointerAttention(WIDTH, WIDTH, WIDTH, clip=5, glimpses=1)
        self.output = nn.Identity()

    def encode(self, frames, lengths):
        return frames, mask_of(frames, lengths), self.attention.prepare(frames)

    def step(self, tokens, state):
        frames, is_open, memory = state
        numbers = torch.arange(frames.shape[2])
        here = numbers == tokens[..., None]
        is_open = (is_open & ~here) | (numbers == 0)
        query = (here[..., None] * frames).sum(2)
        return self.attention(query, memory, mask=is_open), (frames, is_open, memory)


class Recurrent(Model):
    def build(self):
        self.read = nn.Embedding(WORDS, WIDTH)
        self.listen = self.kind(WIDTH, WIDTH // 2, 2, batch_first=True, bidirectional=True)

    def inputs(self, batch, keys):
        return torch.randint(WORDS, (batch, keys)), super().inputs(batch, keys)[1]

    def encode(self, words, lengths):
        return super().encode(self.listen(self.read(words))[0], lengths)


class Subsampling(Model):
    fewest_keys = 9

    def build(self):
        self.first, self.second = (nn.Conv1d(WIDTH, WIDTH, 3, 2, padding) for padding in (1, 0))

    def encode(self, frames, lengths):
        frames = self.second(self.first(frames.mT).relu()).mT
        return super().encode(frames, (((lengths + 1) // 2 - 1) // 2).clamp(min=1))


class Listener(LocationSensitive):
    """Its state has as many positions as a strided convolution leaves."""

    fewest_keys = 3

    def build(self):
        super().build()
        self.subsample, self.norm = nn.Conv1d(WIDTH, WIDTH, 3, 2, 1), nn.LayerNorm(WIDTH)
        self.listen = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def encode(self, frames, lengths):
        heard, _ = self.listen(self.norm(self.subsample(frames.mT).mT.relu()))
        return super().encode(heard, (lengths + 1) // 2)


class Image(Model):
    def build(self):
        self.see = nn.Sequential(
            nn.Conv2d(1, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH), nn.ReLU()
        )

    def inputs(self, batch, keys):
        return (torch.randn(batch, 1, keys // 3 + 1, keys),)

    def encode(self, image):
        regions = self.see(image).flatten(2).mT
        return regions.mean(1), self.attention.prepare(regions)


class OnlyAMemory(Model):
    def encode(self, frames, lengths):
        return super().encode(frames, lengths)[1]

    def step(self, tokens, memory):
        return self.attend(self.embed(tokens), memory) + self.embed(tokens), memory


@dataclasses.dataclass
class Batch:
    frames: torch.Tensor
    lengths: torch.Tensor
    speaker: None = None


Carried = collections.namedtuple("Carried", "hidden nothing")


class Nested(Model):
    def inputs(self, batch, keys):
        extras = {"scale": 0.5, "skip": 0, "mode": "mean", "unused": torch.zeros(keys, 2)}
        return Batch(*super().inputs(batch, keys)), extras, None, True

    def encode(self, batch, extras, nothing, flag):
        frames = batch.frames[:, extras["skip"] :] * extras["scale"] * (2 if flag else 3)
        hidden = getattr(frames, extras["mode"])(1)
        memory = self.attention.prepare(frames, key_lengths=batch.lengths)
        return {"carried": Carried(hidden, nothing), "memories": [memory]}

    def step(self, tokens, state):
        hidden, _ = super().step(tokens, (state["carried"].hidden, state["memories"][0]))
        return hidden, state | {"carried": Carried(hidden, None)}


class InPlace(Model):
    def encode(self, frames, lengths):
        frames = (frames + 1).mul_(2)
        return *super().encode(frames, lengths), torch.zeros(len(frames), WORDS)

    def step(self, tokens, state):
        hidden, memory, counts = state
        counts.scatter_add_(2, tokens[..., None], torch.ones_like(counts))
        hidden.copy_(self.advance(tokens, self.attend(hidden, memory), hidden))
        hidden[..., :2] -= counts[..., 1:3]
        return hidden, state


class SharedWeights(Model):
    """A tied output, a transposed and a sliced weight, a buffer, and both kinds of weight norm."""

    def build(self):
        self.output.weight = self.embed.weight
        self.turn = nn.Parameter(torch.empty(WIDTH, WIDTH).T)
        self.register_buffer("shifts", torch.randn(4, 2 * WIDTH))
        self.normed = parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.attention = attnfast.AdditiveAttention(WIDTH, WIDTH, WIDTH, normalize=True)

    def attend(self, hidden, memory):
        query = functional.linear(self.normed(hidden @ self.turn), self.turn.T)
        return super().attend(query + self.shifts[2, ::2], memory)


class Twins(Model):
    """One tensor stands twice in its first state, and an input is a part of it as it came."""

    def inputs(self, batch, keys):
        return *super().inputs(batch, keys), torch.randn(batch, WIDTH)

    def encode(self, frames, lengths, hidden):
        return hidden, hidden, hidden[:, :1].expand(-1, 3), super().encode(frames, lengths)[1]

    def step(self, tokens, state):
        hidden, before, fixed, memory = state
        new = self.advance(tokens, self.attend(before, memory), hidden)
        return new * fixed.sum(-1, keepdim=True), (new, hidden, fixed, memory)


class Scaled(Model):
    fewest_keys = 2  # as with any arithmetic that Dynamo might have simplified

    def attend(self, hidden, memory):
        context, weights = self.attention(hidden, memory)
        return context * weights.shape[-1] ** -0.5 + 1 / weights.shape[-1]


class Positions(Model):
    def build(self):
        self.places = nn.Parameter(torch.empty(40, WIDTH))

    def encode(self, frames, lengths):
        return super().encode(frames + self.places[: frames.shape[1]], lengths)


class LearnedStart(Model):
    def build(self):
        self.first = nn.Parameter(torch.empty(WIDTH))

    def encode(self, frames, lengths):
        return self.first.expand(len(frames), -1), super().encode(frames, lengths)[1]


MODELS = {
    "key_lengths": Model,
    "mask": Masked,
    "time first": TimeFirst,
    **{f"luong {x}": partial(Luong, score=x) for x in ("dot", "general", "concat", "location")},
    **{f"multihead {x}": partial(Multihead, score=x) for x in ("scaled_dot", "additive")},
    "location sensitive": LocationSensitive,
    "pointer": Pointer,
    "gru": partial(Recurrent, kind=nn.GRU),
    "lstm": partial(Recurrent, kind=nn.LSTM),
    "subsampling": Subsampling,
    "listener": Listener,
    "image": Image,
    "only a memory": OnlyAMemory,
    "nested": Nested,
    "in place": InPlace,
    "shared weights": SharedWeights,
    "twins": Twins,
    "scaled": Scaled,
    "positions": Positions,
    "learned start": LearnedStart,
}
