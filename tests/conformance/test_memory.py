"""Decoding loops on a prepared memory."""

import pytest
import torch

import attnfast
from attnfast.core.operands import DOT
from tests.conformance.common import (
    each_activation,
    each_dtype,
    each_regime,
    random_mask,
    through_memory,
)


def decode(steps=3, **options):
    """Each query depends on the last context, and the weights feed a coverage loss."""

    def run(query, key, value, weight):
        memory = attnfast.prepare(key, value, weight, **options)
        coverage, outputs = 0, []
        for _ in range(steps):
            context, weights = memory.attend(query, need_weights=True)
            coverage = coverage + weights
            outputs += [context, weights * coverage]
            query = query + context
        return outputs

    return run


@each_dtype
@each_activation
def test_dependent_steps(target, dtype, activation):
    target.need(dtype)
    inputs = target.inputs(3, 1, 9, 20, 20, dtype=dtype)
    inputs["query"] = inputs["query"][:, 0]
    target.check(decode(activation=activation, key_lengths=[9, 4, 0]), inputs)


@pytest.mark.parametrize("beams", [2, 5, 12, 16, 17])
def test_beams(target, beams):
    inputs = target.inputs(2, beams, 9, 20, 20)
    target.check(decode(2, mask=random_mask(target, 2, 9)), inputs)


def additive_calls(target):
    """The CPU sums the values' gradient as if for dot scores."""
    return [call[1:] for call in target.calls if call[1].activation != DOT]


def key_passes(target):
    return [call for call in additive_calls(target) if "grad_key" in call[1]]


def test_key_gradients_come_from_one_pass(target):
    inputs = {name: x.requires_grad_() for name, x in target.inputs(2, 2, 9, 8, 8).items()}
    sum(y.sum() for y in decode(5)(**inputs)).backward()
    assert [problem.queries for problem, _ in key_passes(target)] == [10]


def test_beams_in_a_leading_dimension_share_the_keys(target):
    inputs = target.inputs(2, 5, 7, 8, 6)
    query, key, value, weight = inputs.values()
    memory = attnfast.prepare(key[:, None], value[:, None], weight)
    context, _ = memory.attend(query)
    _, problem, tensors = target.calls[-1]
    assert problem[:2] == (2, 5) and tensors["value"].data_ptr() == memory._keys.value.data_ptr()
    tiled = [x.repeat_interleave(5, 0) for x in (key, value)]
    expected, _ = attnfast.additive_attention(query.flatten(0, 1), *tiled, weight)
    torch.testing.assert_close(context.flatten(0, 1), expected)


def test_a_mask_edited_in_place_between_steps(target):
    def run(query, key, value, weight):
        memory = attnfast.prepare(key, value, weight, key_lengths=[5, 2])
        mask, outputs = target.tensor(torch.ones(2, 5, dtype=torch.bool)), []
        for step in range(3):
            outputs += memory.attend(query[:, step], mask=mask, need_weights=True)
            mask[:, step] = False
        return outputs

    target.check(run, target.inputs(2, 3, 5, 8, 6))


def test_a_key_masked_at_every_step_may_hold_nan(target):
    inputs = target.inputs(2, 2, 5, 8, 6)
    inputs["key"][:, 3] = inputs["value"][:, 3] = torch.nan
    masks = random_mask(target, 2, 2, 2, 5) & target.tensor(torch.arange(5) != 3)

    def run(query, key, value, weight):
        memory = attnfast.prepare(key, value, weight)
        return [memory.attend(query, mask=mask)[0] for mask in masks]

    target.check(run, inputs)


@each_regime
def test_scores_ignore_the_padding_and_mix_with_steps(target, queries):
    def run(query, key, value, weight):
        memory = attnfast.prepare(key, value, weight, key_lengths=[5, 2])
        return memory.scores(query), memory.attend(query * 2)[0], memory.scores(query[:, 0])

    target.check(run, target.inputs(2, queries, 5, 8, 6))


def test_dropout_in_steps(target):
    def run(query, key, value, weight):
        torch.manual_seed(3)
        memory = attnfast.prepare(key, value, weight)
        return [memory.attend(query[:, step], dropout_p=0.5)[0] for step in range(3)]

    target.check(run, target.inputs(2, 3, 7, 8, 6))


def test_select(target):
    def run(query, key, value, weight):
        memory = attnfast.prepare(key, value, weight, key_lengths=[5, 2, 4])
        first, _ = memory.attend(query)
        memory = memory.select([2, 0, 2])
        second, _ = memory.attend(query)
        memory = memory.select(target.tensor([True, True, False]))
        return first, second, *memory.attend(query[:2], need_weights=True)

    target.check(run, target.inputs(3, 2, 5, 8, 6))


@each_dtype
@each_activation
def test_key_bias_in_steps(target, dtype, activation):
    target.need(dtype)
    inputs = target.inputs(2, 2, 9, 20, 6, dtype=dtype)
    inputs["bias"] = target.randn(2, 9, 20, dtype=dtype)

    def run(query, key, value, weight, bias):
        memory = attnfast.prepare(key, value, weight, key_lengths=[9, 5], activation=activation)
        first, weights = memory.attend(query[:, 0], key_bias=bias, need_weights=True)
        second, _ = memory.attend(query[:, 1], key_bias=bias * weights[..., None])
        return first, second, memory.attend(query)[0]

    target.check(run, inputs)


@each_regime
@pytest.mark.parametrize("scale", [1, 30])
def test_key_bias_with_beams(target, queries, scale):
    inputs = target.inputs(2, queries, 6, 20, 6)
    inputs["bias"] = target.randn(2, queries, 6, 20, scale=scale)
    mask = random_mask(target, 2, queries, 6)
    inputs["bias"][~mask] = torch.nan

    def run(query, key, value, weight, bias):
        memory = attnfast.prepare(key, value, weight)
        return memory.attend(query, mask=mask, key_bias=bias, need_weights=True)

    target.check(run, inputs)


@pytest.mark.parametrize("shape", [(2, 1, 6, 8), (1, 3, 1, 8), (2, 3, 6, 1)], ids=str)
def test_key_bias_broadcasts(target, shape):
    def run(query, key, value, weight, bias):
        return attnfast.prepare(key, value, weight).attend(query, key_bias=bias)

    target.check(run, target.inputs(2, 3, 6, 8, 6) | {"bias": target.randn(*shape)})


@pytest.mark.parametrize("beams", [1, 3])
def test_one_long_sentence(target, beams):
    target.need(large=True)
    target.check(through_memory(key_lengths=[1001]), target.inputs(1, beams, 1030, 100, 70))


@pytest.mark.parametrize("term", ["none", "bias", "features"])
def test_a_batch_that_shrinks(target, term):
    def run(query, key, value, weight):
        memory, outputs = attnfast.prepare(key, value, weight, key_lengths=[5, 4, 4, 1]), []
        wholes.append(memory._keys.key.untyped_storage())
        for step, rows in enumerate([slice(4), slice(3), slice(1, None), slice(-1, 2)]):
            memory = memory[rows]
            count = memory._keys.batch[0]
            terms = {
                "none": {},
                "bias": {"key_bias": value[:count]},
                "features": {
                    "key_features": value[:count],
                    "key_projection": key[0, :1].T * weight,
                },
            }[term]
            outputs += memory.attend(query[:count, step], need_weights=True, **terms)
        return *outputs, memory.scores(query[:1])

    inputs, wholes = target.inputs(4, 4, 5, 8, 8), []
    target.check(run, inputs)
    storages = {x["key"].untyped_storage().data_ptr() for _, x in additive_calls(target)}
    assert storages <= {x.data_ptr() for x in wholes}
    assert len(key_passes(target)) == 1


def test_a_slice_with_heads_and_shared_keys(target):
    def run(query, key, value, weight):
        memory = attnfast.prepare(key[:1, None], value.unflatten(0, (3, 2)), weight * query[:2, 0])
        query = query.unflatten(0, (3, 2))
        return (
            memory[1:].attend(query[1:])[0],
            memory.attend(query)[0],
            memory[2:2].scores(query[:0]),
        )

    target.check(run, target.inputs(6, 2, 5, 8, 6))


def test_a_memory_without_values(target):
    def run(query, key, value, weight):
        memory = attnfast.prepare(key, None, weight, key_lengths=[5, 2])
        return (
            memory.scores(query),
            memory.select([1]).scores(query[:1]),
            memory[:1].scores(query[1:]),
        )

    target.check(run, target.inputs(2, 3, 5, 8, 1))
