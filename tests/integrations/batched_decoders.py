"""Decoders that take a batch at each call, as in a real job. None of them knows of attnfast.

`batch(source, rows, length)` draws the arguments of one call. A call gives a loss and then outputs:
in training it reads the target's tokens, and in evaluation its own.
"""

import math
import random

import torch
from torch import nn
from torch.nn import functional

from tests.integrations.decoders import Decoder


class Source:
    """Draws new inputs for the price of a copy, and leaves torch's generator to dropout."""

    def __init__(self, noise, seed):
        self.noise, self.random = noise, random.Random(seed)

    def floats(self, *shape):
        count = math.prod(shape)
        start = self.random.randrange(len(self.noise) - count)
        return self.noise[start : start + count].view(shape).clone()

    def tokens(self, words, *shape):
        return (self.floats(*shape) * 1e6).long() % words

    def shares(self, rows):
        """How much of each row is real. The longest sets the batch's length."""
        return [1.0] + [self.random.uniform(0.4, 1) for _ in range(rows - 1)]

    def real(self, rows, length):
        lengths = self.noise.new_tensor(self.shares(rows)) * length
        return torch.arange(length, device=lengths.device) < lengths[:, None]


class Teachable(Decoder):
    def decode(self, target, step, state):
        """Run step(tokens, state), which gives logits and the next state, along the target."""
        tokens, outputs = target[:, 0], []
        for expected in target.T[1:]:
            logits, state = step(tokens, state)
            outputs.append(logits)
            tokens = expected if self.training else logits.argmax(1)
        logits = torch.stack(outputs, 1)
        return functional.cross_entropy(logits.mT, target[:, 1:]), logits


class Recogniser(Teachable):
    """Scene text, after Li et al. (2019). Its mask comes from a list of Python floats."""

    def __init__(self, width=512, height=6, classes=93, steps=25):
        super().__init__()
        self.height, self.steps, self.embed = height, steps, nn.Embedding(classes, width)
        self.lower, self.upper = nn.LSTMCell(width, width), nn.LSTMCell(width, width)
        self.of_state, self.of_image = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 3, 1, 1)
        self.score, self.output = nn.Conv2d(width, 1, 1), nn.Linear(3 * width, classes)

    def batch(self, source, rows, length):
        classes, width = self.embed.weight.shape
        image = source.floats(rows, width, self.height, length)
        return image, source.tokens(classes, rows, self.steps + 1), source.shares(rows)

    def attend(self, embedded, image, holistic, lower, upper, valid_ratios, keys):
        rows, channels, height, width = image.size()
        lower = self.lower(embedded, lower)
        upper = self.upper(lower[0], upper)
        query = self.of_state(upper[0].view(rows, channels, 1, 1)).expand(-1, -1, height, width)
        keys = self.of_image(image) if keys is None else keys
        scores = self.score(torch.tanh(keys + query))
        padding = torch.zeros_like(scores)
        for row, ratio in enumerate(valid_ratios):
            padding[row, :, :, min(width, math.ceil(width * ratio)) :] = 1
        scores = scores.masked_fill(padding.bool(), float("-inf"))
        weights = scores.view(rows, -1).softmax(-1).view(rows, 1, height, width)
        context = torch.sum(torch.mul(image, weights), (2, 3))
        return self.output(torch.cat([upper[0], context, holistic], 1)), (lower, upper)

    def forward(self, image, target, valid_ratios):
        holistic, keys = image.amax(2).mean(2), self.projected(self.of_image, image)
        lower = self.lower(holistic)

        def step(letters, state):
            return self.attend(self.embed(letters), image, holistic, *state, valid_ratios, keys)

        return self.decode(target, step, (lower, self.upper(lower[0])))


class LocationAttention(nn.Module):
    def __init__(self, values, hidden, width, filters=10, reach=15):
        super().__init__()
        self.of_keys, self.of_state = nn.Linear(values, width), nn.Linear(hidden, width, False)
        self.filters = nn.Conv1d(1, filters, 2 * reach + 1, padding=reach, bias=False)
        self.of_location, self.score = nn.Linear(filters, width, False), nn.Linear(width, 1)

    def forward(self, state, encoded, real, earlier, keys):
        keys = self.of_keys(encoded) if keys is None else keys
        location = self.of_location(self.filters(earlier.unsqueeze(1)).transpose(1, 2))
        scores = self.score(torch.tanh(self.of_state(state).unsqueeze(1) + keys + location))
        weights = scores.squeeze(2).masked_fill(~real, float("-inf")).softmax(1)
        return torch.bmm(weights.unsqueeze(1), encoded), weights


class Speller(Teachable):
    """Listen, Attend and Spell, after Chan et al. (2016): a stacked `nn.LSTM` with dropout."""

    def __init__(self, hidden=1024, values=512, width=256, words=1000, steps=12):
        super().__init__()
        self.steps, self.embed, self.drop = steps, nn.Embedding(words, values), nn.Dropout(0.3)
        self.lstm = nn.LSTM(2 * values, hidden, 2, batch_first=True, dropout=0.3)
        self.attention = LocationAttention(values, hidden, width)
        layers = nn.Linear(hidden + values, values), nn.Tanh(), nn.Linear(values, words)
        self.output = nn.Sequential(*layers)

    def batch(self, source, rows, length):
        words, values = self.embed.weight.shape
        target = source.tokens(words, rows, self.steps + 1)
        return source.floats(rows, length, values), target, source.real(rows, length)

    def forward_step(self, words, hidden, context, weights, encoded, real, keys):
        embedded = self.drop(self.embed(words)).unsqueeze(1)
        output, hidden = self.lstm(torch.cat([embedded, context], 2), hidden)
        context, weights = self.attention(output[:, 0], encoded, real, weights, keys)
        return self.output(torch.cat([output, context], 2))[:, 0], (hidden, context, weights)

    def forward(self, encoded, target, real):
        keys = self.projected(self.attention.of_keys, encoded)
        first = None, torch.zeros_like(encoded[:, :1]), real / real.sum(1, keepdim=True)
        return self.decode(
            target, lambda words, x: self.forward_step(words, *x, encoded, real, keys), first
        )


class CoverageAttention(nn.Module):
    def __init__(self, hidden, width, side):
        super().__init__()
        self.of_state, self.score = nn.Linear(hidden, width), nn.Linear(width, 1)
        self.filters = nn.Conv2d(1, width, side, padding=side // 2, bias=False)
        self.of_coverage = nn.Linear(width, width, bias=False)

    def forward(self, image, keys, state, covered, real):
        coverage = self.of_coverage(self.filters(covered).permute(0, 2, 3, 1))
        summed = self.of_state(state)[:, None, None, :] + coverage + keys.permute(0, 2, 3, 1)
        energy = self.score(torch.tanh(summed))
        weights = torch.exp((energy - energy.max()).squeeze(-1)) * real
        weights = weights / (weights.sum(-1).sum(-1)[:, None, None] + 1e-10)
        return (weights[:, None] * image).sum(-1).sum(-1), covered + weights[:, None]


class FormulaReader(Teachable):
    """Handwritten maths, after Zhang et al. (2017) and Li et al. (2022), with wide coverage."""

    def __init__(self, channels=684, hidden=256, width=512, side=11, height=8, words=111, steps=20):
        super().__init__()
        self.height, self.steps, self.embed = height, steps, nn.Embedding(words, hidden)
        self.first, self.of_image = nn.Linear(channels, hidden), nn.Conv2d(channels, width, 1)
        self.cell, self.attention = (
            nn.GRUCell(hidden, hidden),
            CoverageAttention(hidden, width, side),
        )
        self.of_state, self.of_word = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)
        self.of_context, self.drop = nn.Linear(channels, hidden), nn.Dropout(0.5)
        self.output = nn.Linear(hidden, words)

    def batch(self, source, rows, length):
        image = source.floats(rows, self.first.in_features, self.height, length)
        target = source.tokens(self.embed.num_embeddings, rows, self.steps + 1)
        return image, target, source.real(rows, length)[:, None].repeat(1, self.height, 1).float()

    def step(self, words, state, covered, image, keys, real):
        embedded = self.embed(words)
        state = self.cell(embedded, state)
        context, covered = self.attention(image, keys, state, covered, real)
        summed = self.of_state(state) + self.of_word(embedded) + self.of_context(context)
        return self.output(self.drop(summed)), (state, covered)

    def forward(self, image, target, real):
        mean = (image * real[:, None]).sum((2, 3)) / real.sum((1, 2))[:, None]
        keys, first = (
            self.of_image(image),
            (self.first(mean).tanh(), torch.zeros_like(image[:, :1])),
        )
        return self.decode(target, lambda words, x: self.step(words, *x, image, keys, real), first)


class WindowedReader(Teachable):
    """It attends to a window around its last focus, which its step reads with `.item()`."""

    def __init__(self, width=512, reach=8, words=1000, steps=30):
        super().__init__()
        self.reach, self.steps, self.embed = reach, steps, nn.Embedding(words, width // 2)
        self.of_keys, self.of_state = nn.Linear(width, width), nn.Linear(width, width)
        self.score, self.cell = nn.Linear(width, 1), nn.GRUCell(width + width // 2, width)
        self.output = nn.Linear(width, words)

    def batch(self, source, rows, length):
        encoded = source.floats(rows, length, self.cell.hidden_size)
        return encoded, source.tokens(self.embed.num_embeddings, rows, self.steps + 1)

    def step(self, words, state, focus, encoded, keys):
        keys = self.of_keys(encoded) if keys is None else keys
        start = min(max(focus.item() - self.reach // 2, 0), encoded.size(1) - 2 * self.reach)
        window = slice(start, start + 2 * self.reach)
        weights = self.score(torch.tanh(self.of_state(state)[:, None] + keys[:, window])).softmax(1)
        context = (weights * encoded[:, window]).sum(1)
        state = self.cell(torch.cat([self.embed(words), context], 1), state)
        return self.output(state), (state, start + weights.mean(0).argmax())

    def forward(self, encoded, target):
        keys, first = self.projected(self.of_keys, encoded), (encoded.mean(1), target.new_zeros(()))
        return self.decode(target, lambda words, x: self.step(words, *x, encoded, keys), first)
