"""The wrappers of `fused` and `patch` do not show to tools that look at a model."""

import inspect
import pickle
import subprocess
import sys

import cloudpickle
import dill
import pytest
import torch
from torch import nn

import attnfast
from tests.fused.small import Decoder, new_keys

pytestmark = pytest.mark.usefixtures("small_problems_count")


@pytest.fixture
def patched():
    class Local(Decoder):  # so it is stored by value, with its methods
        def step(self, state, keys, *, scale: float = 2.0) -> torch.Tensor:
            return Decoder.step(self, state, keys) * scale

    before = inspect.getfullargspec(Local.step), inspect.signature(Local().step)
    attnfast.patch(model := Local())
    yield model, before
    attnfast.unpatch(model)


def test_a_method_keeps_its_arguments(patched):
    model, before = patched
    assert (inspect.getfullargspec(model.step), inspect.signature(model.step)) == before


@pytest.mark.parametrize("library", [cloudpickle, dill])
@torch.no_grad()
def test_a_model_is_stored_by_value(cpu, patched, library):
    model, keys = patched[0], new_keys()
    expected = model(keys)
    same = library.loads(library.dumps(model))
    cpu.calls.clear()
    torch.testing.assert_close(same(keys), expected)
    assert "program" in cpu.kernels_run
    attnfast.unpatch(same)


@pytest.mark.slow
@torch.no_grad()
def test_a_worker_process_runs_it(patched):
    model, keys = patched[0], new_keys()
    script = "import pickle, sys; f, x = pickle.load(sys.stdin.buffer); "
    script += "pickle.dump(f(x).detach(), sys.stdout.buffer)"
    stored = subprocess.check_output(
        [sys.executable, "-c", script], input=cloudpickle.dumps((model, keys))
    )
    torch.testing.assert_close(pickle.loads(stored), model(keys))


@torch.no_grad()
def test_the_users_compiler_compiles_no_more_with_each_block():
    class Encoder(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    graphs, model = [], Decoder()
    model.encoder = torch.compile(Encoder(12, 12), backend=lambda x, _: graphs.append(1) or x)
    for _ in range(6):
        with attnfast.fused(model):
            model(model.encoder(new_keys()))
    assert len(graphs) == 1
