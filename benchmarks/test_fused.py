"""Whole decoders inside `attnfast.fused` and after `patch`, beside the same code without."""

import contextlib
import copy
import functools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnfast
from attnfast.capture import cache
from benchmarks.whole_decoders import WORKLOADS, calls_of, results, slanext
from tests.integrations import models

# A first step often has a capture of its own, which comes some calls after the others'.
WARM_UP_CALLS = 6

TWO_CAPTURES = """
import time, torch, attnfast
from attnfast.capture import cache
from attnfast.profiling.plain_decoder import PlainDecoder
for model in (PlainDecoder(64, 9), PlainDecoder(64, 9)):
    cache._of_code.clear()
    start = time.perf_counter()
    with attnfast.fused(model) as report, torch.no_grad():
        model(torch.randn(2, 9, 64), torch.randint(9, (2, 5)))
    assert "tanh scores" in str(report)
    print(time.perf_counter() - start)
"""


@functools.cache
def loading_seconds():
    """What the first capture of a process costs more than a later one. Here it is then paid."""
    exec(TWO_CAPTURES, {"print": id})
    first, later = subprocess.check_output([sys.executable, "-c", TWO_CAPTURES]).split()
    return float(first) - float(later)


def warm_up(run):
    """The seconds that a new process loses to captures."""
    loading, seconds = loading_seconds(), []
    cache._of_code.clear()
    for _ in range(WARM_UP_CALLS + 2):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return loading + sum(seconds) - len(seconds) * min(seconds)


@pytest.fixture(scope="module", params=WORKLOADS)
def prepared(request, device):
    torch.manual_seed(0)
    with device:
        name, workload = request.param, WORKLOADS[request.param]()
    return name, workload, [x.clone() for x in results(name, workload, workload.model)]


@pytest.mark.parametrize("contender", ["fused", "fused-int8", "eager", "projected-once"])
def test_decoder(benchmark, enter, prepared, contender, device, brief):
    name, workload, expected = prepared
    model = workload.model
    if contender == "projected-once":
        if workload.project_once is None:
            pytest.skip("the eager code does that already")
        workload.project_once(model := copy.deepcopy(model))
    elif contender == "fused-int8":
        if "SLANeXt" not in name or device.type != "cpu":
            pytest.skip("int8 is timed on one decoder, and on a CPU")
        model = attnfast.quantize(model)
    block = attnfast.fused if contender.startswith("fused") else contextlib.nullcontext
    run = functools.partial(results, name, workload, model, block)
    if contender.startswith("fused") and not brief:
        benchmark.extra_info |= {"captures": warm_up(run), "calls": calls_of(name)}
    models.assert_same(run(), expected, tolerance=1e-2 if "int8" in contender else 1e-3)
    passes = 8 if calls_of(name) > 1 else 2  # the small decoders differ by a few percent
    enter(f"fused: {name}", run, passes if device.type == "cpu" else 1)


@pytest.mark.parametrize("contender", ["fused", "eager"])
def test_a_server(benchmark, enter, request, contender, device):
    torch.manual_seed(0)
    with device:
        workload = slanext(1)
    model, pool = workload.model.eval(), ThreadPoolExecutor(2)
    answer = torch.no_grad()(workload.run)
    expected = answer(model)

    def serve():
        return list(pool.map(answer, [model] * 4))

    if contender == "fused":
        attnfast.patch(model)
        request.node.parent.addfinalizer(lambda: attnfast.unpatch(model))
        benchmark.extra_info |= {"captures": warm_up(serve), "calls": 4}
    for answered in serve():
        models.assert_same(answered, expected, tolerance=1e-3)
    enter("fused: SLANeXt head, patched, 4 calls in 2 threads", serve)
