"""Runs a captured fx graph that records gradients."""
