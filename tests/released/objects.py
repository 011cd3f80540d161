"""What a user may have pickled, and how each is used.

The files beside this one were written by version 0.1.0, with this module run as a program. A later
format gets files of its own.
"""

from pathlib import Path

import torch

import attnfast
from attnfast.layers.luong import SCORES
from attnfast.rnnsearch import InputError, ModelConfig, RNNsearch
from tests.integrations.hosts import host

FOLDER = Path(__file__).parent
QUERY = torch.arange(8.0).view(2, 4).sin()
KEYS = torch.arange(40.0).view(2, 5, 4).cos()
REAL = torch.arange(5) < torch.tensor([[5], [3]])
TOKENS = torch.tensor([[4, 5, 3], [6, 3, 0]])


def layers():
    return {
        "additive": attnfast.AdditiveAttention(4, 4, 6, normalize=True),
        "location": attnfast.LocationSensitiveAttention(4, 4, 6, filters=2, kernel_size=3),
        "pointer": attnfast.PointerAttention(4, 4, 6, glimpses=1),
        **{f"luong {s}": attnfast.LuongAttention(4, 4, score=s, max_length=7) for s in SCORES},
        **{
            f"multihead {score}": attnfast.MultiheadAttention(4, 2, batch_first=True, score=score)
            for score in ("scaled_dot", "additive")
        },
    }


def prepare(layer):
    if isinstance(layer, attnfast.MultiheadAttention):
        return layer.prepare(KEYS, key_padding_mask=~REAL)
    return layer.prepare(KEYS, mask=REAL)


def translators():
    sizes = {"embedding": 2, "hidden": 2, "maxout": 2, "locations": 4}
    options = [("additive", "gru", 1), ("general", "lstm", 2), ("location", "gru", 1)]
    return [
        RNNsearch(ModelConfig(8, 8, attention=attention, cell=cell, layers=depth, **sizes)).eval()
        for attention, cell, depth in options
    ]


def speechbrain():
    return host("speechbrain.nnet.attention")


def use_patched(layer):
    layer.reset()
    return layer(KEYS, REAL.sum(1), QUERY)


@torch.no_grad()
def write():
    torch.manual_seed(0)
    memory = attnfast.prepare(KEYS, KEYS, QUERY[0], mask=REAL, activation="leaky_relu")
    stored = {
        "layers": {n: (x, prepare(x), x(QUERY, prepare(x))) for n, x in layers().items()},
        "memory": (memory, memory.attend(QUERY, need_weights=True)),
        "translators": [(model, model(TOKENS, TOKENS)) for model in translators()],
        "error": InputError("a message"),
    }
    torch.save(stored, FOLDER / "objects.pt")
    patched = speechbrain().LocationAwareAttention(4, 4, 6, 3, conv_channels=2, kernel_size=1)
    attnfast.patch(patched)
    torch.save((patched, use_patched(patched)), FOLDER / "patched.pt")


if __name__ == "__main__":
    write()
