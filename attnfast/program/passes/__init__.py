"""Passes from a Program to a Program. `attnfast.capture.compiler` runs them in order."""
