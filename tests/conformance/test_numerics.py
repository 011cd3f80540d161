"""Both sides of the range guard, and repeatability."""

import pytest
import torch

from attnfast.accuracy import results
from tests.conformance.common import attention, each_dtype, each_regime, scores, through_memory


def everything(**inputs):
    return *attention()(**inputs), scores()(**inputs)


@each_regime
@pytest.mark.parametrize("scale", [1e-4, 0.02, 0.3, 2, 8, 100])
def test_input_scales(target, queries, scale):
    inputs = target.inputs(1, queries, 9, 70, 6, scale=scale)
    # Small scores are made large again, or the rule would pass them for being near zero.
    inputs["weight"] /= min(scale, 1)
    target.check(everything, inputs)


@each_regime
@pytest.mark.parametrize("offset", [5, 7.4, 10, 21, 29.4, 43, 45, 1000])
def test_large_inputs_that_cancel(target, queries, offset):
    inputs = target.inputs(1, queries, 6, 70, 6, scale=0.15)
    signs = target.randn(70).sign()
    inputs["query"] += offset * signs
    inputs["key"] -= offset * signs
    target.check(everything, inputs)


@each_regime
@pytest.mark.parametrize("offset", [-44, -29.9, -11, -7.9, 5.4, 7.9, 11, 20, 29.9, 44])
def test_saturated_units(target, queries, offset):
    inputs = target.inputs(1, queries, 6, 130, 6)
    inputs["query"][..., :100] = offset
    inputs["key"][:, ::2, :100] = offset
    inputs["key"][:, 1::2, :100] = -offset
    target.check(through_memory(), inputs)


@each_dtype
@each_regime
def test_one_outlier_among_ordinary_inputs(target, dtype, queries):
    target.need(dtype)
    inputs = target.inputs(2, queries, 9, 70, 6, dtype=dtype)
    inputs["query"][0, 1, 69], inputs["key"][0, 8, 69] = 45, -45
    inputs["key"][1, 3, 0] = torch.inf
    target.check(everything, inputs)


@each_regime
@pytest.mark.parametrize("scale", [0, 1e-20, 1e-5, 1e5, 1e15])
def test_weight_scales(target, queries, scale):
    inputs = target.inputs(1, queries, 6, 70, 1)
    inputs["query"][:, 0], inputs["key"][:, 0] = -7.9, 7.9
    inputs["query"][:, 1], inputs["key"][:, 1] = 7.9, -7.9

    def run(query, key, value, weight):
        return scores()(query, key, value, weight * scale) / (scale or 1)

    target.check(run, inputs)


@each_regime
@pytest.mark.parametrize("width", [96, 300, 1024])
def test_weights_of_one_sign(target, queries, width):
    target.need(large=True)
    inputs = target.inputs(1, queries, 9, width, 6)
    inputs["weight"] = torch.ones_like(inputs["weight"])
    target.check(everything, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_every_half_precision_number_survives(target, dtype):
    target.need(dtype, large=True)
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype).to(target.device)
    inputs = target.inputs(16, 1, 1, 4, 1, dtype=dtype) | {"value": numbers.view(16, 1, -1)}
    context, _ = attention()(**inputs)
    torch.testing.assert_close(context, inputs["value"], rtol=0, atol=0, equal_nan=True)

    # The mean of two neighbours is a tie, which must round to even.
    finite = numbers[numbers.abs() < 1e30]
    pairs = torch.stack([finite[:-1], finite[1:]])[None]
    zeros = pairs.new_zeros(1, 2, 4)
    context, _ = attention()(zeros[:, :1], zeros, pairs, zeros[0, 0])
    assert torch.equal(context[0, 0], pairs[0].double().mean(0).to(dtype))


@each_regime
def test_the_same_bits_on_every_run(target, queries):
    inputs = target.inputs(3, queries, 20 if target.slow else 200, 70, 40)
    first, second = (results(attention(), inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
