"""Both sides of the range guard, and repeatability."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnfast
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


@each_regime
@pytest.mark.parametrize("large_units", [1, 9])
@pytest.mark.parametrize("side", ["query", "key", "both"])
def test_tiny_units_beside_a_few_ordinary_ones(target, queries, large_units, side):
    inputs = target.inputs(1, queries, 9, 70 if target.slow else 512, 6, scale=1e-3)
    inputs["weight"][large_units:] *= 1e3
    for name in ("query", "key") if side == "both" else (side,):
        inputs[name][..., :large_units] = 1
    target.check(lambda **x: [y * 100 for y in everything(**x)], inputs)


@each_regime
def test_ordinary_inputs_that_nearly_cancel(target, queries):
    inputs, shared = target.inputs(1, queries, 9, 70, 6, scale=1e-3), target.randn(70)
    inputs["query"] += shared
    inputs["key"] -= shared
    inputs["weight"] *= 1e3
    target.check(lambda **x: [y * 100 for y in everything(**x)], inputs)


def test_any_mix_of_scales_within_a_row(target):
    scales = st.sampled_from([1e-5, 1e-3, 0.03, 1.0, 3.0, 40.0])

    @settings(max_examples=3 if target.slow else 25)
    @given(st.sampled_from([1, 5, 19]), scales, scales, st.integers(1, 69), st.booleans())
    def run(queries, first, second, split, evened):
        torch.manual_seed(split)
        by_unit = target.tensor(torch.where(torch.randperm(70) < split, first, second))
        inputs = target.inputs(1, queries, 9, 70, 6)
        inputs["query"] *= by_unit
        inputs["key"] *= by_unit
        # Or else the rule would pass small results for being near zero.
        inputs["weight"] /= by_unit.clamp(max=1) if evened else by_unit.max().clamp(max=1)
        target.check(everything, inputs)

    run()


@pytest.mark.parametrize("offset", [-169, -60, -10.1, -9.9, 9.9, 10.1, 60, 169, 171])
def test_every_unit_at_the_edge_of_a_form(target, offset):
    inputs = target.inputs(1, 19, 6, 130, 6, scale=0.02)
    inputs["query"][:, ::2] += offset
    inputs["query"][:, 1::2] -= offset
    inputs["key"][:, ::2] += offset
    inputs["key"][:, 1::2] -= offset
    inputs["weight"] *= 1e5
    target.check(scores(), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("term", ["none", "features"])
@pytest.mark.parametrize("queries", [1, 19])
def test_very_many_keys(target, queries, term):
    target.need(large=True)
    keys = 1_000_000 if queries == 1 else 150_000
    if "san-" in target.name or "qemu" in target.name:
        keys //= 50  # still several runs of a sum, and all that an emulator has time for
    inputs = target.inputs(1, queries, keys, 4, 4)
    # Sums whose terms share a sign for long stretches lose the most.
    inputs["key"] = inputs["key"].sort(1).values
    inputs["value"] += 3 + inputs["key"]

    def run(query, key, value, weight):
        terms = {"key_features": value[:, None, :, :1], "key_projection": weight[:, None]}
        memory = attnfast.prepare(key, value, weight)
        return memory.attend(query, **terms if term == "features" else {})[0] * keys

    target.check(run, inputs)
