"""The reference is every other test's oracle, so it is held against scalar arithmetic here."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attnfast

SCALAR = {"tanh": math.tanh, "relu": lambda x: max(x, 0), "leaky_relu": lambda x: max(x, 0.3 * x)}


@given(st.tuples(*[st.integers(1, 4)] * 4), st.sampled_from(list(SCALAR)), st.integers(0, 99))
def test_against_the_formula(sizes, activation, seed):
    torch.manual_seed(seed)
    n, m, width, value_width = sizes
    query, key, value, weight = (
        torch.randn(shape, dtype=torch.float64)
        for shape in [(n, width), (m, width), (m, value_width), (width,)]
    )
    mask = torch.rand(n, m) < 0.6
    options = {"activation": activation, "negative_slope": 0.3}
    context, weights = attnfast.additive_attention(
        query, key, value, weight, mask=mask, need_weights=True, **options
    )
    scores = attnfast.additive_scores(query, key, weight, **options)
    for i, q in enumerate(query.tolist()):
        row = [
            sum(w * SCALAR[activation](q[h] + k[h]) for h, w in enumerate(weight.tolist()))
            for k in key.tolist()
        ]
        exps = [math.exp(score) * bool(mask[i, j]) for j, score in enumerate(row)]
        shares = [e / (sum(exps) or 1) for e in exps]
        mixed = [sum(p * v[d] for p, v in zip(shares, value.tolist())) for d in range(value_width)]  # noqa: B905
        assert scores[i].tolist() == pytest.approx(row)
        assert weights[i].tolist() == pytest.approx(shares)
        assert context[i].tolist() == pytest.approx(mixed)


def test_key_bias_is_added_to_the_keys():
    query, key, bias, weight = (
        torch.randn(shape, dtype=torch.float64) for shape in [(2, 4), (2, 5, 4), (2, 5, 4), (4,)]
    )
    actual, _ = attnfast.prepare(key, key, weight).attend(query, key_bias=bias)
    torch.testing.assert_close(
        actual, attnfast.additive_attention(query, key + bias, key, weight)[0]
    )


def test_dropout_rescales_follows_the_seed_and_spares_the_returned_weights():
    query, key, value = torch.randn(50, 4), torch.randn(40, 4), torch.eye(40)

    def run(seed):
        torch.manual_seed(seed)
        return attnfast.additive_attention(
            query, key, value, torch.ones(4), dropout_p=0.25, need_weights=True
        )

    dropped, weights = run(1)
    kept = dropped != 0
    assert weights.all() and kept.float().mean().item() == pytest.approx(0.75, abs=0.04)
    torch.testing.assert_close(dropped[kept], weights[kept] / 0.75)
    assert torch.equal(run(1)[0], dropped) and not torch.equal(run(2)[0], dropped)


@pytest.mark.parametrize("empty", range(4))
@pytest.mark.parametrize("prepared", [False, True])
def test_empty_sizes(empty, prepared):
    batch, n, m, width = (0 if at == empty else size for at, size in enumerate((2, 3, 4, 5)))
    shapes = [(batch, n, width), (batch, m, width), (batch, m, 6), (width,)]
    query, key, value, weight = inputs = [torch.randn(s, requires_grad=True) for s in shapes]
    options = {"key_lengths": [m] * batch}
    if prepared:
        memory = attnfast.prepare(key, value, weight, **options)
        context, weights = memory.attend(query, need_weights=True)
    else:
        context, weights = attnfast.additive_attention(*inputs, need_weights=True, **options)
    assert (context.shape, weights.shape) == ((batch, n, 6), (batch, n, m))
    expected = value.mean(1, keepdim=True) if m else torch.zeros(())
    torch.testing.assert_close(context, expected.expand_as(context))
    context.sum().backward()
    assert all(x.grad.isfinite().all() for x in inputs)
