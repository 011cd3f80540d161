"""Fused kernels for additive (Bahdanau) attention."""

from attnfast.backends import available_backends, use_backend
from attnfast.functional import additive_attention, additive_scores
from attnfast.layers import AdditiveAttention
from attnfast.memory import Memory, prepare

__version__ = "0.1.0"

__all__ = [
    "AdditiveAttention",
    "Memory",
    "additive_attention",
    "additive_scores",
    "available_backends",
    "prepare",
    "use_backend",
]
