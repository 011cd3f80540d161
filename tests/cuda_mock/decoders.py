"""Decoders whose host code needs no number from the device."""

import torch
from torch import nn

import attnfast
from attnfast.rnnsearch import ModelConfig, RNNsearch
from attnfast.rnnsearch.search import decoder_of
from attnfast.rnnsearch.search_options import TOKENS
from benchmarks import plain_steps
from tests.cuda_mock import machine

TOKEN_COUNT = 31  # with the end. Nothing finishes on the mock, so each search makes them all


class Translator(RNNsearch):
    """Of the paper's sizes. Its encoder would read the sources' lengths, so it has none."""

    def __init__(self):
        with torch.device("cuda"):
            super().__init__(ModelConfig(30_000, 30_000, 620, 1000, 500))
        self.eval()

    def encode(self, source, multiple=1):
        count, length = source.shape
        states = torch.empty(count, length + -length % multiple, 2000, device="cuda")
        memory = self.attention.prepare(states, states, key_lengths=[length] * count)
        return memory, [torch.empty(count, 1000, device="cuda")]

    def searcher(self, sentences, length=30, **options):
        decoder = decoder_of(self, [[5] * length] * sentences)
        options = {"max_length": TOKEN_COUNT - 1, "beam": 5} | TOKENS | options
        return lambda: attnfast.generate(*decoder, **options)


def searcher(step, state, output, **options):
    options = {"start": 1, "end": 0, "max_length": TOKEN_COUNT - 1, "beam": 3} | options
    return lambda: attnfast.generate(step, state, output, **options)


def tutorial(model=None, sentences=1, keys=10, device="cuda", **options):
    model = model or plain_steps.Tutorial().to(device)
    encoded = torch.empty(sentences, keys, model.width, device=device)
    return searcher(model.step, (encoded[:, -1], encoded), model.output, **options)


class Loop(nn.Module):
    """A user's own loop around one of the benchmarks' steps."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, encoded, tokens):
        hidden, logits = encoded[:, -1].clone(), []
        for own in tokens.unbind():
            features, hidden = self.decoder(own, hidden, encoded)
            logits.append(features)
        return self.decoder.output(torch.stack(logits))


def inputs_of(loop, batch, steps):
    weight = loop.decoder.output.weight
    encoded = weight.new_empty(batch, loop.decoder.keys, loop.decoder.width)
    return encoded, weight.new_empty(steps, batch, dtype=torch.int64)


def log_of(run):
    with machine.watched() as log:
        run()
    assert not machine.freed_addresses(log) or not log("replay"), "a graph used freed memory"
    return log


def token_replays(log):
    """The launches of each replay of the graph that was replayed last."""
    replays = [int(line[0]) for line in log("replay")]
    return [x for x in replays if x == replays[-1]]
