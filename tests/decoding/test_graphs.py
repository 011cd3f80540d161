"""Graphs on a CPU, with the stand-in of `conftest`."""

import itertools

import pytest
import torch
from hypothesis import given, settings

import attnfast
from attnfast.decoding import graphs
from attnfast.engine import cache
from attnfast.rnnsearch import beam_search
from attnfast.rnnsearch.config import ATTENTIONS
from tests.decoding.chains import Chain, assert_equal
from tests.decoding.test_generate import searches, seeds
from tests.decoding.toy import Decoder, assert_same, sources
from tests.engine import spellings
from tests.engine.common import search
from tests.rnnsearch.test_search import make_model

LONG = {"beam": 3, "min_length": 9, "max_length": 9}


@settings(max_examples=8)
@given(seeds, searches())
def test_a_graph_gives_what_the_steps_give(tapes, seed, options):
    decoder, batch = Decoder(seed), sources(len(options["max_length"]), seed=seed)
    expected = decoder.generate(batch, cuda_graph=False, **options)
    assert_same(decoder.generate(batch, cuda_graph=True, **options), expected)


@torch.no_grad()
def test_batches_of_like_size_share_a_graph(tapes):
    decoder = Decoder()
    for seed, count in enumerate([3, 4, 3]):
        batch = sources(count, seed=seed)
        expected = decoder.generate(batch, cuda_graph=False, **LONG)
        assert_same(decoder.generate(batch, **LONG), expected)
    assert [tape.replays for tape in tapes] == [8 + 9 + 9]


@pytest.mark.parametrize("change", ["in place", "new data", "another model", "a number"])
def test_a_kept_graph_is_never_stale(tapes, change):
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
    assert after != before and len(tapes) == (1 if change == "in place" else 2)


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
    ],
)
def test_a_step_that_is_no_graph_runs_plainly_or_says_why(tapes, make_step, reason):
    state = torch.randn(3, 5)

    def search(cuda_graph):
        options = {"start": 1, "end": 0, "max_length": 9, "min_length": 5, "cuda_graph": cuda_graph}
        return attnfast.generate(make_step(), state, lambda x: x, **options)

    assert_same(search(None), search(False))
    with pytest.raises(ValueError, match=reason):
        search(True)
    assert not tapes


def test_a_short_job_makes_a_graph_only_if_asked(tapes, monkeypatch):
    monkeypatch.setattr(cache, "STEPS_BEFORE_FIRST_CAPTURE", 5000)
    expected = Decoder().generate(sources(2), **LONG)
    assert not tapes
    assert_same(Decoder().generate(sources(2), cuda_graph=True, **LONG), expected)
    assert len(tapes) == 1


def test_each_search_brings_its_own_keys_to_a_kept_graph(tapes):
    decoder = spellings.Decoder(third="coverage", then="masked_fill")
    for _ in range(2):
        first = decoder.first_state(3, 5)
        expected = search(decoder.step, first, decoder.output, cuda_graph=False)
        assert_same(search(decoder.step, first, decoder.output, cuda_graph=True), expected)
    assert [tape.replays for tape in tapes] == [8 + 9]


@pytest.mark.parametrize("attention", [x for x in ATTENTIONS if not x.startswith("scaled")])
def test_the_translators_step_is_a_graph(tapes, monkeypatch, attention):
    model, batch = make_model(1, attention), [[4, 5, 6], [7], [8, 9]]
    replayed = beam_search(model, batch, **LONG)
    assert tapes[0].replays == 8
    monkeypatch.setattr(graphs, "can_capture_on", lambda _: False)
    assert [x.tokens for x in replayed] == [x.tokens for x in beam_search(model, batch, **LONG)]


def test_each_search_brings_its_own_starts_prefixes_and_seeds_to_a_kept_graph(tapes):
    chain = Chain(0, sentences=3, words=9)
    for seed, prefix in enumerate([[2, 3, 4], [5, 5, 5, 5]]):
        options = LONG | {"temperature": 1, "n_best": 2, "start": [seed, 1, 2], "end": [0, 8]}
        options["prefix"] = [[], prefix, prefix[:seed]]
        expected = chain.generate(seed, cuda_graph=False, **options)
        assert_equal(chain.generate(seed, cuda_graph=True, **options), expected)
    assert [tape.replays for tape in tapes] == [8 + 9]
