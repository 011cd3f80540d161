"""A model with each kind of layer that `quantize` meets, and how it is used.

int8.pt was written by version 0.2.0 and int8_balanced.pt by commit 8bb2eb1, with this module run as
a program.
"""

from pathlib import Path

import torch
from torch import nn

import attnfast

PATH = Path(__file__).with_suffix(".pt")
TOKENS = torch.tensor([[4, 5, 3], [6, 3, 0]])


def model():
    torch.manual_seed(0)
    parts = nn.ModuleDict(
        {
            "table": nn.Embedding(20, 6),
            "renormed": nn.Embedding(7, 6, max_norm=100),
            "gru": nn.GRU(6, 3, 2, bidirectional=True),
            "lstm": nn.LSTM(6, 6, bias=False),
            "gru_cell": nn.GRUCell(6, 6),
            "lstm_cell": nn.LSTMCell(6, 6, bias=False),
            "score": nn.Linear(6, 1),
            "output": nn.Linear(6, 20),
            "other_output": nn.Linear(6, 7),
        }
    )
    parts.output.weight, parts.other_output.weight = parts.table.weight, parts.renormed.weight
    return parts


@torch.no_grad()
def use(parts):
    """Each layer's own result, so that no rounding passes from one to the next."""
    x = torch.arange(36.0).view(2, 3, 6).sin()
    results = {name: parts[name](TOKENS) for name in ("table", "renormed")}
    results |= {name: parts[name](x) for name in ("gru", "lstm", "score", "output", "other_output")}
    return results | {name: parts[name](x[0], state) for name, state in _states(x[1]).items()}


def _states(x):
    return {"gru_cell": x, "lstm_cell": (x, -x)}


if __name__ == "__main__":
    small = attnfast.quantize(model())
    stored = {"model": small, "state": small.state_dict(), "results": use(small)}
    torch.save(stored | {"float": use(model())}, PATH)
