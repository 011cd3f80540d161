"""Fused kernels inside other people's models. No host library or compiler is imported here."""

from attnfast.integrations.fusing import fused
from attnfast.integrations.patching import patch, unpatch

__all__ = ["fused", "patch", "unpatch"]
