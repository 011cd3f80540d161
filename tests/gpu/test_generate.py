from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnfast
from attnfast.rnnsearch import beam_search
from attnfast.rnnsearch.config import ATTENTIONS
from attnfast.runtime.gpu import buckets
from tests.decoding.chains import Chain, assert_equal
from tests.decoding.toy import Decoder, assert_same, sources
from tests.rnnsearch.test_search import make_model

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("any_gpu")]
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
def test_every_option_gives_what_it_gives_on_the_cpu(own, cuda_graph):
    for seed in range(2):
        on_cpu, chain = (Chain(seed, 3, words=12, device=x) for x in ("cpu", "cuda"))
        options = (
            OPTIONS
            | own
            | {"start": [1, 2, 3], "end": [0, 11], "prefix": [[], [4 + seed, 5, 6], [7]]}
        )
        with attnfast.use_backend("reference"):
            expected = on_cpu.generate(seed, **options)
        assert_equal(chain.generate(seed, cuda_graph=cuda_graph, **options), expected)


@pytest.mark.parametrize("attention", [name for name in ATTENTIONS if name != "none"])
def test_the_translator_captures_one_graph_for_like_batches(captures_at_once, attention):
    on_cpu, on_gpu = make_model(1, attention), make_model(1, attention).cuda()
    for batch in ([[4, 5, 6], [7], [8, 9]], [[5, 5, 5], [6], [9, 8]]):
        with attnfast.use_backend("reference"):
            expected = beam_search(on_cpu, batch, min_length=3, max_length=3)
        actual = beam_search(on_gpu, batch, min_length=3, max_length=3)
        assert [x.tokens for x in actual] == [x.tokens for x in expected]
    assert [bool(x.step.graph) for x in buckets._kept.values()] == [True]


def test_threads_search_in_their_own_streams_while_one_trains(gpu, captures_at_once):
    decoder = Decoder(device=gpu.device)
    seeds = range(4 if gpu.slow else 30)
    options = OPTIONS | {"min_length": 3, "max_length": 3} if gpu.slow else OPTIONS
    batches = [sources(2 + seed % 5, 3 + seed % 3, seed, gpu.device) for seed in seeds]
    expected = [decoder.generate(batch, cuda_graph=False, **options) for batch in batches]
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()

    def search(at):
        with torch.cuda.stream(streams[at % 2]):
            return decoder.generate(batches[at], **options)

    def train():
        weight = gpu.randn(64, 64).requires_grad_()
        for _ in range(200):
            torch.nn.functional.dropout(weight @ weight).sum().backward()
            torch.cuda.synchronize()

    with ThreadPoolExecutor(4) as pool:
        training = pool.submit(train)
        for found, wanted in zip(pool.map(search, seeds), expected, strict=True):
            assert_same(found, wanted)
        training.result()
    assert any(x.step.graph for x in buckets._kept.values())
