import pytest
import torch

import attnfast
from attnfast.decoding import graphs
from attnfast.rnnsearch import beam_search
from attnfast.rnnsearch.config import ATTENTIONS
from tests.decoding.chains import Chain, assert_equal
from tests.decoding.toy import Decoder, assert_same, sources
from tests.rnnsearch.test_search import make_model

OPTIONS = {"beam": 4, "n_best": 2, "min_length": 9, "max_length": 20, "no_repeat_ngram": 3}


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_generate_gives_what_it_gives_on_the_cpu(gpu, captures_at_once, cuda_graph):
    on_cpu, on_gpu = Decoder(), Decoder(device=gpu.device)
    for seed, count in enumerate([3, 4, 1]):
        with attnfast.use_backend("reference"):
            expected = on_cpu.generate(sources(count, seed=seed), **OPTIONS)
        batch = sources(count, seed=seed, device=gpu.device)
        assert_same(on_gpu.generate(batch, cuda_graph=cuda_graph, **OPTIONS), expected)


@pytest.mark.parametrize("cuda_graph", [True, False])
@pytest.mark.parametrize(
    "own",
    [
        {"beam": 4},
        {"beam": 4, "log_softmax": False},
        {"temperature": 0.8, "top_k": 9, "top_p": 0.9},
    ],
    ids=str,
)
def test_every_option_gives_what_it_gives_on_the_cpu(gpu, own, cuda_graph):
    gpu.calls.append("this step has no attention")
    for seed in range(2):
        chain = Chain(seed, sentences=3, words=12)
        options = (
            OPTIONS
            | own
            | {"start": [1, 2, 3], "end": [0, 11], "prefix": [[], [4 + seed, 5, 6], [7]]}
        )
        with attnfast.use_backend("reference"):
            expected = chain.generate(seed, **options)
        chain.table, chain.biases = chain.table.to(gpu.device), chain.biases.to(gpu.device)
        assert_equal(chain.generate(seed, cuda_graph=cuda_graph, **options), expected)


@pytest.mark.parametrize("attention", [name for name in ATTENTIONS if name != "none"])
def test_the_translator_captures_one_graph_for_like_batches(
    gpu, captures_at_once, monkeypatch, attention
):
    captures, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *x: captures.append(1) or capture(*x))
    monkeypatch.setattr(graphs, "_kept", type(graphs._kept)())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_cpu, on_gpu = make_model(1, attention), make_model(1, attention).to(gpu.device)
    gpu.calls.append("the dot-product scores need no kernel")
    for batch in ([[4, 5, 6], [7], [8, 9]], [[5, 5, 5], [6], [7], [9, 8]]):
        with attnfast.use_backend("reference"):
            expected = beam_search(on_cpu, batch, min_length=9)
        actual = beam_search(on_gpu, batch, min_length=9)
        assert [x.tokens for x in actual] == [x.tokens for x in expected]
    assert len(captures) == 1
