"""A trained translator gives the CPU's text."""

from itertools import chain

import pytest

import attnfast
from attnfast import backends
from attnfast.rnnsearch import Translator
from attnfast.runtime.gpu import buckets
from tests.rnnsearch import toy


@pytest.mark.parametrize("as_graphs", [False, True], ids=["as written", "as graphs"])
def test_the_translations_are_the_cpus(gpu, any_gpu, request, as_graphs):
    if as_graphs:
        request.getfixturevalue("captures_at_once")
    on_cpu, on_gpu = (Translator.load(toy.FORMAT_1, device) for device in ("cpu", gpu.device))
    sources, targets = zip(*toy.pairs(3, seed=1), strict=True)
    with attnfast.use_backend("reference"):
        expected = on_cpu.candidates(sources, beam=3, n_best=2)
    actual = on_gpu.candidates(sources, beam=3, n_best=2)
    assert [best.text for best, _ in actual] == list(targets)
    for own, other in zip(chain(*actual), chain(*expected), strict=True):
        assert (own.text, own.score) == (other.text, pytest.approx(other.score, abs=1e-4))
    assert any(x.step.graph for x in buckets._kept.values()) == as_graphs


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 3], ids=["no padding", "padding"])
def test_a_card_that_triton_refuses_gets_graphs_too(graph_tokens, monkeypatch, count):
    """A T4 is one."""
    monkeypatch.setattr(backends, "triton_for", lambda _: None)
    sources, targets = zip(*toy.pairs(count, seed=1), strict=True)
    assert Translator.load(toy.FORMAT_1, "cuda").translate(sources) == list(targets)
    assert graph_tokens and all(bucket.backend is None for bucket in graph_tokens)
