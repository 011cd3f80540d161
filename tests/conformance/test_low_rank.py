"""The key term key_features @ key_projection.T, and features that come from a convolution."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnfast
from attnfast.accuracy import results
from attnfast.core.operands import ACTIVATIONS
from tests.conformance.common import each_activation, each_dtype, random_mask


def with_term(target, sizes, features, dtype=torch.float32, scale=1.0):
    return target.inputs(*sizes, dtype=dtype) | {
        "features": target.randn(*sizes[:3], features, dtype=dtype, scale=scale),
        "projection": target.randn(sizes[3], features, scale=max(features, 1) ** -0.5, dtype=dtype),
    }


def attend(mask=None, **options):
    def run(query, key, value, weight, features, projection):
        memory = attnfast.prepare(key, value, weight, **options)
        terms = {"key_features": features, "key_projection": projection}
        return memory.attend(query, mask=mask, need_weights=True, **terms)

    return run


def assert_never_built(target):
    assert all("key_bias" not in tensors for _, _, tensors in target.calls)
    assert any("grad_key_projection" in tensors for _, _, tensors in target.calls)


@each_dtype
@each_activation
def test_dependent_steps(target, dtype, activation):
    target.need(dtype)

    def run(query, key, value, weight, features, projection):
        memory = attnfast.prepare(key, value, weight, key_lengths=[9, 5, 0], activation=activation)
        outputs, features = [], features[:, 0]
        for step in query.unbind(1):
            terms = {"key_features": features, "key_projection": projection}
            context, weights = memory.attend(step, need_weights=True, **terms)
            features = features + weights[..., None]
            outputs += [context, memory.scores(step, **terms)]
        return *outputs, memory.attend(query)[0]

    inputs = with_term(target, (3, 2, 9, 20, 6), 3, dtype)
    if activation != "tanh":
        # A kink falls alike in every dtype only where the sums are exact, as they are with eighths.
        inputs = {name: (x * 8).round() / 8 for name, x in inputs.items()}
        target.check(attend(activation=activation), inputs)
    else:
        target.check(run, inputs)
    assert_never_built(target)


@pytest.mark.parametrize("features", [1, 2, 8, 10, 16, 33, 64, 70])
def test_any_number_of_features(target, features):
    target.check(attend(), with_term(target, (2, 2, 21, 72, 6), features))
    assert_never_built(target)


@pytest.mark.parametrize("beams", [1, 5, 17])
@pytest.mark.parametrize("scale", [1, 30])
def test_beams_with_masks_and_nan_behind_them(target, beams, scale):
    inputs = with_term(target, (2, beams, 7, 20, 6), 3, scale=scale)
    mask = random_mask(target, 2, beams, 7)
    mask[1, 0] = False
    inputs["features"][~mask] = inputs["query"][1, 0] = torch.nan
    target.check(attend(mask), inputs)


def test_any_sizes(target):
    @settings(max_examples=3 if target.slow else 15)
    @given(
        st.tuples(*(st.integers(1, most) for most in (3, 3, 80, 80, 20))),
        st.integers(1, 40),
        st.sampled_from(ACTIVATIONS),
    )
    def run(sizes, features, activation):
        torch.manual_seed(sum(sizes))
        inputs = {n: (x * 8).round() / 8 for n, x in with_term(target, sizes, features).items()}
        lengths = torch.randint(1, sizes[2] + 1, sizes[:1])
        target.check(attend(key_lengths=lengths, activation=activation), inputs)

    run()


@pytest.mark.parametrize("sizes", [(1, 1, 4500, 20, 8), (5, 2, 150, 300, 8)], ids=str)
def test_sizes_that_threads_share(target, sizes):
    target.need(large=True)
    target.check(attend(), with_term(target, sizes, 12))


@pytest.mark.parametrize("shape", [(2, 1, 6, 3), (1, 3, 6, 3), (2, 3, 1, 3)], ids=str)
def test_features_broadcast(target, shape):
    inputs = with_term(target, (2, 3, 6, 8, 6), 3)
    target.check(attend(), inputs | {"features": target.randn(*shape)})


def test_heads_and_strided_terms(target):
    def run(query, key, value, weight, features, projection):
        memory = attnfast.prepare(key.unflatten(0, (2, 2)), None, weight.expand(2, -1))
        features = features[:, 0].mT.contiguous().mT.unflatten(0, (2, 2))
        terms = {"key_features": features, "key_projection": projection.T.contiguous().T}
        return memory.scores(query[:, 0].unflatten(0, (2, 2)), **terms)

    target.check(run, with_term(target, (4, 1, 6, 8, 1), 3))


@pytest.mark.parametrize("features", [0, 3])
def test_beside_a_key_bias(target, features):
    inputs = with_term(target, (2, 2, 6, 8, 6), features) | {"bias": target.randn(2, 1, 6, 8)}
    inputs["features"][1, :, 4:] = torch.nan

    def run(query, key, value, weight, features, projection, bias):
        memory = attnfast.prepare(key, value, weight, key_lengths=[6, 4])
        return memory.attend(query, key_bias=bias, key_features=features, key_projection=projection)

    target.check(run, inputs)


def test_scores_with_a_key_bias(target):
    def run(query, key, value, weight, bias):
        return attnfast.prepare(key, None, weight).scores(query, key_bias=bias)

    target.check(run, target.inputs(2, 3, 6, 20, 1) | {"bias": target.randn(2, 3, 6, 20)})


def test_the_same_bits_on_every_run(target):
    inputs = with_term(target, (3, 2, 20 if target.slow else 200, 70, 8), 10)
    first, second = (results(attend(), inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def located(query, key, value, weight, history, filters, projection):
    plan = attnfast.prepare(key, value, weight, key_lengths=[key.shape[1], 1])._plan
    terms = {"history": history, "filters": filters, "key_projection": projection}
    return plan.run({"query": query, **terms}, True, 0.0, True)


@each_dtype
@pytest.mark.parametrize(
    ("keys", "filters"),
    [(9, (1, 1, 1)), (37, (32, 2, 31)), (5, (10, 1, 201)), (1100, (3, 3, 5))],
    ids=["coverage", "Tacotron", "ESPnet", "long"],
)
def test_features_from_a_convolution(target, dtype, keys, filters):
    target.need(dtype, large=keys > 100)
    if target.backend != "cpu" and dtype != torch.float32:
        target.skip("torch convolves for this backend")
    inputs = target.inputs(2, 2, keys, 20, 6, dtype=dtype) | {
        "history": target.randn(2, 2, filters[1], keys, dtype=dtype),
        "filters": target.randn(*filters, scale=filters[2] ** -0.5, dtype=dtype),
        "projection": target.randn(20, filters[0], scale=filters[0] ** -0.5, dtype=dtype),
    }
    with torch.backends.cudnn.flags(allow_tf32=False):
        target.check(located, inputs)
    assert any("history" in tensors for _, _, tensors in target.calls) == (target.backend == "cpu")
    assert_never_built(target)
