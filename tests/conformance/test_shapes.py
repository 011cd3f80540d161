"""Sizes, strides, broadcasting, dtypes and activations."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnfast
from attnfast.core.operands import ACTIVATIONS
from tests.conformance.common import (
    attention,
    each_activation,
    each_dtype,
    each_regime,
    random_mask,
    scores,
)


@each_dtype
@each_activation
@each_regime
def test_dtypes_and_activations(target, dtype, activation, queries):
    target.need(dtype)
    inputs = target.inputs(2, queries, 11, 37, 21, dtype=dtype)
    target.check(attention(activation=activation, negative_slope=0.2), inputs)


@each_dtype
@each_regime
def test_scores_alone(target, dtype, queries):
    target.need(dtype)
    target.check(scores(), target.inputs(2, queries, 11, 37, 1, dtype=dtype))


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 3, 5, 8, 6),
        (2, 1, 5, 8, 6),
        (2, 3, 1, 8, 6),
        (2, 3, 5, 1, 6),
        (2, 3, 5, 8, 1),
        (1, 1, 1, 1, 1),
        (1, 17, 1, 1, 1),
        (2, 18, 5, 8, 0),
        (2, 2, 5, 8, 0),
        (1, 16, 32, 64, 64),
        (1, 33, 67, 65, 129),
        (1, 1, 150, 130, 300),
    ],
    ids=str,
)
def test_awkward_sizes(target, sizes):
    inputs = target.inputs(*sizes)
    target.check(attention(), inputs)
    context, weights = attention()(**inputs)
    assert context.shape == (*sizes[:2], sizes[4])
    torch.testing.assert_close(weights.sum(-1), torch.ones_like(weights[..., 0]))


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 300, 70, 48, 40),
        (1, 1, 2100, 70, 50),
        (2, 19, 1100, 20, 140),
        (2, 5, 9, 4099, 4097),
        (1, 20, 6, 4096, 4096),
        (70, 2, 20, 33, 17),
    ],
    ids=str,
)
def test_sizes_that_span_blocks_and_threads(target, sizes):
    target.need(large=True)
    lengths = torch.randint(sizes[2] // 2, sizes[2] + 1, sizes[:1])
    target.check(attention(key_lengths=lengths), target.inputs(*sizes))


@each_regime
def test_without_weights(target, queries):
    inputs = target.inputs(2, queries, 70, 20, 9)
    target.check(attnfast.additive_attention, inputs)
    assert attnfast.additive_attention(**inputs)[1] is None


@each_regime
def test_loss_on_the_weights_alone(target, queries):
    target.check(lambda **x: attention()(**x)[1], target.inputs(2, queries, 7, 20, 9))


def _with_room(x):
    return torch.nn.functional.pad(x, (1, 2, 1, 2, 1, 0))[1:, 1:-2, 1:-2]


LAYOUTS = {
    "time first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "width first": lambda x: x.mT.contiguous().mT,
    "every other unit": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "misaligned slice": _with_room,
    "expanded batch": lambda x: x[:1].expand_as(x),
    "expanded rows": lambda x: x[:, :1].expand_as(x),
    "expanded width": lambda x: x[..., :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@each_regime
def test_strides(target, layout, queries):
    lay = LAYOUTS[layout]
    mask = lay(random_mask(target, 2, queries, 7))

    def run(query, key, value, weight):
        weight = lay(weight.expand(2, 2, -1))[:, 0]
        outputs = attention(mask=mask)(lay(query), lay(key), lay(value), weight)
        return [lay(y) for y in outputs]  # so the gradients arrive strided too

    target.check(run, target.inputs(2, queries, 7, 16, 32))


@each_dtype
def test_misaligned_rows(target, dtype):
    target.need(dtype)

    def run(query, key, value, weight):
        return attention()(_with_room(query), _with_room(key), _with_room(value), weight)

    target.check(run, target.inputs(2, 2, 7, 16, 32, dtype=dtype))


def test_gradient_of_a_sum(target):
    target.check(lambda **x: [y.sum() for y in attention()(**x)], target.inputs(2, 3, 5, 8, 6))


def test_value_is_key(target):
    def run(query, key, value, weight):
        return attention(key_lengths=[5, 2])(query, key, key, weight)

    target.check(run, target.inputs(2, 3, 5, 8, 1))


@pytest.mark.parametrize(
    ("query", "key", "value", "weight", "mask"),
    [
        ((), (), (), (), ()),
        ((2, 3), (2, 3), (2, 3), (3,), (2, 1)),
        ((2, 3), (2, 1), (2, 1), (), (2, 3)),
        ((3, 2), (1, 2), (2,), (2,), (1, 2)),
        ((3, 2), (), (), (), (3, 1)),
        ((1,), (2,), (1,), (), (1,)),
        ((1,), (1,), (2,), (), (2,)),
        ((), (), (), (2,), (1,)),
    ],
    ids=str,
)
def test_leading_dimensions_broadcast(target, query, key, value, weight, mask):
    inputs = {
        "query": target.randn(*query, 4, 8),
        "key": target.randn(*key, 5, 8),
        "value": target.randn(*value, 5, 6),
        "weight": target.randn(*weight, 8),
    }
    target.check(attention(mask=random_mask(target, *mask, 4, 5)), inputs)


def test_one_step(target):
    inputs = target.inputs(3, 1, 5, 8, 6)
    inputs["query"] = inputs["query"][:, 0]
    target.check(attention(mask=random_mask(target, 3, 5)), inputs)
    context, weights = attention()(**inputs)
    assert (context.shape, weights.shape, scores()(**inputs).shape) == ((3, 6), (3, 5), (3, 5))


def test_scores_may_be_edited_in_place(target):
    mask = random_mask(target, 2, 3, 5)
    target.check(
        lambda **x: scores()(**x).mul_(2).masked_fill_(~mask, 0), target.inputs(2, 3, 5, 8, 1)
    )


@each_regime
@pytest.mark.parametrize("probability", [0.4, 1.0])
def test_dropout(target, queries, probability):
    def run(**inputs):
        torch.manual_seed(5)
        return attention(dropout_p=probability, key_lengths=[7, 4])(**inputs)

    target.check(run, target.inputs(2, queries, 7, 8, 6))


def test_generated_calls(target):
    sizes = st.tuples(*(st.integers(1, most) for most in (3, 24, 40, 80, 40)))

    @settings(max_examples=4 if target.slow else 30)
    @given(sizes, st.sampled_from(ACTIVATIONS), st.sampled_from([0.05, 1, 4, 20]), st.booleans())
    def run(sizes, activation, scale, masked):
        torch.manual_seed(sum(sizes))
        mask = random_mask(target, *sizes[:3]) if masked else None
        inputs = target.inputs(*sizes, scale=scale if activation == "tanh" else 1)
        target.check(attention(activation=activation, mask=mask), inputs)

    run()
