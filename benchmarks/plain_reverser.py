"""The decoder of examples/graphed_training.py, with its attention in plain PyTorch."""

import torch

from examples.graphed_training import Reverser


class PlainReverser(Reverser):
    """With the keys projected once."""

    def prepare(self, encoded, mask):
        layer = self.attention
        keys, padding = layer.key_proj(encoded), ~mask

        def attend(query):
            scores = (layer.query_proj(query)[:, None] + keys).tanh() @ layer.weight
            return (scores.masked_fill(padding, -torch.inf).softmax(1)[:, None] @ encoded)[:, 0]

        return attend
