"""Attention as nn.Modules."""

from attnfast.layers.additive import AdditiveAttention

__all__ = ["AdditiveAttention"]
