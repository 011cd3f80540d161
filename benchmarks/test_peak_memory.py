"""Memory beyond the inputs."""

import pytest

from benchmarks.contenders import attention, eager, setting_of
from benchmarks.resident import extra_megabytes
from benchmarks.test_many_queries import runner
from benchmarks.workloads import WORKLOADS, Sizes, make_inputs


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
