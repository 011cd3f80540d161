"""Choosing a backend, threads, and what gets allocated."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import attnfast
from attnfast import backends
from attnfast.accuracy import results
from attnfast.backends.cpu import create
from benchmarks.resident import extra_megabytes
from tests.conformance.common import attention, through_memory

INPUTS = torch.ones(2, 3, 4), torch.ones(2, 5, 4), torch.ones(4)


def test_the_cpu_kernels_are_the_default():
    assert list(attnfast.available_backends()) == ["reference", "cpu", "triton", "cuda"]
    with mock.patch.object(backends.load("cpu"), "run") as run:
        attnfast.additive_scores(*INPUTS)
        with attnfast.use_backend("reference"):
            attnfast.additive_scores(*INPUTS)
        attnfast.additive_scores(*(x.double() for x in INPUTS))
        attnfast.additive_scores(*INPUTS)
    assert run.call_count == 2


def test_a_memory_follows_the_backend_of_each_step(cpu):
    query, key, weight = INPUTS
    memory = attnfast.prepare(key, key, weight)
    cpu.calls.clear()
    with attnfast.use_backend("reference"):
        expected, other = memory.attend(query), attnfast.prepare(key, key, weight)
    assert not cpu.calls
    torch.testing.assert_close(other.attend(query), expected)


def test_a_forced_backend_that_cannot_serve_is_an_error():
    with pytest.raises(ValueError, match=r"name must be one of .* got 'gpu'"):
        attnfast.use_backend("gpu").__enter__()
    with attnfast.use_backend("cpu"):
        with pytest.raises(RuntimeError, match=r"'cpu' cannot serve.*float64"):
            attnfast.additive_scores(*(x.double() for x in INPUTS))
        with pytest.raises(RuntimeError, match=r"'cpu' cannot serve.*meta"):
            attnfast.additive_scores(*(x.to("meta") for x in INPUTS))
        with pytest.raises(RuntimeError, match=r"'cpu' cannot serve.*torch\.func"):
            torch.func.jvp(attnfast.additive_scores, INPUTS, INPUTS)
    assert backends.forced.name is None


def test_without_the_kernels_there_is_one_warning(monkeypatch, request):
    monkeypatch.setenv("ATTNFAST_CPU_ISA", "mmx")
    monkeypatch.setitem(backends.loaded, "cpu", create())
    backends.cached_choice.cache_clear()
    request.addfinalizer(backends.cached_choice.cache_clear)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.float32, torch.float32, torch.bfloat16):
            assert attnfast.additive_scores(*(x.to(dtype) for x in INPUTS)).shape == (2, 3, 5)
    assert len(caught) == 1 and "ATTNFAST_CPU_ISA is 'mmx'" in str(caught[0].message)
    with pytest.raises(RuntimeError, match="'cpu' is not available"):
        attnfast.use_backend("cpu").__enter__()


def test_importing_and_running_loads_nothing_optional():
    optional = "triton sentencepiece sacrebleu safetensors matplotlib torchaudio torch._dynamo"
    program = f"""
import sys, torch, attnfast
layer = attnfast.AdditiveAttention(2, 2, 2)
layer(torch.ones(1, 2), torch.ones(1, 3, 2), key_lengths=torch.tensor([2]))[0].sum().backward()
print([name for name in {optional.split()} if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("sizes", [(1, 1, 900, 130, 70), (3, 40, 60, 100, 50)], ids=str)
def test_torchs_threads_share_the_work_correctly(cpu, set_threads, sizes):
    inputs = cpu.inputs(*sizes)
    for threads in (2, 5):
        set_threads(threads)
        cpu.check(through_memory(), inputs)


def test_calls_from_several_python_threads(cpu, set_threads):
    set_threads(2)
    batches = [cpu.inputs(2, 1 + 5 * i, 40 + i, 200, 64) for i in range(4)]

    def run(inputs):
        return [results(call(), inputs) for call in (attention, through_memory)]

    expected = [run(inputs) for inputs in batches]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, batches * 5)), expected * 5, rtol=0, atol=0)


def largest_allocation(run):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        run()
    return max(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("call", [attention, through_memory])
def test_nothing_of_size_n_m_h_is_allocated(cpu, call):
    """Resident pages show the kernels' own buffers too, which torch's profiler cannot see."""
    inputs, device = cpu.inputs(1, 128, 512, 512, 32), torch.device("cpu")
    whole = 128 * 512 * 512 * 4 / 1e6
    results(call(), inputs)  # a first call also loads code
    assert extra_megabytes(lambda: results(call(), inputs), device) < whole / 8
    assert extra_megabytes(lambda: b"1" * int(whole * 1e6), device) > whole / 2  # the gauge works


def test_inference_without_weights_allocates_no_n_by_m_matrix(cpu):
    inputs = cpu.inputs(2, 1000, 1000, 4, 4)
    largest = largest_allocation(lambda: attnfast.additive_attention(**inputs, key_lengths=[9, 5]))
    assert largest <= 4 * inputs["query"].nbytes
