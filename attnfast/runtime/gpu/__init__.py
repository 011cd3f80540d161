"""Runs a Program as a CUDA graph, for `generate` and for `fused`.

stages       which Programs can be a graph, and what they must draw before each replay
interpreter  runs products and cells on Triton's kernels
buckets      the fixed tensors and the graphs of each shape, within a bound
recording    from work to a graph, without harm to the process if that fails
runtime      the calls of the CUDA runtime that torch lacks
"""

import torch


def has_graphs(device: torch.device) -> bool:
    """NVIDIA's devices only. ROCm's are also called "cuda"."""
    return device.type == "cuda" and not torch.version.hip
