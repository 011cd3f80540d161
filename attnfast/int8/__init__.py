"""Layers with int8 weights, and `quantize`, which puts them into a model."""

from attnfast.int8.conversion import quantize
from attnfast.int8.layers import Int8Cell, Int8Linear

__all__ = ["Int8Cell", "Int8Linear", "quantize"]
