"""The translator's model, exported with its encoder and loaded again."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import attnfast
from attnfast.rnnsearch.config import END
from attnfast.rnnsearch.search import first_state, step_of
from attnfast.rnnsearch.search_options import TOKENS
from benchmarks import resident, translator_peers
from benchmarks.test_translator import BEAM, WORKLOADS, config, model, sources_of  # noqa: F401


@pytest.fixture(scope="module")
def decoders(model, device, tmp_path_factory):  # noqa: F811
    """In float32 and in int8."""
    if device.type != "cpu":
        pytest.skip("it is for CPUs")
    path, example = (
        tmp_path_factory.mktemp("export") / "decoder.safetensors",
        sources_of(model, 2, 5),
    )

    def loaded(own):
        attnfast.export(
            path, step_of(own), (example,), own.output, encode=lambda x: first_state(own, x)
        )
        return attnfast.load(path)

    return loaded(model), loaded(attnfast.quantize(model))


@pytest.mark.against("onnxruntime")
@pytest.mark.parametrize("int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_beam_decoding(measure, contender, model, decoders, brief, workload, int8):  # noqa: F811
    count, length = [min(x, 4) if brief else x for x in WORKLOADS[workload]]
    sources, lengths = (
        sources_of(model, count, length),
        {"min_length": length, "max_length": length},
    )

    def on_peer(peer):
        decode = translator_peers.decoder(peer, model, int8, BEAM)
        return lambda: [torch.tensor([score for _, score in decode(sources, **lengths)])]

    def exported():
        found = decoders[int8].generate((sources.numpy(),), beam=BEAM, **TOKENS, **lengths)
        return [torch.tensor([best.score for (best,) in found])]

    run = on_peer(contender) if contender == "onnxruntime" else exported
    name = f"exported: {workload}, {'int8' if int8 else 'float32'}"
    measure(name, run, on_peer("eager"), tolerance=1e-2 if int8 else 1e-4)


@pytest.mark.against()
def test_many_searches_from_four_threads(benchmark, contender, model, decoders, device, brief):  # noqa: F811
    """The memory is what 10,000 add to the peak, after 400 have sized each thread's buffers."""
    words = min(model.config.source_vocabulary, 4000)

    def search(seed):
        draw = random.Random(seed).randint
        source = np.array([[draw(END + 1, words - 1) for _ in range(draw(1, 30))]])
        assert decoders[1].generate((source,), beam=draw(1, BEAM), max_length=draw(1, 20), **TOKENS)

    def search_each(seeds):
        for seed in seeds:
            search(seed)

    with ThreadPoolExecutor(4) as pool:

        def searches(count):
            list(pool.map(search_each, [range(first, count, 4) for first in range(4)]))

        searches(8 if brief else 400)
        benchmark.group = "exported: 10,000 searches from four threads, int8"
        timed = lambda: benchmark.pedantic(searches, (8 if brief else 10_000,))  # noqa: E731
        megabytes = resident.extra_megabytes(timed, device)
    benchmark.extra_info |= {"contender": contender, "megabytes": megabytes}
