"""Keeps beams from saying the same n-gram twice.

`paths`, (B, beams, room), holds each beam's tokens so far. How many there are is a tensor, so that
the same operators serve every step.
"""

import torch
from torch import Tensor
from torch.nn import functional


def with_room(paths: Tensor, tokens: int) -> Tensor:
    """Room doubles, so that a long output is not copied again for each token."""
    room = max(16, 1 << (tokens - 1).bit_length())
    return paths if paths.shape[-1] >= room else functional.pad(paths, (0, room - paths.shape[-1]))


def unrepeated(paths: Tensor, length: Tensor, size: int, vocabulary: int) -> Tensor:
    """(B, beams, vocabulary): the tokens that complete no n-gram of this size a second time."""
    ngrams = paths.unfold(-1, size, 1)
    places = torch.arange(paths.shape[-1], device=paths.device)
    last = paths.index_select(-1, (length - (size - 1) + places[: size - 1]).clamp(min=0))
    repeats = (ngrams[..., :-1] == last[:, :, None]).all(-1) & (places[size - 1 :] < length)
    allowed = paths.new_ones(*paths.shape[:2], vocabulary + 1, dtype=torch.bool)
    return allowed.scatter_(-1, torch.where(repeats, ngrams[..., -1], vocabulary), False)[..., :-1]
