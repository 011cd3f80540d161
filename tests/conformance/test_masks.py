"""Masks, lengths and NaN."""

import pytest
import torch

import attnfast
from attnfast.accuracy import results
from tests.conformance.common import (
    attention,
    each_activation,
    each_dtype,
    each_regime,
    random_mask,
    scores,
    through_memory,
)


@each_regime
@pytest.mark.parametrize("kept", ["bnm", "bm", "nm", "bn"])
def test_masks_broadcast_and_combine_with_lengths(target, queries, kept):
    shape = [n if d in kept else 1 for d, n in zip("bnm", (2, queries, 9), strict=True)]
    mask = random_mask(target, *shape)
    inputs = target.inputs(2, queries, 9, 8, 6)
    target.check(attention(mask=mask, key_lengths=target.tensor([9, 4])), inputs)
    assert not attention(mask=mask)(**inputs)[1].masked_select(~mask).any()


def test_causal_mask(target):
    mask = target.tensor(torch.ones(1, 70, 70, dtype=torch.bool).tril())
    target.check(attention(mask=mask), target.inputs(1, 70, 70, 8, 6))


@each_regime
def test_left_padding_longer_than_a_tile(target, queries):
    mask = target.tensor(torch.arange(150) >= 140)[None, None]
    target.check(attention(mask=mask), target.inputs(1, queries, 150, 8, 6))


@each_dtype
@each_regime
def test_padded_weights_are_exactly_zero(target, dtype, queries):
    target.need(dtype)
    inputs = target.inputs(2, queries, 8, 8, 6, dtype=dtype)
    context, weights = attention(key_lengths=[5, 2])(**inputs)
    assert weights.shape == (2, queries, 8)
    assert not weights[0, :, 5:].any() and not weights[1, :, 2:].any()
    assert weights[1, :, :2].all() and context.isfinite().all()


@each_regime
def test_a_row_without_keys_is_zero(target, queries):
    actual = results(attention(key_lengths=[3, 0]), target.inputs(2, queries, 5, 8, 6))
    for name, result in actual.items():
        assert result.isfinite().all() and result[0].any(), name
        assert name == "gradient of weight" or not result[1].any(), name


@each_regime
def test_a_masked_peak_does_not_drown_the_allowed_key(target, queries):
    query = target.tensor(torch.zeros(1, queries, 1))
    key, value = target.tensor([[[0.0], [20.0]]]), target.tensor([[[3.0], [5.0]]])
    mask = target.tensor([[[True, False]]])
    context, weights = attention(mask=mask)(query, key, value, target.tensor([120.0]))
    assert weights[0].tolist() == [[1, 0]] * queries and (context == 3).all()


@each_activation
@each_regime
@pytest.mark.parametrize("rubbish", [torch.nan, torch.inf])
def test_what_nothing_attends_to_has_no_influence(target, activation, queries, rubbish):
    inputs = target.inputs(2, queries, 9, 20, 6)
    mask = random_mask(target, 2, queries, 9)
    mask[:, :, 2] = mask[:, 1] = False
    for rows in (inputs["key"], inputs["value"]):
        rows[:, 2] = rows[1, 6:] = rubbish
    inputs["query"][:, 1] = rubbish
    target.check(attention(mask=mask, key_lengths=[9, 6], activation=activation), inputs)


@pytest.mark.parametrize("call", [attention, through_memory])
def test_a_sentence_alone_equals_it_in_a_batch_padded_with_nan(target, call):
    batch = target.inputs(2, 3, 9, 20, 6)
    batch["key"][0, 5:] = batch["value"][0, 5:] = torch.nan
    alone = {**{n: x[:1, :5] for n, x in batch.items() if n != "weight"}, "weight": batch["weight"]}
    expected = results(lambda **x: call()(**x)[0], alone)
    actual = results(lambda **x: call(key_lengths=[5, 9])(**x)[0][:1], batch)
    for name, result in actual.items():
        torch.testing.assert_close(result if result.dim() == 1 else result[:1, :5], expected[name])


@each_activation
@each_regime
@pytest.mark.parametrize("where", ["query", "key"])
def test_nan_in_an_attended_input_shows(target, activation, queries, where):
    inputs = target.inputs(2, queries, 9, 20, 6)
    inputs[where][0, 1, 17] = torch.nan
    actual = results(attention(activation=activation, key_lengths=[7, 9]), inputs)
    context, weights = actual["output 0"], actual["output 1"]
    assert context[0, 1].isnan().all() and weights[0, 1, :7].isnan().all()
    assert context[1].isfinite().all() and not weights[0, :, 7:].any()
    assert actual["gradient of weight"].isnan().any()
    assert scores(activation=activation)(**inputs)[0, 1, 1].isnan()


@each_regime
def test_a_query_without_keys_is_zero_beside_a_nan_value(target, queries):
    inputs = target.inputs(1, queries, 5, 8, 6)
    inputs["value"][0, 3] = torch.nan
    mask = target.tensor(torch.arange(queries) != 1)[None, :, None]
    context, _ = attention(mask=mask)(**inputs)
    assert not context[0, 1].any() and context[0, 0].isnan().all()


def pattern(name, queries, keys):
    offset = torch.arange(keys) - torch.arange(queries)[:, None] * keys // queries
    if name == "graph":
        return torch.rand(queries, keys) < 0.03
    if name == "blocks":
        return torch.arange(keys) // 20 == torch.arange(queries)[:, None] % 3
    return {"causal": offset <= 0, "band": offset.abs() < 5, "far": offset.abs() > 40}[name]


@pytest.mark.parametrize("name", ["causal", "band", "far", "graph", "blocks"])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_masks_that_leave_out_whole_tiles(target, name, layout):
    queries, keys = (20, 140) if target.slow else (140, 150)
    mask = target.tensor(pattern(name, queries, keys))[None]
    if layout == "columns":
        if target.slow:
            target.skip("one layout is enough for an emulator")
        mask = mask.mT.contiguous().mT
    inputs = target.inputs(2 - target.slow, queries, keys, 16, 8)
    target.check(attention(mask=mask, key_lengths=[keys - 7, keys][: 2 - target.slow]), inputs)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_moving_window(target, beams):
    inputs, place = target.inputs(1, beams, 300, 16, 8), target.tensor(torch.arange(300))
    windows = [((place >= start) & (place < start + 9))[None, None] for start in (0, 130, 291)]
    unread = ~torch.cat(windows).any(0)
    inputs["key"][unread] = inputs["value"][unread] = torch.nan

    def run(query, key, value, weight):
        memory = attnfast.prepare(key, value, weight)
        return [memory.attend(query, mask=window)[0] for window in windows]

    target.check(run, inputs)
