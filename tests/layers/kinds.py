"""Every layer, behind one way to call it."""

import functools

import pytest
import torch

import attnfast
from attnfast.layers.luong import SCORES as LUONG_SCORES
from attnfast.layers.multihead import SCORES as MULTIHEAD_SCORES

LAYERS = {
    "additive": functools.partial(attnfast.AdditiveAttention, 4, 4, 6),
    "normalised": functools.partial(attnfast.AdditiveAttention, 4, 4, 6, normalize=True),
    "location": functools.partial(attnfast.LocationSensitiveAttention, 4, 4, 6, kernel_size=3),
    "pointer": functools.partial(attnfast.PointerAttention, 4, 4, 6, glimpses=1),
    **{
        f"luong {score}": functools.partial(
            attnfast.LuongAttention, 4, 4, score=score, max_length=9
        )
        for score in LUONG_SCORES
    },
    **{
        f"multihead {score}": functools.partial(attnfast.MultiheadAttention, 4, 2, score=score)
        for score in MULTIHEAD_SCORES
    },
}
WITH_PARAMETERS = [name for name in LAYERS if name not in ("luong dot", "luong scaled_dot")]

each_layer = pytest.mark.parametrize("kind", LAYERS)
each_layer_with_parameters = pytest.mark.parametrize("kind", WITH_PARAMETERS)


def make(kind, batch_first=True):
    return LAYERS[kind](batch_first=batch_first)


def prepare(layer, keys, real=None):
    if isinstance(layer, attnfast.MultiheadAttention):
        return layer.prepare(keys, key_padding_mask=None if real is None else ~real)
    return layer.prepare(keys, mask=real)


def call(layer, query, source, real=None):
    """The context, or a pointer's probabilities, for queries (B, n, 4) and keys or a memory."""
    if isinstance(layer, attnfast.PointerAttention):
        return layer(query, source, mask=None if real is None else real[:, None]).exp()
    if isinstance(layer, attnfast.MultiheadAttention):
        return layer(query, source, key_padding_mask=None if real is None else ~real)[0]
    options = {"mask": None if real is None else real[:, None]}
    if isinstance(layer, attnfast.LocationSensitiveAttention):
        options["state"] = layer(query, source, **options)[2]  # or its location term would be 0
    return layer(query, source, **options)[0]


def inputs(batch=2, queries=3, keys=5):
    return torch.randn(batch, queries, 4), torch.randn(batch, keys, 4)
