"""Replays an `Executable` as a CUDA graph, for `generate` and for `fused`."""

import torch


def has_graphs(device: torch.device) -> bool:
    """Only NVIDIA's devices do. ROCm's are also called "cuda"."""
    return device.type == "cuda" and not torch.version.hip
