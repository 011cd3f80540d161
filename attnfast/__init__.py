"""Fused kernels for additive (Bahdanau) attention."""

from attnfast.backends import available_backends, use_backend
from attnfast.decoding.generation import generate
from attnfast.functional import additive_attention, additive_scores
from attnfast.int8 import quantize
from attnfast.integrations import fused, patch, unpatch
from attnfast.layers import (
    AdditiveAttention,
    LocationSensitiveAttention,
    LuongAttention,
    MultiheadAttention,
    PointerAttention,
)
from attnfast.memory import Memory, prepare
from attnfast.support import moved as _moved

_moved.register_moved_names()

__version__ = "0.2.0"

__all__ = [
    "AdditiveAttention",
    "LocationSensitiveAttention",
    "LuongAttention",
    "Memory",
    "MultiheadAttention",
    "PointerAttention",
    "additive_attention",
    "additive_scores",
    "available_backends",
    "fused",
    "generate",
    "patch",
    "prepare",
    "quantize",
    "unpatch",
    "use_backend",
]
