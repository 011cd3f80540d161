"""Whole RNNsearch beam decoding: encoder, attention, decoder cell, output layer and search."""

import dataclasses
import functools

import pytest
import torch
from torch import nn

import attnfast
from attnfast.core import products
from attnfast.rnnsearch import PRESETS, RNNsearch, beam_search
from attnfast.rnnsearch.config import END, START
from attnfast.rnnsearch.search import search
from benchmarks import contenders, translator_peers

BEAM = 5
# Sentences, and the tokens of each source and each translation.
WORKLOADS = {"one sentence": (1, 16), "64 sentences": (64, 16), "400 tokens": (1, 400)}


@pytest.fixture(scope="module")
def config(brief):
    tiny = dict.fromkeys(["embedding", "hidden", "maxout"], 8)
    tiny |= dict.fromkeys(["source_vocabulary", "target_vocabulary"], 120)
    return dataclasses.replace(PRESETS["laptop"], **tiny if brief else {})


@pytest.fixture(scope="module")
def model(config, device):
    torch.manual_seed(0)
    return RNNsearch(config).to(device).eval().requires_grad_(False)


def sources_of(model, count, length):
    words, generator = min(model.config.source_vocabulary, 4000), torch.Generator().manual_seed(0)
    return torch.randint(END + 1, words, (count, length), generator=generator).to(model.device)


def products_alone(model, int8, rows, steps):
    """The limit: each step's products with weights, on attnfast's kernels, and nothing else."""
    weights = (model.attention.query_proj.weight, model.maxout.weight, model.output.weight)
    calls = []
    for weight in (*weights, model.decoder.weight_ih, model.decoder.weight_hh):
        layer = nn.Linear(*weight.shape[::-1], device=weight.device)
        inputs = weight.new_ones(rows, weight.shape[1])
        if not weight.is_cpu:
            calls.append(functools.partial(layer, inputs))
            continue
        operands = products.operands_of(layer.weight, layer.bias)
        operands = attnfast.quantize(layer).kernel_operands(inputs.dtype) if int8 else operands
        calls.append(functools.partial(products.multiply, inputs, operands, len(weight)))

    def run():
        for call in calls * steps:
            call()

    return run


@pytest.mark.against("eager", "compile", "reduce-overhead", "onnxruntime", "products")
@pytest.mark.parametrize("int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("workload", WORKLOADS)
@torch.no_grad()
def test_beam_decoding(captures_at_once, measure, contender, model, device, brief, workload, int8):
    if device.type != "cpu" and (int8 or contender == "onnxruntime"):
        pytest.skip("it is for CPUs")
    if device.type == "cpu" and contender == "reduce-overhead":
        pytest.skip("it is for GPUs")
    if int8 and contender == "compile":
        pytest.skip("it has no int8 form, and is timed in float32")
    count, length = [min(x, 4) if brief else x for x in WORKLOADS[workload]]
    sources = sources_of(model, count, length)
    lengths = {"min_length": length, "max_length": length}

    def on_peer(peer):
        decode = translator_peers.decoder(peer, model, int8, BEAM)
        return lambda: [torch.tensor([score for _, score in decode(sources, **lengths)])]

    if contender == "products":
        run = products_alone(model, int8, count * BEAM, length + 1)
    elif contender.startswith("fused"):
        own, tokens = attnfast.quantize(model) if int8 else model, sources.tolist()

        def run():
            found = beam_search(own, tokens, beam=BEAM, **lengths)
            return [torch.tensor([best.score for best in found])]

        run()  # which captures the step
    else:
        run = on_peer(contender)
    name = f"RNNsearch, {workload}, {'int8' if int8 else 'float32'}"
    measure(name, run, on_peer("eager"), tolerance=1e-2 if int8 else 1e-4)


SAMPLES = {"temperature": 0.8, "n_best": BEAM, "seeds": torch.tensor([0])}
OPTIONS = {
    "a prefix of 4": {"prefix": [[5, 6, 7, 8]]},
    "a start for each, 4 ends": {"start": [START], "end": [END, 5, 6, 7]},
    "log_softmax=False": {"log_softmax": False},
    "attention as outputs": {"need_alignments": True},
    "5 samples": SAMPLES,
    "5 samples, top_k=40": SAMPLES | {"top_k": 40},
    "5 samples, top_p=0.9": SAMPLES | {"top_p": 0.9},
    "5 samples, both cuts": SAMPLES | {"top_k": 40, "top_p": 0.9},
}


@pytest.mark.against("without")
@pytest.mark.parametrize("int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("option", OPTIONS)
def test_an_option(captures_at_once, enter, contender, model, device, brief, option, int8):
    """Beside the same sentence's plain search, which has as many rows at each step."""
    if device.type != "cpu" and int8:
        pytest.skip("it is for CPUs")
    model, length = attnfast.quantize(model) if int8 else model, 4 if brief else 16
    options = {"beam": BEAM} | ({} if contender == "without" else OPTIONS[option])

    def run():
        (ranked,) = search(model, [list(range(100, 100 + length))], length, length, **options)
        return [torch.tensor([x.score for x in ranked])]

    with contenders.setting_of(contender):
        run()  # which captures the step
        results = run()
    # Rounding may change a draw.
    tolerance = 1e-2 if int8 or "temperature" in options else 1e-4
    contenders.check(results, attnfast.use_backend("reference")(run)(), tolerance)
    enter(f"option: {option}, {'int8' if int8 else 'float32'}", run, passes=2)


@pytest.mark.against("eager")
def test_training(measure, contender, config, device, brief):
    torch.manual_seed(0)
    # Evaluation mode would stop the dropout too, but cuDNN has no gradients in it.
    model = RNNsearch(dataclasses.replace(config, dropout=0.0)).to(device)
    words = min(config.source_vocabulary, 4000)
    source, target = torch.randint(END + 1, words, (2, 5, 3 if brief else 200), device=device)

    def gradients():
        loss = nn.functional.cross_entropy(model(source, target), target.flatten())
        return torch.autograd.grad(loss, list(model.parameters()))

    in_torch = attnfast.use_backend("reference")(gradients)
    run = in_torch if contender == "eager" else gradients
    measure("RNNsearch, training on 5 pairs of 200 tokens", run, in_torch, tolerance=1e-3)
