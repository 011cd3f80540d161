"""What a GPU's runner computes, here on the CPU. tests/cuda_mock/ has what it records."""

import contextlib
import copy

import pytest
import torch
from torch.nn import functional

import attnfast
from attnfast.engine.calls import graph_runner
from tests.fused.generated import Decoder, Spelling, assert_as_eager, infer, run_as_on_a_gpu
from tests.fused.test_results import RESTS, WRITES, Step, results_of
from tests.targets import triton
from tests.targets.base import fixture_over

target = fixture_over([triton.INTERPRETER])


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch, small_problems_count):
    run_as_on_a_gpu(monkeypatch.setattr)


@pytest.mark.parametrize(
    "names",
    [
        ["its input", "views", "equal copies", "what never changes", "another layout", "nothing"],
        ["constants", "a size", "random numbers", "state on the module", "an edited part"],
    ],
    ids=["views", "effects"],
)
def test_results_are_like_eagers(names):
    def rest(*given):
        return [x for name in names for x in RESTS[name](*given)]

    *expected, _ = results_of(rest, contextlib.nullcontext, trains=False)
    *actual, report = results_of(rest, attnfast.fused, trains=False)
    torch.testing.assert_close(actual[0], expected[0])
    assert actual[1] == expected[1] and "one graph (4x)" in report


def test_a_function_of_torch_that_is_replaced_works_once(monkeypatch):
    monkeypatch.setattr(functional, "linear", lambda x, weight, bias=None: x @ weight.T / 2)
    assert "one graph" in assert_as_eager(Decoder(), infer, calls=1)


def test_a_step_on_the_kernels(target):
    model = Decoder(Spelling(term="coverage", cell="LSTM"))
    with torch.no_grad():
        with attnfast.use_backend("reference"):
            expected = infer(model)
        with attnfast.fused(model) as report:
            torch.testing.assert_close(infer(model), expected)
    assert {"linear", "cell", "scores"} <= target.kernels_run and "one graph" in str(report)


@torch.no_grad()
def test_a_projection_is_skipped_only_while_its_inputs_keep_their_bytes(target, monkeypatch):
    monkeypatch.setattr(graph_runner, "SMALLEST_SKIPPED", 4 * 5 * 8 * 8)
    step, seen = Step(lambda _, __, context, ___: context), []
    state, keys = torch.randn(4, 8), torch.randn(4, 5, 8)
    send = triton.Interpreted._send

    def watch(backend, method, kernel, setting, tensors, outputs):
        if kernel == "linear" and "stale" in tensors:
            seen.append(tensors["stale"].item())
        send(backend, method, kernel, setting, tensors, outputs)

    monkeypatch.setattr(triton.Interpreted, "_send", watch)
    edited = [keys[3].t(), step.of_keys.weight, step.of_keys.bias[:, None]]
    with attnfast.fused(step) as report:
        for _ in range(4):
            step(state, keys)
        for write, tensor in zip(WRITES.values(), edited, strict=True):
            write(tensor, 7)
            for given in (keys, keys.clone()):
                torch.testing.assert_close(step(state, given), copy.deepcopy(step)(state, keys))
        torch.testing.assert_close(step(state[:3], keys[:3]), copy.deepcopy(step)(state, keys)[:3])
    assert seen == [1, 0] * 4 and "projection of the keys (8x)" in str(report)
