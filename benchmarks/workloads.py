"""The shapes that are measured, and random inputs for them."""

from typing import NamedTuple

import torch


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    width: int
    value_width: int


WORKLOADS = {
    "train": Sizes(32, 50, 50, 1024, 1024),
    "long": Sizes(4, 256, 256, 256, 256),
    "step": Sizes(80, 1, 50, 1024, 2048),
    "beam": Sizes(8, 12, 100, 1024, 2048),
    "tiny": Sizes(1, 1, 30, 256, 512),
    "one long sentence": Sizes(1, 1, 2000, 1024, 2048),
    "recurrent": Sizes(32, 1, 50, 1024, 2048),
}


def make_inputs(sizes, device, dtype=torch.float32, scale=1.0, requires_grad=False):
    """Projected query, key, value and weight: the same numbers for every contender."""
    batch, queries, keys, width, value_width = sizes
    generator = torch.Generator().manual_seed(0)
    shapes_and_scales = [
        ((batch, queries, width), scale),
        ((batch, keys, width), scale),
        ((batch, keys, value_width), 1.0),
        ((width,), width**-0.5),
    ]
    return [
        (torch.randn(shape, generator=generator) * size)
        .to(device, dtype)
        .requires_grad_(requires_grad)
        for shape, size in shapes_and_scales
    ]


def like_a_trained_model(inputs):
    """Spread as in a trained RNNsearch: a quarter of the queries have units from 8 to 10."""
    query, key, *rest = inputs
    unit_means = 2.5 * torch.randn(query.shape[-1], generator=torch.Generator().manual_seed(2))
    bounds = torch.where(torch.arange(query.shape[1]) % 4 == 0, 10.0, 8.0)[:, None].to(query)
    query = (unit_means.to(query) + 2.3 * query).clamp(-bounds, bounds)
    return [query, (1.8 * key).clamp(-10, 10), *rest]


def ragged_mask(sizes, device):
    """(B, 1, m), with lengths spread evenly from a tenth of m up to m."""
    lengths = torch.linspace(sizes.keys / 10, sizes.keys, sizes.batch).round()
    return (torch.arange(sizes.keys) < lengths[:, None, None]).to(device)
