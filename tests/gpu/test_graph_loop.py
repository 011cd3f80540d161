"""What a search computes as a graph. tests/cuda_mock/ has what it costs."""

import collections
import functools
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.nn import functional

import attnfast
from attnfast import heuristics
from attnfast.decoding import search_bucket
from attnfast.decoding.loops import Match
from attnfast.rnnsearch import ModelConfig, RNNsearch, beam_search
from attnfast.runtime import interpreter
from attnfast.triton_kernels import tiles
from tests.decoding import chains, toy
from tests.decoding.chains import assert_equal
from tests.decoding.test_generate import searches, seeds
from tests.decoding.toy import assert_same
from tests.engine.common import search
from tests.spellings import Spelling, TokenDecoder
from tests.targets import triton
from tests.targets.base import fixture_over

LONG = {"beam": 3, "min_length": 9, "max_length": 9}
pytestmark = pytest.mark.gpu
target = fixture_over([triton.ON_GPU])
Chain, Decoder, sources, randn = (
    functools.partial(x, device="cuda")
    for x in (chains.Chain, toy.Decoder, toy.sources, torch.randn)
)


def uses(buckets):
    """The tokens that each has made, in the order of their first."""
    return list(collections.Counter(buckets).values())


@settings(max_examples=8)
@given(seeds, searches())
def test_a_graph_gives_what_the_steps_give(graph_tokens, seed, options):
    decoder, batch = Decoder(seed), sources(len(options["max_length"]), seed=seed)
    expected = decoder.generate(batch, cuda_graph=False, **options)
    assert_same(decoder.generate(batch, cuda_graph=True, **options), expected)


@torch.no_grad()
def test_a_later_search_of_one_shape_makes_its_first_step_there_too(graph_tokens):
    decoder = Decoder()
    for seed, count in enumerate([3, 4, 3, 3]):
        batch = sources(count, seed=seed)
        expected = decoder.generate(batch, cuda_graph=False, **LONG)
        assert_same(decoder.generate(batch, **LONG), expected)
    assert uses(graph_tokens) == [9 + 10 + 10, 10]


@pytest.mark.parametrize("change", ["in place", "new data", "another model", "a number"])
def test_a_kept_graph_is_never_stale(graph_tokens, change):
    decoder, batch = Decoder(), sources(2)
    factor = [1.0]
    decoder.output.register_forward_hook(lambda _, __, logits: logits * factor[0])
    before = decoder.generate(batch, **LONG)
    if change == "in place":
        decoder.cell.weight_hh.neg_()
    elif change == "new data":
        decoder.cell.weight_hh.data = -decoder.cell.weight_hh
    elif change == "another model":
        decoder = Decoder(1)
    else:
        factor[0] = -1.0
    after = decoder.generate(batch, **LONG)
    assert_same(after, decoder.generate(batch, cuda_graph=False, **LONG))
    assert after != before and len(uses(graph_tokens)) == (1 if change == "in place" else 2)


def counting():
    steps = itertools.count()
    return lambda _, x: (x * next(steps), x)


def branching_late():
    seen = []
    return lambda _, x: (seen.append(1) or (-x if len(seen) > 6 else x), x)


@pytest.mark.parametrize(
    ("make_step", "reason"),
    [
        (counting, "cannot follow|outlives it"),
        (branching_late, "outlives it"),
        (lambda: lambda _, x: (x * x.max().item(), x), "depends on the data|cannot follow"),
        (lambda: lambda _, x: (x, x.index_put([x > 1], x.new_ones(()))), "waits for the device"),
        (lambda: lambda _, x: (x[..., :5], torch.cat([x, x[..., :1]], -1)), "changes in shape"),
        (lambda: lambda _, x: (x + torch.bernoulli(x * 0), x + 1), "depend on a tensor"),
    ],
)
def test_a_step_that_is_no_graph_runs_plainly_or_says_why(graph_tokens, make_step, reason):
    state = randn(3, 5)

    def search(cuda_graph):
        options = {"start": 1, "end": 0, "max_length": 9, "min_length": 5, "cuda_graph": cuda_graph}
        return attnfast.generate(make_step(), state, lambda x: x, **options)

    assert_same(search(None), search(False))
    with pytest.raises(ValueError, match=reason):
        search(True)
    assert not graph_tokens


def test_a_short_job_makes_a_graph_only_if_asked(graph_tokens, monkeypatch):
    monkeypatch.setattr(heuristics, "STEPS_BEFORE_FIRST_CAPTURE", 5000)
    expected = Decoder().generate(sources(2), **LONG)
    assert not graph_tokens
    assert_same(Decoder().generate(sources(2), cuda_graph=True, **LONG), expected)
    assert uses(graph_tokens) == [9]


def test_each_search_brings_its_own_keys_to_a_kept_graph(graph_tokens):
    decoder = TokenDecoder(Spelling(term="coverage, no bias", then="masked")).cuda()
    for _ in range(2):
        with torch.device("cuda"):
            first = decoder.first_state(3, 5)
        expected = search(decoder.step, first, decoder.output, cuda_graph=False)
        assert_same(search(decoder.step, first, decoder.output, cuda_graph=True), expected)
    assert uses(graph_tokens) == [9 + 10]


def test_each_search_brings_its_own_starts_prefixes_and_seeds_to_a_kept_graph(graph_tokens):
    chain = Chain(0, sentences=3, words=9)
    for seed, prefix in enumerate([[2, 3, 4], [5, 5, 5, 5]]):
        options = LONG | {"temperature": 1, "n_best": 2, "start": [seed, 1, 2], "end": [0, 8]}
        options["prefix"] = [[], prefix, prefix[:seed]]
        expected = chain.generate(seed, cuda_graph=False, **options)
        assert_equal(chain.generate(seed, cuda_graph=True, **options), expected)
    assert uses(graph_tokens) == [9 + 10]


@pytest.mark.parametrize("room", [1, 11])
def test_a_search_may_outlast_its_trail(graph_tokens, monkeypatch, room):
    monkeypatch.setattr(search_bucket, "_TRAIL_STEPS", room)
    chain, options = Chain(0, words=9), {"beam": 3, "min_length": 25, "max_length": [25, 40]}
    expected = chain.generate(cuda_graph=False, **options)
    for _ in range(2):
        assert_equal(chain.generate(cuda_graph=True, **options), expected)
    assert uses(graph_tokens)[0] > 50


def test_a_search_leaves_its_graph_when_a_guard_fails(graph_tokens, monkeypatch):
    chain, answers = Chain(0, words=30), itertools.cycle([False, True])
    options = {"beam": 3, "min_length": 70, "max_length": 70, "no_repeat_ngram": 2}
    expected = chain.generate(cuda_graph=False, **options)
    monkeypatch.setattr(Match, "still_holds", lambda _: next(answers))
    assert_equal(chain.generate(**options), expected)
    assert uses(graph_tokens) == [70]


def test_a_step_that_raises_there_goes_on_as_written(graph_tokens, monkeypatch):
    chain = Chain(0, words=9)
    expected = chain.generate(cuda_graph=False, **LONG)
    with monkeypatch.context() as patch:
        patch.setattr(interpreter.Executable, "execute", mock.Mock(side_effect=RuntimeError))
        assert_equal(chain.generate(**LONG), expected)
    assert not graph_tokens
    assert_equal(chain.generate(**LONG), expected)
    assert uses(graph_tokens) == [10]


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: functional.dropout(x, 0.5),
        lambda x: functional.dropout(x.repeat(1, 1, 2)[..., 3:9], 0.3),
        lambda x: functional.dropout(x + 1, 0.5, inplace=True),
        lambda x: x + torch.randn_like(x) * torch.rand(x.shape[-1], device=x.device),
        lambda x: x * torch.empty_like(x).bernoulli_(0.8),
    ],
    ids=["dropout", "of a slice", "in place", "randn and rand", "bernoulli"],
)
def test_a_graph_draws_the_numbers_that_the_step_would(graph_tokens, noise):
    table, first = randn(6, 6), randn(3, 6)

    def step(tokens, state):
        return (state := noise(state + table[tokens]).tanh()), state

    def search(cuda_graph):
        torch.manual_seed(1)
        options = {"start": 1, "end": 0, "beam": 3, "min_length": 5, "max_length": [5, 20, 12]}
        found = attnfast.generate(step, first, lambda x: x + bias, cuda_graph=cuda_graph, **options)
        return found, torch.rand(1, device="cuda")

    bias = randn(6) - 9 * (torch.arange(6).cuda() == 0)
    with attnfast.use_backend("reference"):
        expected, next_number = search(False)
    for found, number in (search(True), search(True)):
        assert_same(found, expected)
        assert number == next_number
    assert len(uses(graph_tokens)) > 1  # sentences leave, as they do from the step as written


# ---- Which of Triton's kernels take part ----


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 3, "no_repeat_ngram": 2, "forbidden": [5]},
        {"beam": 9, "log_softmax": False, "cuda_graph": False},
        {"temperature": 0.8, "top_k": 9, "top_p": 0.9},
    ],
    ids=str,
)
def test_the_kernels_search_as_torch_does(target, graph_tokens, options):
    chain = Chain(0, sentences=2, words=20)
    options = options | {"n_best": 2, "max_length": [3, 9], "min_length": 2, "end": [0, 19]}
    options |= {"prefix": [[], [5, 8]]}
    with attnfast.use_backend("reference"):
        expected = chain.generate(**options)
    for _ in range(2):
        assert_equal(chain.generate(**options), expected)
    assert target.kernels_run == {"top_tokens", "advance"}
    assert bool(graph_tokens) == ("cuda_graph" not in options)


@pytest.mark.parametrize(("sentences", "cell"), [(1, "gru"), (2, "lstm"), (6, "gru")])
def test_the_translator_on_the_kernels(target, graph_tokens, sentences, cell):
    model = RNNsearch(ModelConfig(12, 12, 8, 8, 8, cell=cell, layers=1 + 2 * (cell == "lstm")))
    model.cuda()
    batch = [[4 + at, 5, 6][: 1 + at % 3] for at in range(sentences)]
    options = {"beam": 3, "min_length": 2, "max_length": 2, "need_alignments": True}
    with attnfast.use_backend("reference"):
        expected = beam_search(model, batch, **options)
    for _ in range(2):
        for own, other in zip(beam_search(model, batch, **options), expected, strict=True):
            assert (own.tokens, own.score) == (other.tokens, pytest.approx(other.score, abs=1e-5))
            torch.testing.assert_close(own.alignment, other.alignment)
    products = {"linear", "cell", "maxout"} if sentences < 6 else set()
    assert target.kernels_run == {"embed", "attend", "top_tokens", "advance", *products}
    assert uses(graph_tokens) == [2 + 3]


def test_a_state_of_any_size_and_type_follows_its_beam(target, graph_tokens):
    table, large = randn(6, 6), randn(2, tiles.MOST_MOVED_BYTES // 8)
    first = large, large.new_zeros(2, 3).bool(), large.new_zeros(2, 2).half(), large.new_zeros(2, 0)

    def step(tokens, state):
        wide, flags, narrow, empty = state
        wide, column = wide + table[tokens, :1], tokens[..., None]
        flags, narrow = flags ^ (column % 3 == torch.arange(3, device="cuda")), narrow + column
        logits = (wide[..., -6:] + flags.repeat(1, 1, 2) + narrow[..., :1] * table[0]).sin()
        return 3 * logits, (wide, flags, narrow, empty + 1)

    options = {"start": 1, "end": 0, "beam": 3, "n_best": 3, "min_length": 4, "max_length": 4}
    with attnfast.use_backend("reference"):
        expected = attnfast.generate(step, first, lambda x: x, **options)
    assert_same(attnfast.generate(step, first, lambda x: x, **options), expected)
    assert graph_tokens and "source_0" in target.calls[-1][2]


@pytest.mark.parametrize("log_softmax", [True, False])
def test_an_output_layer_that_is_all_of_the_step(target, graph_tokens, log_softmax):
    """So the ranking alone has the number of rows."""
    output, first = nn.Sequential(nn.Linear(4, 9), nn.LogSoftmax(-1)).cuda(), randn(2, 4)
    options = {"start": 1, "end": 0, "beam": 3, "max_length": 2, "log_softmax": log_softmax}

    def search():
        return attnfast.generate(lambda _, x: (x.cos(), x + 1), first, output, **options)

    with attnfast.use_backend("reference"):
        expected = search()
    assert_same(search(), expected)
    assert "weight" in target.calls[-2][2] and graph_tokens
