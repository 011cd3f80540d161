"""Replays an `Executable` as a CUDA graph, for `generate` and for `fused`."""

import torch


def has_graphs(device: torch.device) -> bool:
    """Whether the device can replay CUDA graphs. ROCm's are also called "cuda", and cannot."""
    return device.type == "cuda" and not torch.version.hip
