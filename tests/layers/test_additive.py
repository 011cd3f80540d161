import copy

import pytest
import torch
from torch.testing import assert_close

from attnfast import AdditiveAttention


def by_hand(layer, query, keys, values):
    weight = layer.weight
    if layer.scale is not None:
        weight = layer.scale * torch.nn.functional.normalize(weight, dim=0)
    hidden = layer.query_proj(query)[:, :, None] + layer.key_proj(keys)[:, None]
    weights = (hidden.tanh() * weight).sum(-1).softmax(-1)
    return weights @ values, weights


def gradients(layer, outputs):
    return torch.autograd.grad(sum(y.square().sum() for y in outputs), list(layer.parameters()))


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"normalize": True}], ids=str)
@pytest.mark.parametrize("prepared", [False, True])
def test_matches_the_formula(cpu, options, prepared):
    layer = AdditiveAttention(3, 4, 8, **options)
    query, keys, values = torch.randn(2, 5, 3), torch.randn(2, 7, 4), torch.randn(2, 7, 6)
    actual = layer(query, layer.prepare(keys, values)) if prepared else layer(query, keys, values)
    expected = by_hand(layer, query, keys, values)
    assert_close(actual, expected)
    assert_close(gradients(layer, actual), gradients(layer, expected))


def test_values_default_to_the_unprojected_keys(cpu):
    layer, query, keys = AdditiveAttention(3, 4, 8), torch.randn(2, 3), torch.randn(2, 7, 4)
    context, weights = layer(query, keys, need_weights=False)
    assert weights is None
    assert_close(context, by_hand(layer, query[:, None], keys, keys)[0][:, 0])


@pytest.mark.parametrize("prepared", [False, True])
def test_time_first(cpu, prepared):
    layer = AdditiveAttention(3, 4, 8)
    other = copy.deepcopy(layer)
    other.batch_first = False
    query, keys, mask = torch.randn(2, 5, 3), torch.randn(2, 7, 4), torch.rand(2, 5, 7) < 0.7
    context, weights = layer(query, keys, mask=mask)
    source = other.prepare(keys.transpose(0, 1)) if prepared else keys.transpose(0, 1)
    assert_close(
        other(query.transpose(0, 1), source, mask=mask), (context.transpose(0, 1), weights)
    )
    assert_close(other(query[:, 0], source, mask=mask[:, 0]), (context[:, 0], weights[:, 0]))


@pytest.mark.parametrize("how", ["lengths", "mask", "memory lengths", "memory mask"])
def test_nan_padding_stays_out_of_the_parameters_gradients(cpu, how):
    layer, query, keys = AdditiveAttention(3, 4, 8), torch.randn(2, 5, 3), torch.randn(2, 7, 4)
    expected = gradients(layer, layer(query[:1], keys[:1, :4]))
    keys[0, 4:] = keys[1] = query[1] = torch.nan
    real = ~keys.isnan().any(-1)
    outputs = {
        "lengths": lambda: layer(query, keys, key_lengths=[4, 0]),
        "mask": lambda: layer(query, keys, mask=real[:, None]),
        "memory lengths": lambda: layer(query, layer.prepare(keys, key_lengths=[4, 0])),
        "memory mask": lambda: layer(query, layer.prepare(keys, mask=real)),
    }[how]()
    assert_close(gradients(layer, outputs), expected)


def test_shared_keys_with_a_mask_for_each_row(cpu):
    layer, query, keys = AdditiveAttention(3, 4, 8), torch.randn(3, 5, 3), torch.randn(1, 7, 4)
    mask = torch.rand(3, 5, 7) < 0.3
    assert_close(layer(query, keys, mask=mask), layer(query, keys.repeat(3, 1, 1), mask=mask))


def test_a_mask_edited_between_steps(cpu):
    layer, query, keys = AdditiveAttention(3, 4, 8), torch.randn(2, 3), torch.randn(2, 7, 4)

    def run(edit):
        memory, mask, outputs = layer.prepare(keys), torch.ones(2, 7, dtype=torch.bool), []
        for step in range(3):
            outputs += layer(query, memory, mask=mask)
            mask = edit(mask, 1, torch.tensor([step]), False)
        return gradients(layer, outputs)

    assert_close(run(torch.Tensor.index_fill_), run(torch.Tensor.index_fill))


def test_dropout_acts_in_training_only(cpu):
    layer, query, keys = (
        AdditiveAttention(3, 4, 8, dropout=1),
        torch.randn(2, 3),
        torch.ones(2, 7, 4),
    )
    assert not layer(query, keys)[0].any()
    assert_close(layer.eval()(query, keys)[0], torch.ones(2, 4))


def test_state_dict_names_and_shapes():
    state = AdditiveAttention(3, 4, 8, normalize=True, dtype=torch.bfloat16).state_dict()
    assert {name: tuple(x.shape) for name, x in state.items()} == {
        "weight": (8,),
        "scale": (),
        "query_proj.weight": (8, 3),
        "key_proj.weight": (8, 4),
        "key_proj.bias": (8,),
    }
    assert all(x.dtype == torch.bfloat16 for x in state.values())


QUERY, KEYS = torch.ones(2, 3), torch.ones(2, 7, 4)


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda _: AdditiveAttention(3, 0, 8), ValueError, "key_dim .* got 0"),
        (lambda _: AdditiveAttention(3, 4, 8, dropout=-1), ValueError, "dropout .* got -1"),
        (lambda _: AdditiveAttention(3, 4, 8, activation="x"), ValueError, "activation"),
        (lambda layer: layer(KEYS, KEYS), ValueError, r"query_dim, 3, got \(2, 7, 4\)"),
        (lambda layer: layer(QUERY, QUERY), ValueError, r"key_dim, 4, got \(2, 3\)"),
        (lambda layer: layer(QUERY.double(), KEYS), TypeError, "query .* got torch.float64"),
        (lambda layer: layer(QUERY, KEYS.to("meta")), ValueError, "keys .* got meta"),
        (lambda layer: layer(QUERY, KEYS, mask=torch.ones(2, 7)), TypeError, "mask must be bool"),
        (lambda layer: layer(QUERY, layer.prepare(KEYS), KEYS), ValueError, "values must be None"),
    ],
)
def test_bad_arguments(use, error, words):
    with pytest.raises(error, match=words):
        use(AdditiveAttention(3, 4, 8))
