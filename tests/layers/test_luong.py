import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from attnfast import AdditiveAttention, LuongAttention
from attnfast.layers.luong import SCORES
from tests.layers.common import assert_same

each_score = pytest.mark.parametrize("score", SCORES)


def make(score, **options):
    return LuongAttention(4, 4, 6, score=score, max_length=9, **options)


def formula(layer, q, k):
    """Scores (B, n, m), as the paper writes them."""
    if layer.score == "location":
        return layer.location(q)[..., : k.shape[1]]
    if layer.score == "concat":
        pairs = torch.cat(torch.broadcast_tensors(q[:, :, None], k[:, None]), -1)
        joined = torch.cat([layer.concat.query_proj.weight, layer.concat.key_proj.weight], 1)
        return torch.tanh(pairs @ joined.T) @ layer.concat.weight
    between = layer.key_proj.weight if "general" in layer.score else torch.eye(4)
    return torch.einsum("biq,qk,bjk->bij", q, between, k) / (2 if "scaled" in layer.score else 1)


@each_score
def test_matches_the_formula(score):
    @given(st.tuples(*[st.integers(1, 9)] * 3), st.booleans(), st.booleans(), st.booleans())
    def run(sizes, prepared, need_weights, masked):
        torch.manual_seed(sum(sizes))
        layer, (batch, n, m) = make(score), sizes
        shapes = (batch, n, 4), (batch, m, 4), (batch, m, 3)
        query, keys, values = inputs = [torch.randn(s, requires_grad=True) for s in shapes]
        mask = (torch.rand(sizes) < 0.6) | (torch.arange(m) == 0) if masked else None
        scores = formula(layer, query, keys)
        weights = (scores.masked_fill(~mask, -torch.inf) if masked else scores).softmax(-1)
        source = (layer.prepare(keys, values),) if prepared else (keys, values)
        actual = layer(query, *source, mask=mask, need_weights=need_weights)
        assert_same(layer, inputs, actual, (weights @ values, weights if need_weights else None))

    run()


def test_concat_is_fused(cpu):
    make("concat")(torch.ones(2, 4), torch.ones(2, 5, 4))
    assert [kernel for kernel, _, _ in cpu.calls] == ["attend"]


@each_score
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("how", ["lengths", "mask", "memory"])
def test_nan_padding_and_empty_rows(score, need_weights, how):
    layer, query, keys = make(score), torch.randn(2, 4), torch.randn(2, 7, 4)
    keys[0, 4:] = keys[1] = query[1] = torch.nan
    inputs = [query.requires_grad_(), keys.requires_grad_()]
    options = {"mask": ~keys.isnan().any(-1)} if how == "mask" else {"key_lengths": [4, 0]}
    source = layer.prepare(keys, **options) if how == "memory" else keys
    context, _ = layer(
        query, source, need_weights=need_weights, **{} if how == "memory" else options
    )
    alone, _ = layer(query[:1], keys[:1, :4])
    assert_same(layer, inputs, [context], [torch.cat([alone, torch.zeros(1, 4)])])


@each_score
def test_memories_select_copy_and_refuse_edits(score):
    layer, query, keys = make(score), torch.randn(2, 3, 4), torch.randn(3, 7, 4)
    memory = layer.prepare(keys, key_lengths=[7, 2, 5])
    expected = layer(query, keys[[2, 1]], key_lengths=[5, 2])
    assert_close(layer(query, memory.select([2, 1])), expected)
    with torch.no_grad():
        other = copy.deepcopy(layer.prepare(keys[[2, 1]], key_lengths=[5, 2]))
    assert_close(layer(query, other), expected)
    keys.neg_()
    with pytest.raises(RuntimeError, match="keys was edited in place"):
        layer(query[0], memory)


@each_score
def test_time_first_and_dropout(score):
    layer, query, keys = (
        make(score, batch_first=False, dropout=1),
        torch.randn(3, 2, 4),
        torch.randn(7, 2, 4),
    )
    assert not layer(query, keys)[0].any() and not layer(query, keys, need_weights=False)[0].any()
    context, weights = layer.eval()(query, keys)
    assert_close(weights, formula(layer, query.transpose(0, 1), keys.transpose(0, 1)).softmax(-1))
    assert_close(context, torch.einsum("bij,jbd->ibd", weights, keys))


QUERY, KEYS = torch.ones(2, 4), torch.ones(2, 10, 4)


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda: make("cosine"), ValueError, "score must be one of .* got 'cosine'"),
        (lambda: LuongAttention(4, 5, score="dot"), ValueError, "key_dim must equal .* got 5"),
        (lambda: LuongAttention(4, 4, score="location"), ValueError, "max_length .* got None"),
        (lambda: make("location")(QUERY, KEYS), ValueError, "max_length, 9, got 10"),
        (lambda: make("dot")(KEYS[:, :2], KEYS, mask=KEYS[..., 0].bool()), ValueError, "None"),
        (
            lambda: make("dot")(QUERY, AdditiveAttention(4, 4, 4).prepare(KEYS)),
            TypeError,
            "prepare",
        ),
    ],
)
def test_bad_arguments(use, error, words):
    with pytest.raises(error, match=words):
        use()
