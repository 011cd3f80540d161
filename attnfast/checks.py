"""Pickled memories name `attnfast.checks.Keys`, so this module stays."""

from attnfast.core.arguments import Keys

__all__ = ["Keys"]
