"""Draws tokens at random. A kernel does in one call what `draw` defines.

A generator gives each sentence one seed, and each draw is a hash of that seed, the step and the
slot. So no generator is needed in a native loop or a graph.
"""

import torch
from torch import Tensor

from attnfast.decoding.beams import SLOTS, Beams
from attnfast.decoding.rules import Rules


def draw_seeds(count: int, generator: torch.Generator | None) -> Tensor:
    device = "cpu" if generator is None else generator.device
    return torch.randint(2**62, (count,), generator=generator, device=device).cpu()


def draw(scores: Tensor, beams: Beams, rules: Rules, step: int | Tensor) -> Tensor:
    """From scores (B, beams, vocabulary), -inf where not allowed, a token for each of W slots.

    Returns (B, beams, W / beams). In a row with no finite score they mean nothing.
    """
    batch, stepped, vocabulary = scores.shape
    gaps = scores.amax(-1, keepdim=True) - scores
    scale = min(1 / rules.temperature, torch.finfo(scores.dtype).max)
    # Sums of integers are exact, so every device adds them up alike.
    unit = 2.0 ** (62 - vocabulary.bit_length())
    weights = ((gaps * -scale).exp().nan_to_num(0) * unit).long()
    if 0 < rules.top_k < vocabulary or rules.top_p < 1:
        weights = _without_tail(weights, gaps, rules, beams.totals.dtype)
    sums = weights.cumsum(-1)
    total = sums[..., -1:]
    shares = _uniform(beams, step).view(batch, stepped, -1)
    targets = torch.minimum((shares * total).long(), total - 1)
    return torch.searchsorted(sums, targets, right=True)


def _without_tail(weights: Tensor, gaps: Tensor, rules: Rules, wide: torch.dtype) -> Tensor:
    """Zero the weights beyond top_k and top_p. Of tokens with equal scores, the first are kept."""
    order = gaps.argsort(dim=-1, stable=True)[..., : rules.top_k or None]
    kept = weights.gather(-1, order)
    if rules.top_p < 1:
        sums = kept.cumsum(-1)
        ahead = sums - kept
        kept *= (ahead.to(wide) < sums[..., -1:].to(wide) * rules.top_p) | (ahead == 0)
    return torch.zeros_like(weights).scatter_(-1, order, kept)


def _uniform(beams: Beams, step: int | Tensor) -> Tensor:
    """(B, W) numbers from 0 to 1: SplitMix64 of Steele, Lea and Flood (2014)."""
    assert beams.seeds is not None
    slots = torch.arange(1, beams.totals.shape[1] + 1, device=beams.seeds.device)
    # The constants have their top bit set, and torch's integers have a sign.
    x = beams.seeds[:, None] + (step * SLOTS + slots) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return _shifted(x, 11).to(beams.totals.dtype) * 2.0**-53


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)
