"""Whole decoders inside `attnfast.fused` and after `patch`, beside the same code without."""

import contextlib
import copy
import functools
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnfast
from attnfast.capture import cache
from benchmarks import whole_job
from benchmarks.whole_decoders import QUANTIZED, WORKLOADS, calls_of, each_call, results, slanext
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


def warm_up(run, rounds=WARM_UP_CALLS):
    """The seconds that a new process loses to captures."""
    loading, seconds = loading_seconds(), []
    cache._of_code.clear()
    for _ in range(rounds + 2):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return loading + sum(seconds) - len(seconds) * min(seconds)


def all_results(name, workload, model, block=contextlib.nullcontext):
    with block(model):
        return [x.clone() for call in each_call(name, workload, model) for x in call]


@pytest.fixture(scope="module", params=WORKLOADS)
def prepared(request, device, brief):
    torch.manual_seed(0)
    with device:
        name, workload = request.param, WORKLOADS[request.param]()
    workload = workload._replace(sizes=workload.sizes[: 1 if brief else None])
    return name, workload, all_results(name, workload, workload.model)


@pytest.mark.parametrize("contender", ["fused", "fused-int8", "eager", "int8", "projected-once"])
def test_decoder(benchmark, enter, prepared, contender, device, brief):
    name, workload, expected = prepared
    model, calls = workload.model, calls_of(name, workload)
    if contender == "projected-once":
        if workload.project_once is None:
            pytest.skip("the eager code does that already, or it gains little")
        workload.project_once(model := copy.deepcopy(model))
    elif "int8" in contender:
        if not (name.startswith(QUANTIZED) and name.endswith("inference") and device.type == "cpu"):
            pytest.skip("int8 is timed on some decoders, and on a CPU")
        # Rounded weights may choose another token, so the block is compared with int8 outside it.
        expected = all_results(name, workload, model := attnfast.quantize(model))
    block = attnfast.fused if contender.startswith("fused") else contextlib.nullcontext
    seeds = itertools.count(1)

    def run():
        return results(name, workload, model, block, next(seeds))

    if contender.startswith("fused") and not brief:
        rounds = WARM_UP_CALLS // max(len(workload.sizes), 1)
        benchmark.extra_info |= {"captures": warm_up(run, rounds), "calls": calls}
    if contender not in ("eager", "int8"):
        tolerance = 1e-2 if "int8" in contender else 1e-3
        models.assert_same(all_results(name, workload, model, block), expected, tolerance)
    # The small decoders differ by a few percent, and a round of several batches is long.
    passes = 8 if "10 calls" in name else 1 if workload.sizes else 2
    enter(f"fused: {name}", run, passes if device.type == "cpu" else 1)


@pytest.mark.parametrize("contender", ["fused", "eager"])
def test_a_whole_job(benchmark, contender, device, brief):
    """It is timed once, in a new process, from its first batch on: so with all its captures."""
    rounds = 1 if brief else whole_job.ROUNDS
    benchmark.group = f"fused: mask from floats, a job of {3 * rounds} batches, with its captures"
    benchmark.extra_info["contender"] = contender
    with whole_job.ready(contender, device, rounds) as run:
        last = benchmark.pedantic(run)
    workload = whole_job.workload_on(device)
    _, expected = results(whole_job.NAME, workload, workload.model, seed=rounds - 1)
    models.assert_same([expected.new_tensor(last)], [expected], tolerance=1e-3)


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
