"""Exports a model, and compares what is loaded with `generate` on the step as written."""

import numpy as np
import pytest
import torch
from torch import nn

import attnfast
from attnfast.decoding import nests

WORDS, WIDTH = 11, 6
SEARCH = {"start": 1, "end": 0, "max_length": 6, "beam": 3, "n_best": 2}


def as_arrays(nest):
    return nests.mapped(nest, lambda x: x.numpy(force=True) if torch.is_tensor(x) else x)


def copied(nest):
    return nests.mapped(nest, lambda x: x.clone() if torch.is_tensor(x) else x)


def assert_same(actual, expected):
    def exact_parts(found):
        return [[(x.tokens, x.end, x.truncated) for x in ranked] for ranked in found]

    assert exact_parts(actual) == exact_parts(expected)
    for own, other in zip(*[[x for y in z for x in y] for z in (actual, expected)], strict=True):
        assert own.score == pytest.approx(other.score, abs=1e-4)
        assert own.token_scores == pytest.approx(other.token_scores, abs=1e-4)
        arrays = [x for _, x in nests.leaves(own.outputs, "")]
        for array, tensor in zip(arrays, nests.tensors_in(other.outputs), strict=True):
            assert isinstance(array, np.ndarray)
            torch.testing.assert_close(torch.from_numpy(array), tensor, atol=1e-4, rtol=1e-4)


class Case:
    """A decoder that was exported to `path` and loaded, beside the code that it came from."""

    def __init__(self, path, step, example, output, encode=None):
        attnfast.export(path, step, example, output, encode=encode)
        self.path, self.loaded = path, attnfast.load(path)
        self.step, self.output, self.encode = step, output, encode

    @classmethod
    def of(cls, path, model, batch=3, keys=7):
        return cls(path, model.step, model.inputs(batch, keys), model.output, model.encode)

    @torch.no_grad()
    def as_written(self, inputs, seed=None, **options):
        state = self.encode(*copied(inputs)) if self.encode else copied(inputs)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        options = SEARCH | options | {"generator": generator, "compile": False}
        return attnfast.generate(self.step, state, self.output, **options)

    def generate(self, inputs, **options):
        return self.loaded.generate(as_arrays(inputs), **SEARCH | options)

    def check(self, inputs, **options):
        actual = self.generate(inputs, **options)
        assert_same(actual, self.as_written(inputs, **options))
        return actual

    def check_sizes(self, inputs_of, fewest_keys=1, **options):
        """With sentences that leave at different steps, the first of them first."""
        for batch, keys, beam in ((1, 1, 1), (1, 9, 4), (4, 1, 2), (2, 2, 2), (5, 37, 20)):
            limits = [2 + 3 * at % 7 for at in range(batch)]
            inputs = inputs_of(batch, max(keys, fewest_keys))
            self.check(inputs, beam=beam, n_best=min(beam, 3), max_length=limits, **options)


class Model(nn.Module):
    """A GRU cell with additive attention. A subclass replaces what it is about."""

    fewest_keys = 1

    def __init__(self, **settings):
        super().__init__()
        vars(self).update(settings)
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(0)
            self.embed, self.cell = nn.Embedding(WORDS, WIDTH), nn.GRUCell(2 * WIDTH, WIDTH)
            self.attention = attnfast.AdditiveAttention(WIDTH, WIDTH, WIDTH)
            self.output = nn.Linear(WIDTH, WORDS)
            self.build()
            for parameter in self.parameters():  # wider than torch's, so that tokens do not tie
                parameter.normal_(std=0.6)
        self.eval()

    def build(self):
        pass

    def inputs(self, batch, keys):
        lengths = torch.randint(1, keys + 1, (batch,))
        return torch.randn(batch, keys, WIDTH), lengths.index_fill(0, torch.tensor(0), keys)

    def encode(self, frames, lengths):
        return frames.mean(1), self.attention.prepare(frames, key_lengths=lengths)

    def attend(self, hidden, memory):
        return self.attention(hidden, memory)[0]

    def advance(self, tokens, context, hidden):
        rows = torch.cat([self.embed(tokens), context], -1).flatten(0, 1)
        return self.cell(rows, hidden.flatten(0, 1)).view_as(hidden)

    def step(self, tokens, state):
        hidden, memory = state
        hidden = self.advance(tokens, self.attend(hidden, memory), hidden)
        return hidden, (hidden, memory)


def mask_of(frames, lengths):
    return torch.arange(frames.shape[1]) < lengths[:, None]


def slow_but(quick, names):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]
