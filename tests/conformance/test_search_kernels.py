"""The kernels that rank and draw tokens, and keep a search's books."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast.core import kernels, products
from attnfast.decoding.beams import Beams
from attnfast.decoding.choices import Chooser
from attnfast.decoding.rules import Rules
from attnfast.heuristics import WIDE_BEAM
from tests.conformance.test_decoding_kernels import counts, dtypes, quick, sizes
from tests.decoding.chains import Chain, assert_equal
from tests.targets import cpu
from tests.targets.base import fixture_over

target = fixture_over(cpu.TARGETS)


def choices_of(features, output, totals, allowed, step=0, in_torch=False, **options):
    """By the CPU's kernel, with the operands that a native search gives it."""
    rules, (batch, stepped, _) = Rules.checked(**options), features.shape
    chooser, seeds = Chooser(rules, totals.device, None), torch.arange(batch) * 7919
    if in_torch:
        beams = Beams._make([None] * len(Beams._fields))
        beams = beams._replace(totals=totals, seeds=seeds, step_counters=torch.tensor([step]))
        return chooser.from_logits(output(features), beams, allowed)
    if product := products.operands_of_layer(output, features):
        operands = product[0] | {"input": features.contiguous()}
    else:
        operands = {"logits": output(features).contiguous()}
    choices = operands["top_scores"], operands["top_tokens"] = chooser.room_for(stepped, totals)
    operands |= {"ends": chooser.ends, "seeds": seeds}
    operands |= {} if allowed is None else {"allowed": allowed.expand(batch, stepped, -1)}
    operands[chooser.name_of_totals(totals.shape[1])] = totals[:, :stepped]
    kernels.launch("top_tokens", operands, rules.kernel_options(step))
    return choices


def choose(output, features, end, count, allowed=None):
    """Each row is a sentence at its first step, so that any number of rows suits any count."""
    rows = features.flatten(0, 1)[:, None]
    totals = torch.zeros(len(rows), count, dtype=torch.float64)
    choices = choices_of(rows, output, totals, allowed, end=end)
    return type(choices)(*[x.view(*features.shape[:2], -1) for x in choices])


def assert_ranked(choices, logits, end, allowed):
    """Against float64. Where logits tie within rounding, either token may be chosen."""
    exact = logits.double().log_softmax(-1)
    candidates = exact.masked_fill(~allowed | (torch.arange(len(allowed)) == end), -math.inf)
    count = choices.scores.shape[-1] - 1
    best = nn.functional.pad(candidates, (0, count), value=-math.inf).topk(count).values
    close = {"atol": 1e-5, "rtol": 1e-5, "check_dtype": False}
    torch.testing.assert_close(
        choices.scores, torch.cat([best, exact[..., end, None]], -1), **close
    )
    torch.testing.assert_close(candidates.gather(-1, choices.tokens[..., :-1]), best, **close)
    assert (choices.tokens[..., -1] == end).all()
    for row in choices.tokens.flatten(0, 1).tolist():
        assert len({*row} - {end}) == len(row) - row.count(end)


@pytest.mark.parametrize("fused", [True, False])
@quick
@given(counts, sizes, st.sampled_from([1, 2, 17, 257, 1100]), st.integers(1, 20), dtypes, st.data())
@torch.no_grad()
def test_top_tokens(target, monkeypatch, fused, beams, width, vocabulary, count, dtype, data):
    monkeypatch.setattr("attnfast.heuristics.WIDE_BEAM", 21)
    layer, features = nn.Linear(width, vocabulary).to(dtype), target.randn(2, beams, width, scale=4)
    features, end = features.to(dtype), data.draw(st.integers(0, vocabulary - 1))
    allowed = (torch.rand(vocabulary) < 0.8) | (torch.arange(vocabulary) == end)
    if fused:
        logits = features.double() @ layer.weight.double().T + layer.bias.double()
    else:
        logits = layer(features)
    choices = choose(
        layer if fused else lambda x: logits.view(*x.shape[:2], -1), features, end, count, allowed
    )
    assert_ranked(choices, logits, end, allowed)
    assert ("input" in target.calls[-1][2]) == fused


def test_an_int8_layer_ranks_and_draws(target):
    layer, features = attnfast.quantize(nn.Linear(50, 600)), target.randn(2, 3, 50)
    assert_ranked(
        choose(layer, features, 3, 5), layer(features), 3, torch.ones(600, dtype=torch.bool)
    )
    totals = torch.zeros(2, 3, dtype=torch.float64)
    fused, apart = (
        choices_of(features, x, totals, None, end=3, temperature=1)
        for x in (layer, lambda x: layer(x))
    )
    torch.testing.assert_close(fused, apart)


@torch.no_grad()
def test_ranking_awkward_logits(target):
    logits = target.randn(1, 6, 70_000)
    logits[0, 0] = logits[0, 0].sort().values  # each is a new best
    logits[0, 1, :69_000] = -math.inf
    logits[0, 2] = 3.0
    logits[0, 3] = 1e4 * logits[0, 3]
    logits[0, 4, 500], logits[0, 5] = math.nan, -math.inf
    allowed = torch.ones(70_000, dtype=torch.bool)
    choices = choose(lambda x: x, logits, 7, 4)
    assert_ranked(type(choices)(*[x[:, :4] for x in choices]), logits[:, :4], 7, allowed)
    assert choices.scores[0, 4, -1].isnan() and (choices.scores[0, 5] == -math.inf).all()


@pytest.mark.parametrize("fused", [True, False])
@quick
@given(st.integers(WIDE_BEAM, 120), st.sampled_from([2, 17, 300, 1100]), st.booleans(), dtypes)
@torch.no_grad()
def test_a_wide_beam_lists_its_sentences_best(target, fused, width, vocabulary, ties, dtype):
    layer, features = nn.Linear(9, vocabulary), target.randn(3, width, 9, scale=0 if ties else 4)
    layer, features = layer.to(dtype), features.to(dtype)
    totals, allowed = -torch.rand(3, width).double() * (not ties), torch.rand(vocabulary) < 0.8
    totals[1, 3:] = -math.inf
    living, output = totals > -math.inf, layer if fused else lambda x: layer(x)
    wide = choices_of(features, output, totals, allowed, end=1)
    assert "totals" in target.calls[-1][2]
    with mock.patch("attnfast.heuristics.WIDE_BEAM", math.inf):
        each = choices_of(features, output, totals, allowed, end=1)

    def best(choices):
        is_listed = (choices.scores[..., :-1] > -math.inf).cumprod(-1).bool()
        listed = torch.where(is_listed, totals[..., None] + choices.scores[..., :-1], -math.inf)
        return listed.flatten(1).topk(width).values

    torch.testing.assert_close(best(wide), best(each), atol=1e-5, rtol=1e-6)
    torch.testing.assert_close(wide.scores[..., -1][living], each.scores[..., -1][living])


@torch.no_grad()
def test_a_vacant_slot_is_not_ranked(target):
    layer, features = nn.Linear(40, 700), target.randn(3, 5, 40)
    totals = torch.where(torch.rand(3, 5) < 0.5, -1.0, -math.inf).double()
    choices, living = (
        choices_of(features, layer, totals, None, end=1),
        totals == -1,
    )
    assert (choices.tokens[~living] == -1).all()  # as the target filled them
    listed = type(choices)(*[x[living][None] for x in choices])
    assert_ranked(listed, layer(features)[living][None], 1, torch.ones(700, dtype=torch.bool))


@pytest.mark.parametrize("fused", [True, False])
@quick
@given(
    st.sampled_from([(2, 1, 40), (3, 5, 5), (2, 60, 60)]),
    st.sampled_from([2, 17, 257, 1100]),
    st.sampled_from([1e-300, 0.3, 1, 5, 1e300]),
    st.sampled_from([0, 1, 3, 100, 10**9]),
    st.sampled_from([1, 0.93, 0.31, 1e-9]),
    st.sampled_from([0, 0.01, 1, 30]),
    st.booleans(),
)
@torch.no_grad()
def test_draws_equal_their_definition(
    target, fused, shape, vocabulary, temperature, top_k, top_p, spread, log_softmax
):
    """The logits are exact in any order of summation, and many are equal."""
    batch, stepped, width = shape
    layer, features = (
        nn.Linear(4, vocabulary, bias=False),
        (target.randn(batch, stepped, 4) * 4).round(),
    )
    layer.weight.copy_(
        (torch.randn(vocabulary, 4) * 4).round()
        * 2.0 ** round(math.log2(spread / 32 or 1))
        * (spread > 0)
    )
    allowed = torch.rand(batch, stepped, vocabulary) < 0.8
    totals = torch.zeros(batch, width, dtype=torch.float64)
    options = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "log_softmax": log_softmax,
    }
    options |= {"end": [1, 0], "min_length": 4 * log_softmax}
    output = layer if fused else lambda x: layer(x)
    actual = choices_of(features, output, totals, allowed, 3, **options)
    expected = choices_of(features, output, totals, allowed, 3, in_torch=True, **options)
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-5, rtol=1e-5)
    exists = expected.scores > -math.inf
    assert torch.equal(actual.tokens[exists], expected.tokens[exists])


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 4},
        {"beam": WIDE_BEAM - 1, "no_repeat_ngram": 1},
        {"beam": WIDE_BEAM, "log_softmax": False},
        {"beam": 150, "forbidden": [5, 6]},
        {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    ],
    ids=str,
)
def test_the_search_equals_its_definition(target, options):
    chain = Chain(0, sentences=3, words=300)
    options = options | {"n_best": 3, "max_length": [3, 9, 6], "min_length": 1, "end": [0, 69]}
    options |= {"prefix": [[], [5, 8, 8], [7]]}
    actual = chain.generate(**options)
    with attnfast.use_backend("reference"):
        expected = chain.generate(**options)
    assert_equal(actual, expected)
    for own, others in zip(actual, expected, strict=True):
        assert own == [(x.tokens, pytest.approx(x.score, abs=1e-5), x.truncated) for x in others]
    assert target.kernels_run == {"conclude"}
