"""Turns a decoder's Python into something faster, and tells which calls that serves."""
