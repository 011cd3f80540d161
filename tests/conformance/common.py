import functools

import pytest
import torch

import attnfast
from attnfast.core.operands import ACTIVATIONS, DTYPES

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda d: str(d).removeprefix("torch."))
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
# Backends have one kernel for a few queries and another for many.
each_regime = pytest.mark.parametrize("queries", [3, 19], ids=["few", "many"])


def attention(**options):
    return functools.partial(attnfast.additive_attention, need_weights=True, **options)


def scores(**options):
    return lambda query, key, value, weight: attnfast.additive_scores(query, key, weight, **options)


def through_memory(**options):
    def run(query, key, value, weight):
        return attnfast.prepare(key, value, weight, **options).attend(query, need_weights=True)

    return run


def random_mask(target, *shape):
    return (torch.rand(shape) < 0.6).to(target.device)
