"""A mock of the CUDA runtime, on which torch's and attnfast's real host code runs without a GPU.

It runs no kernel, so it shows launches, waits, memory and host time, and never a result.
"""
