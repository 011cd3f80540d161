"""Dot scores, a bias on the scores and a vector for each head. Only the CPU has such kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnfast
from attnfast.accuracy import results
from attnfast.core.copies import keys_to_keep
from attnfast.core.once import attend_once
from attnfast.core.operands import DOT
from attnfast.core.plan import Plan
from attnfast.memory import Memory
from tests.conformance.common import each_dtype, each_regime, random_mask
from tests.targets import TARGETS
from tests.targets.base import fixture_over

build = fixture_over([target for target in TARGETS if target.backend == "cpu"])


def dot(scale=0.3, dropout_p=0.0, **masks):
    def run(**tensors):
        torch.manual_seed(0)
        return attend_once(tensors | masks, DOT, scale, dropout_p, True)

    return run


def inputs_of(build, *sizes, **options):
    return {name: x for name, x in build.inputs(*sizes, **options).items() if name != "weight"}


@each_dtype
def test_any_sizes(build, dtype):
    widths = st.sampled_from([1, 5, 16, 37, 128, 150])
    sizes = st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 40), widths, widths)

    @settings(max_examples=10)
    @given(sizes, st.booleans(), st.sampled_from([0.0, 0.25]))
    def run(sizes, masked, dropout_p):
        torch.manual_seed(sum(sizes))
        masks = {"mask": random_mask(build, *sizes[:3])} if masked else {}
        # The reference draws its dropout in the weights' dtype.
        dropout_p = dropout_p if dtype is torch.float32 else 0.0
        build.check(
            dot(sizes[3] ** -0.5, dropout_p, **masks), inputs_of(build, *sizes, dtype=dtype)
        )

    run()
    assert build.kernels_run == {"attend", "attend_backward"}


@pytest.mark.parametrize("sizes", [(1, 1, 1100, 70, 20), (1, 40, 300, 40, 200), (9, 1, 60, 99, 99)])
def test_long_rows_and_several_threads(build, sizes):
    threads = torch.get_num_threads()
    inputs = inputs_of(build, *sizes)
    try:
        found = [torch.set_num_threads(x) or results(dot(), inputs) for x in (1, 3)]
        build.check(dot(), inputs)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("queries", [1, 3, 19])
def test_nan_where_nothing_attends_reaches_nothing(build, queries):
    clean, mask = inputs_of(build, 2, queries, 21, 20, 7), random_mask(build, 2, queries, 21)
    mask[0, :, 5:9] = mask[1, 0] = False
    dirty = {name: x.clone() for name, x in clean.items()}
    dirty["key"][0, 5:9] = dirty["value"][0, 5:9] = dirty["query"][1, 0] = torch.nan
    torch.testing.assert_close(results(dot(mask=mask), dirty), results(dot(mask=mask), clean))


def test_a_query_of_nan_does_not_reach_the_padding(build):
    inputs, live = inputs_of(build, 1, 3, 9, 20, 7), torch.arange(9)[None] < 6
    inputs["query"][0, 1] = torch.nan
    found = results(dot(live=live), inputs)
    assert found["output 0"][0, 1].isnan().all()
    assert not found["gradient of key"][0, 6:].any() and not found["gradient of value"][0, 6:].any()


@each_dtype
def test_padding_and_other_queries_change_no_bit(build, dtype):
    """Rounding to int8 would magnify it."""
    inputs = inputs_of(build, 2, 20, 30, 37, 50, dtype=dtype)
    together, _ = dot(live=torch.arange(30).expand(2, -1) < 11)(**inputs)
    for count in (1, 2, 5):
        alone = {name: x[:1, : count if name == "query" else 11] for name, x in inputs.items()}
        assert torch.equal(dot()(**alone)[0], together[:1, :count])


@each_dtype
def test_steps_on_a_memory_defer_their_gradients(build, dtype):
    def run(query, key, value):
        padding = torch.arange(13) < torch.tensor([[13], [4]])
        memory = Memory(Plan(keys_to_keep(key, value, None, DOT, 0.3, padding)).bound())
        steps = [memory.attend(query[:, at])[0] for at in range(3)]
        return *steps, memory[:1].attend(query[:1, 3:])[0]

    build.check(run, inputs_of(build, 2, 5, 13, 20, 9, dtype=dtype))
    assert [call[0] for call in build.calls].count("scores_backward") == 2  # keys, values


@each_dtype
@each_regime
@pytest.mark.parametrize("score", [DOT, "tanh", "the bias alone"])
def test_a_bias_on_the_scores(build, dtype, queries, score):
    inputs = build.inputs(2, queries, 21, 20, 7, dtype=dtype)
    inputs["score_vector"] = inputs.pop("weight")
    if score != "tanh":
        del inputs["score_vector"]
    inputs["score_bias"] = build.randn(2, queries, 21, dtype=dtype)
    live, masked = torch.arange(21) < torch.tensor([[21], [9]]), random_mask(build, 2, queries, 21)
    masked[0, 1] = True

    def run(score_bias, **tensors):
        slope = 0.0 if score == "the bias alone" else 0.3
        if slope:  # the layer that has no slope gives no infinite bias
            score_bias = score_bias.masked_fill(masked, -torch.inf)
        operands = tensors | {"score_bias": score_bias, "live": live}
        outputs = attend_once(operands, "tanh" if score == "tanh" else DOT, slope, 0.0, True)
        return [x + 0 * tensors["query"].sum() for x in outputs]

    build.check(run, inputs)
    assert all("score_bias" in tensors for _, _, tensors in build.calls)


@each_dtype
@pytest.mark.parametrize("queries", [(), (3,), (50,)], ids=str)
@pytest.mark.parametrize("prepares", [False, True])
def test_heads_read_the_keys_that_they_share_in_place(build, dtype, queries, prepares):
    shapes = {"query": (2, 3, *queries, 20), "key": (2, 1, 9, 20), "value": (2, 1, 9, 7)}
    inputs = {name: build.randn(*shape, dtype=dtype) for name, shape in shapes.items()}
    inputs["weight"] = build.randn(3, 20, scale=0.4, dtype=dtype)
    options = {"mask": random_mask(build, 2, 3, *queries, 9), "need_weights": True}

    def run(query, key, value, weight):
        if prepares:
            return attnfast.prepare(key, value, weight, key_lengths=[9, 5]).attend(query, **options)
        return attnfast.additive_attention(query, key, value, weight, **options)

    build.check(run, inputs)
    assert all(tensors["key"].shape == (2, 9, 20) for _, _, tensors in build.calls)
