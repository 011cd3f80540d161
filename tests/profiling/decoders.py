"""A small decoder to profile, whose attention is a submodule, and ways to run it."""

import inspect
import time

import torch
from torch import nn

import attnfast

BATCH, WIDTH, WORDS, STEPS = 2, 32, 50, 8


def line_of(function, text):
    """As a profile names it: the first of a function's lines that has this text."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(at for at, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function).rpartition('/')[2]}:{number}"


class Sleep(nn.Module):
    def forward(self, x):
        time.sleep(0.004)
        return x


class Heavy(nn.Module):
    """A delay that can be compiled, and has no weights."""

    def forward(self, x):
        spread = x.flatten()[:, None] * torch.ones(1, 700, device=x.device)
        return x + 0 * (spread.T @ spread).sin().sum()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.of_state, self.of_keys = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score = nn.Linear(WIDTH, 1)

    def forward(self, state, encoded):
        keys = self.of_keys(encoded)
        scores = self.score(torch.tanh(self.of_state(state)[:, None] + keys))
        return scores.softmax(1).mT.bmm(encoded)[:, 0]


class Decoder(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        self.attention, self.extras = Attention(), nn.Sequential(*[extra] * bool(extra))
        self.embed, self.cell = nn.Embedding(WORDS, WIDTH), nn.GRUCell(2 * WIDTH, WIDTH)
        self.output = nn.Linear(WIDTH, WORDS)

    def step(self, tokens, state, encoded):
        context = self.extras(self.attention(state, encoded))
        return self.cell(torch.cat([self.embed(tokens), context], 1), state)

    def forward(self, encoded, tokens):
        state, logits = encoded[:, -1].clone(), []
        for own in tokens:
            logits.append(self.output(state := self.step(own, state, encoded)))
        return torch.stack(logits)


class Model(nn.Module):
    """The decoder is not the root, so a part's path is longer than its step knows."""

    def __init__(self, extra=None):
        super().__init__()
        self.decoder = Decoder(extra)


def inputs(model, length):
    device = model.decoder.output.weight.device
    tokens = torch.randint(WORDS, (STEPS, BATCH), device=device)
    return torch.randn(BATCH, length, WIDTH, device=device), tokens


def decoding(model, length=20):
    given = inputs(model, length)
    return torch.no_grad()(lambda: model.decoder(*given))


def training(model, length=20):
    given = inputs(model, length)
    return lambda: model.decoder(*given).square().mean().backward()


def search_of(model):
    """Its step is a closure, which reaches the decoder without the model."""
    decoder = model.decoder

    def step(tokens, state):
        hidden, encoded = state
        new = decoder.step(tokens.flatten(), hidden.flatten(0, 1), encoded.flatten(0, 1))
        return new.view_as(hidden), (new.view_as(hidden), encoded)

    return step, decoder.output


SEARCH = {"start": 1, "end": 0, "beam": 3, "min_length": STEPS - 1, "max_length": STEPS - 1}


def generating(model, length=20, **options):
    (step, output), (encoded, _) = search_of(model), inputs(model, length)
    return lambda: attnfast.generate(step, (encoded[:, -1], encoded), output, **SEARCH, **options)


def measured(model, run):
    (result,) = attnfast.profile(model, run).to_dict()["runs"]
    assert result["eager_error"] is result["fused_error"] is None
    return result


def slowest(parts):
    return max(parts, key=parts.get)
