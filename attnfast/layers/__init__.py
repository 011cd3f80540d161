"""Attention as nn.Modules."""

from attnfast.layers.additive import AdditiveAttention
from attnfast.layers.location import LocationSensitiveAttention
from attnfast.layers.luong import LuongAttention
from attnfast.layers.multihead import MultiheadAttention
from attnfast.layers.pointer import PointerAttention

__all__ = [
    "AdditiveAttention",
    "LocationSensitiveAttention",
    "LuongAttention",
    "MultiheadAttention",
    "PointerAttention",
]
