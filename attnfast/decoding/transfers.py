"""Between the host and a search's device, with as few waits as can be."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. CUDA stages the bytes at once, so the host need not wait."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def downloaded(arrays: Sequence[Any]) -> list[Any]:
    """The arrays on the host. One copy brings all that are not there yet."""
    places = [at for at, x in enumerate(arrays) if isinstance(x, Tensor) and not x.is_cpu]
    results = list(arrays)
    if places:
        words = [arrays[at].reshape(-1).view(torch.int32) for at in places]
        lengths = list(map(len, words))
        joined = words[0].new_empty(sum(lengths))
        for piece, own in zip(joined.split(lengths), words, strict=True):
            piece.copy_(own)
        for at, piece in zip(places, joined.cpu().split(lengths), strict=True):
            results[at] = piece.clone().view(arrays[at].dtype).view(arrays[at].shape)
    return results
