import pytest
import torch
from torch.testing import assert_close

from attnfast import PointerAttention
from tests.layers.common import assert_same


def formula(layer, query, keys, mask):
    def scores(submodule, query):
        return (
            submodule.query_proj(query)[:, None] + submodule.key_proj(keys)
        ).tanh() @ submodule.weight

    for _ in range(layer.glimpses):
        weights = scores(layer.glimpse, query).masked_fill(~mask, -torch.inf).softmax(-1)
        query = (weights[..., None] * keys).sum(1)
    logits = scores(layer.pointer, query)
    logits = logits if layer.clip is None else layer.clip * logits.tanh()
    return logits.masked_fill(~mask, -torch.inf).log_softmax(-1)


@pytest.mark.parametrize("options", [{}, {"clip": 10}, {"glimpses": 2, "clip": 3.0}], ids=str)
@pytest.mark.parametrize("prepared", [False, True])
def test_matches_the_formula_with_a_mask_edited_in_place(cpu, options, prepared):
    layer = PointerAttention(4, 4, 8, **options)
    queries, keys = inputs = [torch.randn(s, requires_grad=True) for s in [(3, 2, 4), (2, 5, 4)]]
    source = layer.prepare(keys) if prepared else keys
    mask, actual, expected = torch.ones(2, 5, dtype=torch.bool), [], []
    for query in queries:
        actual.append(layer(query, source, mask=mask))
        expected.append(formula(layer, query, keys, mask))
        mask.scatter_(1, actual[-1].argmax(1, keepdim=True), False)
    assert_same(layer, inputs, actual, expected)


def test_nan_padding_and_empty_rows(cpu):
    layer = PointerAttention(4, 4, 8, glimpses=1, clip=10)
    query, keys = torch.randn(2, 3, 4), torch.randn(2, 5, 4)
    keys[0, 3:] = keys[1] = torch.nan
    actual = layer(query, layer.prepare(keys, key_lengths=[3, 0]))
    expected = torch.full((2, 3, 5), -torch.inf)
    expected[:1, :, :3] = layer(query[:1], keys[:1, :3])
    assert_same(layer, [], [actual], [expected])


def test_select(cpu):
    layer, query, keys = (
        PointerAttention(4, 4, 8, glimpses=1),
        torch.randn(1, 4),
        torch.randn(2, 5, 4),
    )
    assert_close(layer(query, layer.prepare(keys).select([1])), layer(query, keys[1:]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"clip": 0}, "clip .* got 0"),
        ({"glimpses": -1}, "glimpses .* got -1"),
        ({"glimpses": 1}, "key_dim"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        PointerAttention(3, 4, 8, **options)
