"""Memory beyond the inputs: resident pages on the CPU, so the kernels' own buffers count too."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.contenders import attention, eager, setting_of
from benchmarks.test_many_queries import runner
from benchmarks.workloads import WORKLOADS, Sizes, make_inputs


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def extra_megabytes(run, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    if sys.platform != "linux":
        pytest.skip("peak memory is read from Linux's /proc")
    ctypes.CDLL(None).malloc_trim(0)  # or pages freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    run()
    return (_resident("VmHWM") - before) / 1e6


@pytest.mark.against()
def test_very_long_inference(measure, benchmark, contender, device):
    query, *memory = make_inputs(Sizes(1, 16384, 16384, 128, 128), device)

    def run():
        return [attention(contender)(query, *memory)[:, ::2048]]

    with setting_of(contender):
        benchmark.extra_info["megabytes"] = extra_megabytes(run, device)
    measure("memory: n = m = 16,384, forward", run, lambda: [eager(query[:, ::2048], *memory)])


@pytest.mark.against("eager")
def test_training(measure, benchmark, contender, device):
    inputs = make_inputs(WORKLOADS["train"], device, requires_grad=True)
    run = runner(attention(contender), inputs)
    with setting_of(contender):
        benchmark.extra_info["megabytes"] = extra_megabytes(run, device)
    measure("memory: train, forward + backward", run, runner(eager, inputs))
