"""Steps in plain PyTorch, searched by `attnfast.generate`."""

import functools
import random

import pytest
import torch

from attnfast.capture import cache
from benchmarks import plain_steps, processes, resident
from benchmarks.contenders import on_threads

# Each with the tokens of its output.
DECODERS = {"tutorial": (plain_steps.Tutorial, 30), "SLANeXt": (plain_steps.Slanext, 100)}


@functools.cache
def decoder(name, device):
    torch.manual_seed(0)
    model = DECODERS[name][0]().to(device).eval().requires_grad_(False)
    return model, torch.randn(1, model.keys, model.width, device=device)


def one_read(model, encoded, steps):
    """The limit. The bytes are side by side, so that a read is one call."""
    everything = torch.cat([x.flatten() for x in model.read_by_a_step(encoded)])
    return lambda: [everything.sum() for _ in range(steps)]


@pytest.mark.against("eager", "onnxruntime", "one-read")
@pytest.mark.parametrize("beam", [1, 5])
@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_search(captures_at_once, measure, contender, device, name, beam):
    if device.type != "cpu":
        pytest.skip("its peers are written for CPUs")
    length, threads = DECODERS[name][1], torch.get_num_threads()
    search = *decoder(name, device), beam, length

    def eager():
        return [plain_steps.eagerly(*search).float()]

    def in_onnx_runtime():
        # Torch's idle threads spin, and would take the cores from those of ONNX Runtime.
        with on_threads(1):
            return [plain_steps.in_onnx_runtime(*search, threads).float()]

    def fused():
        return [plain_steps.with_generate(*search).float()]

    if contender == "one-read":
        run = one_read(*search[:2], length + 1)
    else:
        run = {"eager": eager, "onnxruntime": in_onnx_runtime}.get(contender, fused)
    run()  # which captures the step
    measure(f"generate: {name}, {'greedy' if beam == 1 else f'beam {beam}'}", run, eager)


@pytest.mark.against("eager")
@pytest.mark.parametrize("beam", [1, 5])
@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_before_the_capture(enter, contender, device, name, beam):
    """By default, with a wait that never ends."""
    if device.type != "cpu":
        pytest.skip("its peer is written for CPUs")
    if contender != "eager":  # it must last until the turns are over
        cache._of_code.clear()
        cache.captures_of(decoder(name, device)[0].step).steps = -(10**12)
    search = *decoder(name, device), beam, 30
    run = plain_steps.eagerly if contender == "eager" else plain_steps.with_generate
    assert torch.equal(run(*search), plain_steps.eagerly(*search))
    kind = "greedy" if beam == 1 else f"beam {beam}"
    enter(f"generate: {name}, {kind}, before its capture", lambda: run(*search), passes=2)


@pytest.mark.against("beam-50")
@torch.no_grad()
def test_a_wide_beam(captures_at_once, enter, contender, device):
    search = *decoder("tutorial", device), 50 if contender == "beam-50" else 500, 30
    for _ in range(2):
        plain_steps.with_generate(*search)
    enter("generate: tutorial, beam 500", lambda: plain_steps.with_generate(*search))


@pytest.mark.against()
@torch.no_grad()
def test_many_searches(benchmark, contender, device):
    """With the thresholds that ship. The memory is what a second 1,000 add to the peak."""
    (model, _), lengths = decoder("tutorial", device), random.Random(0)

    def step(tokens, state):  # with code of its own, it is not captured yet
        return model.step(tokens, state)

    def thousand():
        for _ in range(1000):
            encoded = torch.randn(1, lengths.randint(2, 60), model.width, device=device)
            plain_steps.with_generate(model, encoded, 5, lengths.randint(2, 30), step)

    thousand()
    benchmark.group = "generate: 1,000 searches of varied lengths"
    megabytes = resident.extra_megabytes(lambda: benchmark.pedantic(thousand), device)
    assert cache.captures_of(step).attempts == 1
    benchmark.extra_info |= {"contender": contender, "megabytes": megabytes}


CAPTURES = """
import time, torch
from benchmarks import plain_steps
for model in (plain_steps.Tutorial(), plain_steps.Slanext()):
    start = time.perf_counter()
    plain_steps.with_generate(model, torch.randn(1, model.keys, model.width), 1, 2, compile=True)
    print(time.perf_counter() - start)
"""
SHORT_JOB = """
import sys, time, torch
from benchmarks import plain_steps
model, search = plain_steps.Slanext().eval(), getattr(plain_steps, sys.argv[1])
images = torch.randn(int(sys.argv[2]), 1, model.keys, model.width)
with torch.no_grad():
    start = time.perf_counter()
    for image in images:
        search(model, image, 1, 100)
print(time.perf_counter() - start)
"""


@functools.cache
def seconds_in_a_new_process(*arguments):
    _, lines, _ = processes.from_start_to_exit("-c", *arguments)
    return list(map(float, lines))


def record(benchmark, name, contender, seconds):
    """Of work that timed itself."""
    benchmark.group, benchmark.extra_info["contender"] = f"generate: {name}", contender
    benchmark.pedantic(seconds)
    if benchmark.enabled:
        benchmark.stats.stats.data[:] = [seconds()]


@pytest.fixture
def cached_bytecode():
    seconds_in_a_new_process(CAPTURES, "a rehearsal")


@pytest.mark.against()
@pytest.mark.parametrize("at", [0, 1], ids=["first", "later"])
def test_a_capture(cached_bytecode, benchmark, contender, at):
    name = ("the first capture of a process", "a later capture")[at]
    record(benchmark, name, contender, lambda: seconds_in_a_new_process(CAPTURES)[at])


@pytest.mark.against("eager")
@pytest.mark.parametrize("count", [10, 100])
def test_a_short_job(cached_bytecode, benchmark, contender, device, brief, count):
    """With the thresholds that ship, and with the capture if one is made."""
    if device.type != "cpu":
        pytest.skip("it is for CPUs")
    job = SHORT_JOB, "eagerly" if contender == "eager" else "with_generate", 1 if brief else count
    name = f"SLANeXt, a new process's first {count} searches"
    record(benchmark, name, contender, lambda: seconds_in_a_new_process(*job)[0])
