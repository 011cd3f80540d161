"""A small decoder for subclasses to add to, and a comparison with its code as written."""

import contextlib

import torch
from torch import nn

import attnfast

WIDTH = 12


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.of_query, self.of_keys = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score, self.cell = nn.Linear(WIDTH, 1), nn.GRUCell(WIDTH, WIDTH)

    def step(self, state, keys):
        scores = self.score(torch.tanh(self.of_query(state)[:, None] + self.of_keys(keys)))
        return self.cell((scores.softmax(1) * keys).sum(1), state)

    def forward(self, keys, steps=6):
        state = torch.ones_like(keys[:, 0])
        for _ in range(steps):
            state = self.step(state, keys)
        return state


def new_keys(batch=3, count=7):
    return torch.randn(batch, count, WIDTH)


def check_same(make, use, mode=torch.no_grad):
    """Returns the report."""
    results = []
    for block in (contextlib.nullcontext, attnfast.fused):
        torch.manual_seed(0)
        model = make()
        with block(model) as report, mode():
            results.append(use(model))
    torch.testing.assert_close(*results, atol=2e-5, rtol=2e-4, equal_nan=True)
    return str(report)
