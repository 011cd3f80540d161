"""Triton's kernels for a step's products and its search, against their definitions in torch."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from attnfast import accuracy, backends
from attnfast.backends.base import NO_OPTIONS
from attnfast.decoding import bookkeeping
from attnfast.decoding.beams import Beams
from attnfast.decoding.choices import Choices, Chooser
from attnfast.decoding.rules import Rules, Sentences
from attnfast.runtime import definitions
from attnfast.triton_kernels import tiles
from tests.conformance.test_decoding_kernels import dtypes, misaligned
from tests.conformance.test_search_kernels import assert_ranked
from tests.targets import triton
from tests.targets.base import fixture_over

target = fixture_over(triton.TARGETS)
quick = settings(max_examples=12)
rows = st.sampled_from([1, 2, 5, 8, 9, tiles.MOST_ROWS])
widths = st.lists(st.sampled_from([1, 3, 8, 24, 260, 520]), min_size=1, max_size=3)


def run(kernel, tensors, **more):
    backends.load("triton").run_decoding(kernel, NO_OPTIONS, tensors, **more)


def named(parts):
    return dict(zip(("input", "input_2", "input_3"), parts, strict=False))


def assert_accurate(actual, define, *given):
    def widened(x):
        if isinstance(x, torch.Tensor):
            return x.double()
        if isinstance(x, dict):
            return {name: widened(part) for name, part in x.items()}
        return [widened(part) for part in x] if isinstance(x, list) else x

    for own, exact, same in zip(actual, define(*widened([*given])), define(*given), strict=True):
        assert accuracy.violation(own, exact, same) is None


@pytest.mark.parametrize("activation", ["", *definitions.ACTIVATIONS])
@settings(max_examples=5)
@given(rows, widths, st.sampled_from([1, 7, 12]), dtypes, st.booleans())
@example(70, [40, 8], 66, torch.float32, True)  # the tile for many rows
def test_products(target, activation, count, widths, units, dtype, is_plain):
    outputs = units * (2 if activation == "maxout" else 1)
    lay_out = torch.clone if is_plain else misaligned
    parts = [lay_out(target.randn(count, width, dtype=dtype)) for width in widths]
    weight = target.randn(outputs, sum(widths), scale=sum(widths) ** -0.5, dtype=dtype)
    layer = {"weight": lay_out(weight)}
    layer |= {"bias": target.randn(outputs, dtype=dtype)} if is_plain else {}
    result = lay_out(parts[0].new_empty(count, units))
    if activation == "maxout":
        run("maxout", named(parts) | layer | {"maxima": result})
    else:
        run("linear", named(parts) | layer | {"output": result}, function=activation)
    layer |= {"activation": activation} if activation else {}
    assert_accurate([result], definitions.linear, parts, [layer])


@pytest.mark.parametrize("gates", [3, 4], ids=["GRU", "LSTM"])
@quick
@given(rows, widths, st.sampled_from([1, 5, 8]), dtypes, st.booleans(), st.sampled_from([1, 100]))
@example(1, [8], 2, torch.float32, True, 1e-3)
def test_cells(target, gates, count, widths, units, dtype, is_plain, scale):
    lay_out = torch.clone if is_plain else misaligned
    parts = [lay_out(target.randn(count, x, scale=scale, dtype=dtype)) for x in widths]
    state = [lay_out(target.randn(count, units, dtype=dtype)) for _ in range(gates - 2)]
    weights = {}
    for side, width in (("", sum(widths)), ("hidden_", units)):
        weight = target.randn(gates * units, width, scale=width**-0.5, dtype=dtype)
        weights[f"{side}weight"] = lay_out(weight)
        weights |= {f"{side}bias": target.randn(gates * units, dtype=dtype)} if is_plain else {}
    new = [torch.empty_like(x) for x in state]
    own = dict(zip(("hidden", "cell"), state, strict=False))
    own |= dict(zip(("new_hidden", "new_cell"), new, strict=False))
    run("cell", named(parts) | weights | own)

    def define(*given):
        return [definitions.cell(*given)] if gates == 3 else definitions.cell(*given)

    assert_accurate(new, define, parts, state, weights)


@pytest.mark.parametrize("activation", list(definitions.ACTIVATIONS))
def test_a_row_that_is_not_finite_spoils_no_other(target, activation):
    x, weight = target.randn(4, 9), target.randn(6, 9)
    x[1, 2], x[2, 3] = math.nan, math.inf
    (expected,) = definitions.linear([x], [{"weight": weight, "activation": activation}])
    kernel, name = ("maxout", "maxima") if activation == "maxout" else ("linear", "output")
    actual = torch.empty_like(expected)
    run(kernel, {"input": x, "weight": weight, name: actual}, function=activation)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@quick
@given(st.sampled_from([1, 9, tiles.COPY.columns + 8]), dtypes)
def test_a_scaled_lookup(target, width, dtype):
    table, picks = misaligned(target.randn(5, width, dtype=dtype)), target.tensor([[4, 0, 4]])
    picked = table.new_empty(1, 3, width)
    run("embed", {"table": table, "picks": picks, "picked": picked}, factor=24.9)
    assert torch.equal(picked, definitions.scaled_embedding(table, picks, 24.9))


def test_a_lookup_never_reads_beyond_its_table(target):
    """A sentence that ends at its first step is fed its start again, from any table."""
    table, picked = target.randn(5, 8), target.randn(1, 2, 8)
    run("embed", {"table": table, "picks": target.tensor([[5, 4]]), "picked": picked})
    assert not picked[0, 0].any() and torch.equal(picked[0, 1], table[4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("length", [3, 2 * tiles.COPY.columns + 16])
def test_a_refresh_sees_every_bit(target, dtype, length):
    source = torch.zeros(length, dtype=dtype, device=target.device)
    source[0] = math.nan if dtype.is_floating_point else 1
    copy = source.clone()
    for changes in (False, True):
        source[-1] = (-0.0 if dtype.is_floating_point else 1) if changes else 0
        stale = torch.zeros(1, dtype=torch.int32, device=target.device)
        run("refresh", {"source": source, "copy": copy, "stale": stale})
        assert stale.item() == changes
        assert torch.equal(copy.view(torch.uint8), source.view(torch.uint8))


# ---- The search ----


def beams_for(target, rules, limits, step=0):
    sentences = Sentences([1] * len(limits), limits, None)
    beams = Beams.start(sentences, rules, torch.arange(len(limits)) * 7919, torch.device("cpu"))
    beams.step_counters[:] = step
    return beams.on(torch.device(target.device))


def choose(target, logits, allowed=None, product=None, function="", in_torch=False, **options):
    rules, (batch, stepped, _) = Rules.checked(**options), logits.shape
    chooser = Chooser(rules, logits.device, None if in_torch else backends.load("triton"))
    beams = beams_for(target, rules, [9] * batch, 3)
    if product is None:
        return chooser.from_logits(logits, beams, allowed)
    return chooser.on_kernel(product, stepped, beams, allowed, function)


@pytest.mark.parametrize("fused", [True, False])
@quick
@given(rows, widths, st.sampled_from([1, 2, 17, 130]), st.sampled_from([1, 5, 9, 32]), dtypes)
@example(2, [8], 2 * tiles.RANK.columns + 5, 32, torch.float32)
def test_top_tokens(target, fused, count, widths, vocabulary, beam, dtype):
    parts = [target.randn(count, width, scale=4, dtype=dtype) for width in widths]
    layer = nn.Linear(sum(widths), vocabulary).to(target.device, dtype).requires_grad_(False)
    exact = nn.functional.linear(
        torch.cat(parts, 1).double(), *map(torch.Tensor.double, layer.parameters())
    )
    logits, end = (exact if fused else exact.to(dtype))[:, None], vocabulary // 2
    allowed = target.tensor((torch.rand(vocabulary) < 0.8) | (torch.arange(vocabulary) == end))
    product = named(parts) | dict(layer.named_parameters()) if fused else None
    choices = choose(target, logits, allowed, product, end=end, beam=beam)
    assert_ranked(Choices(*[x.cpu() for x in choices]), logits.cpu(), end, allowed.cpu())


@pytest.mark.parametrize("log_softmax", [True, False])
@pytest.mark.parametrize("kind", ["logits", "a product", "a product and its log_softmax"])
def test_ranking_awkward_logits(target, kind, log_softmax):
    rows = target.randn(7, 150)
    rows[0], rows[2], rows[3] = rows[0].sort().values, 3.0, 1e4 * rows[3]
    rows[1, :148], rows[4, 70], rows[5], rows[6, 9] = -math.inf, math.nan, -math.inf, math.inf
    options = {"end": [7, 149, 0], "beam": 4, "log_softmax": log_softmax}
    allowed = target.tensor(torch.rand(2, 3, 150) < 0.8)
    for at, row in enumerate(rows):
        zeros = {"input": row.new_zeros(6, 1), "weight": row.new_zeros(150, 1)}
        product = None if kind == "logits" else zeros | {"bias": row}
        function = "log_softmax" * ("log_softmax" in kind)
        logits = (row.log_softmax(0) if function else row).expand(2, 3, -1)
        actual = choose(target, logits, allowed, product, function, **options)
        expected = choose(target, logits, allowed, in_torch=True, **options)
        compared = slice(4, None) if expected.scores.isnan().any() else slice(None)
        torch.testing.assert_close(
            *[x.scores[..., compared] for x in (actual, expected)], equal_nan=True
        )
        assert actual.tokens.min() >= 0 and actual.tokens.max() < 150
        if at in (0, 1, 3):
            exists = expected.scores > -math.inf
            assert torch.equal(actual.tokens[exists], expected.tokens[exists])


@settings(max_examples=30)
@given(
    st.sampled_from([(2, 1, 9), (2, 2, 2), (1, 1, 1)]),
    st.sampled_from([2, 17, 257]),
    st.sampled_from([1e-300, 0.3, 1, 5, 1e300]),
    st.sampled_from([0, 1, 3, 100, 10**9]),
    st.sampled_from([1, 0.93, 0.31, 1e-9]),
    st.sampled_from([0, 2**-12, 2**-5, 1]),
    st.booleans(),
)
@example((1, 1, 5), 2 * tiles.DRAW.columns + 5, 5, 3000, 0.93, 2**-5, True)
def test_draws(target, shape, vocabulary, temperature, top_k, top_p, spread, log_softmax):
    """Many logits are equal."""
    batch, stepped, width = shape
    logits = (target.randn(batch, stepped, vocabulary) * 16).round() * spread
    allowed = target.tensor(torch.rand(logits.shape) < 0.8)
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "n_best": width}
    options |= {"end": [1, 0], "min_length": 4 * log_softmax, "log_softmax": log_softmax}
    actual = choose(target, logits, allowed, **options)
    expected = choose(target, logits, allowed, in_torch=True, **options)
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-5, rtol=1e-5)
    exists = expected.scores > -math.inf
    assert torch.equal(actual.tokens[exists], expected.tokens[exists])


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_draws_from_a_row_that_is_not_finite(target, bad):
    logits = target.randn(1, 1, 20)
    logits[..., slice(None) if bad < 0 else 5] = bad
    choices = choose(target, logits, end=0, temperature=1, top_k=3, top_p=0.5)
    assert 0 <= choices.tokens[0, 0, 0] < 20
    assert (choices.scores == bad).all() if bad < 0 else choices.scores[0, 0, -1].isnan()


@settings(max_examples=30)
@given(
    st.sampled_from([1, 2, 5, 8, 9, tiles.MOST_SLOTS]),
    st.sampled_from([[0], [3, 0, 7]]),
    st.sampled_from([0, 0.6, 1]),
    st.sampled_from([0, 0.3, 0.9]),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_bookkeeping(target, width, ends, penalty, impossible, samples, log_softmax, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    n_best = width if samples else data.draw(st.integers(1, width))
    options = {"min_length": 1, "length_penalty": penalty, "log_softmax": log_softmax}
    rules = Rules.checked(ends, width, n_best, temperature=float(samples), **options)
    actual, expected = (beams_for(target, rules, [2, 4]) for _ in range(2))
    chooser, stepped = Chooser(rules, actual.totals.device, None), 1
    trail = actual.moves.new_zeros(3, 2, 2, width)
    for step in range(5):
        logits = target.randn(2, stepped, 12)
        logits[target.tensor(torch.rand(logits.shape) < impossible)] = -math.inf
        logits[0, 0, 1] += math.nan if step == 2 and not impossible else 0
        choices = chooser.from_logits(logits, expected, None)
        more = {"trail": trail}
        for at, words in enumerate([3, tiles.ADVANCE[0].columns + 1, 1, 2][: step + 1]):
            more[f"source_{at}"] = target.tensor(torch.randint(999, (2 * stepped, words)).int())
            more[f"target_{at}"] = more[f"source_{at}"].new_empty(2 * width, words)
        on_triton = Chooser(rules, chooser.ends.device, backends.load("triton"))
        bookkeeping.advance(actual, choices, on_triton, **more)
        bookkeeping.advance(expected, choices, chooser)
        has_nan = expected.best_scores[:, :1].isnan()  # the rest then means nothing
        exists = (expected.best_scores > -math.inf) & ~has_nan
        assert torch.equal(actual.best_scores[:, :1].isnan(), has_nan)
        assert torch.equal((actual.best_scores > -math.inf) & ~has_nan, exists)
        for name, own in [pair for pair in actual._asdict().items() if pair[1] is not None]:
            part = exists if name.startswith("best_") else ...
            other, close = getattr(expected, name), {"atol": 0, "rtol": 1e-14, "equal_nan": True}
            torch.testing.assert_close(own[part], other[part], **close, msg=name)
        assert torch.equal(trail[step % 3, 0], expected.moves)
        assert torch.equal(trail[step % 3, 1].view(torch.float64), expected.totals)
        for at in range(len(more) // 2):
            assert torch.equal(
                more[f"target_{at}"], more[f"source_{at}"][expected.origins.flatten()]
            )
        stepped = width
