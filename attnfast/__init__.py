"""Fused kernels for additive (Bahdanau) attention."""

from typing import TYPE_CHECKING

from attnfast.support.lazy import lazy_names as _lazy_names
from attnfast.support.moved import add_removed_modules as _add_removed_modules

__version__ = "0.3.0"

# Each name is imported on first use. The imports below repeat this table for type checkers.
_HOMES = {
    "AdditiveAttention": "attnfast.layers",
    "LocationSensitiveAttention": "attnfast.layers",
    "LuongAttention": "attnfast.layers",
    "Memory": "attnfast.memory",
    "MultiheadAttention": "attnfast.layers",
    "PointerAttention": "attnfast.layers",
    "additive_attention": "attnfast.functional",
    "additive_scores": "attnfast.functional",
    "available_backends": "attnfast.backends",
    "export": "attnfast.exported.exporting",
    "fused": "attnfast.integrations",
    "generate": "attnfast.decoding.generation",
    "load": "attnfast.exported.decoder",
    "patch": "attnfast.integrations",
    "prepare": "attnfast.memory",
    "profile": "attnfast.profiling.api",
    "quantize": "attnfast.int8",
    "unpatch": "attnfast.integrations",
    "use_backend": "attnfast.backends",
}

if TYPE_CHECKING:
    from attnfast.backends import available_backends as available_backends
    from attnfast.backends import use_backend as use_backend
    from attnfast.decoding.generation import generate as generate
    from attnfast.exported.decoder import load as load
    from attnfast.exported.exporting import export as export
    from attnfast.functional import additive_attention as additive_attention
    from attnfast.functional import additive_scores as additive_scores
    from attnfast.int8 import quantize as quantize
    from attnfast.integrations import fused as fused
    from attnfast.integrations import patch as patch
    from attnfast.integrations import unpatch as unpatch
    from attnfast.layers import AdditiveAttention as AdditiveAttention
    from attnfast.layers import LocationSensitiveAttention as LocationSensitiveAttention
    from attnfast.layers import LuongAttention as LuongAttention
    from attnfast.layers import MultiheadAttention as MultiheadAttention
    from attnfast.layers import PointerAttention as PointerAttention
    from attnfast.memory import Memory as Memory
    from attnfast.memory import prepare as prepare
    from attnfast.profiling.api import profile as profile
else:
    __all__, __getattr__, __dir__ = _lazy_names(__name__, _HOMES)

_add_removed_modules()
