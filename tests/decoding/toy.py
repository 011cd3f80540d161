"""A small attention decoder, and a search of it that shares no code with `generate`."""

import pytest
import torch
from torch import nn

import attnfast

START, END = 1, 0


class Decoder(nn.Module):
    def __init__(self, seed=0, words=7, device="cpu"):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.cell = nn.Embedding(words, 6), nn.GRUCell(12, 6)
        self.attention, self.output = attnfast.AdditiveAttention(6, 6, 6), nn.Linear(6, words)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.7)
        self.to(device).requires_grad_(False)

    def first_state(self, sources):
        return {"hidden": sources.mean(1), "memory": self.attention.prepare(sources)}

    def step(self, tokens, state):
        context, _ = self.attention(state["hidden"], state["memory"])
        rows = torch.cat([self.embedding(tokens), context], -1).flatten(0, 1)
        hidden = self.cell(rows, state["hidden"].flatten(0, 1)).view(*tokens.shape, -1)
        return hidden, {**state, "hidden": hidden}

    def generate(self, sources, **options):
        state, options = self.first_state(sources), {"start": START, "end": END, **options}
        return attnfast.generate(self.step, state, self.output, **options)


def sources(count, keys=4, seed=0, device="cpu"):
    return torch.randn(count, keys, 6, generator=torch.Generator().manual_seed(seed)).to(device)


def assert_same(actual, expected):
    assert [[(x[0], x[2]) for x in one] for one in actual] == [
        [(x[0], x[2]) for x in one] for one in expected
    ]
    scores = [[x[1] for one in ranked for x in one] for ranked in (actual, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
