"""A mock of the CUDA runtime, on which torch's and attnfast's real host code runs without a GPU.

It logs launches, waits and captures. With `--compute` it also does their work, on the CPU.
"""
