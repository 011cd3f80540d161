"""`attnfast check` passes a working backend, and fails one with a planted fault."""

from unittest import mock

import pytest
import torch

import attnfast
from attnfast import backends
from attnfast.cli import main, selftest
from tests.targets import triton
from tests.targets.base import fixture_over

target = fixture_over([triton.INTERPRETER])


def check_cpu(capsys):
    return main(["check", "--backend", "cpu"]), capsys.readouterr().out


def test_a_working_backend_passes(cpu, capsys):
    status, out = check_cpu(capsys)
    assert status == 0 and out.split().count("pass") == 3 * len(selftest.CASES)
    assert attnfast.__version__ in out and torch.__version__ in out
    assert {"scores", "attend", "scores_backward", "attend_backward"} <= {c[0] for c in cpu.calls}


@pytest.mark.parametrize(
    "output", ["scores", "context", "weights", "grad_query", "grad_key", "grad_key_bias"]
)
def test_a_slightly_wrong_output_fails(capsys, output):
    backend = backends.load("cpu")
    real_run = backend.run

    def run(kernel, problem, tensors):
        real_run(kernel, problem, tensors)
        if tensors.get(output) is not None:
            tensors[output].data.mul_(1.0001)

    with mock.patch.object(backend, "run", run):
        status, out = check_cpu(capsys)
    assert status == 1 and "FAIL " in out and "is allowed" in out


def test_a_kernel_that_raises_is_reported(capsys):
    with mock.patch.object(backends.load("cpu"), "run", side_effect=RuntimeError("no such chip")):
        status, out = check_cpu(capsys)
    assert status == 1 and "steps, float16: RuntimeError: no such chip" in out


def test_checking_nothing_is_a_failure(capsys):
    with mock.patch.object(backends.load("cpu"), "unavailable", return_value="it was not built"):
        status, out = check_cpu(capsys)
    assert status == 1 and "cpu is not checked: it was not built" in out


def test_a_search_passes_unless_a_kernel_is_slightly_wrong(target):
    backend, device = backends.load("triton"), torch.device("cpu")
    assert selftest.search_faults(device) == []
    real_run = backend.run_decoding

    def run(kernel, options, tensors, **more):
        real_run(kernel, options, tensors, **more)
        if kernel == "top_tokens":
            tensors["top_scores"].mul_(1.001)

    with mock.patch.object(backend, "run_decoding", run):
        assert len(selftest.search_faults(device)) == 4
