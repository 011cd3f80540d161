"""Turns the memories of dot-product layers, as versions up to 0.2.0 pickled them, into today's."""

from torch import nn

from attnfast.core.arguments import Keys
from attnfast.core.operands import DOT
from attnfast.layers.luong import unread_keys
from attnfast.memory import Memory


def dot_memory(keys: Keys, scale: float) -> Memory:
    return Memory(keys._replace(score_vector=None, activation=DOT, slope=scale))


def position_memory(keys: Keys, _: nn.Module) -> Memory:
    """The module gave the scores, which are now the layer's to compute."""
    return dot_memory(keys._replace(key=unread_keys(keys.key)), 0.0)
