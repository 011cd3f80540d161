"""The user's own loop, in `fused` and after `patch`."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnfast
from attnfast import heuristics
from attnfast.runtime.gpu import buckets
from benchmarks import plain_steps
from tests.cuda_mock.decoders import Loop, inputs_of, log_of

STEPS = 12


def settled(model, *inputs):
    model(*inputs)
    return log_of(lambda: model(*inputs))


@pytest.mark.parametrize(
    ("kind", "batch", "skips"), [(plain_steps.Tutorial, 1, False), (plain_steps.Slanext, 8, True)]
)
def test_a_step_is_one_graph_and_never_waits(kind, batch, skips):
    model = Loop(kind()).cuda()
    inputs = inputs_of(model, batch, STEPS)
    eager = log_of(lambda: model(*inputs))
    with attnfast.fused(model) as report:
        log = settled(model, *inputs)
        assert not log_of(lambda: model(*inputs_of(model, batch, STEPS)))("capture")
        model.decoder.score.weight.data = model.decoder.score.weight.clone()
        assert log_of(lambda: model(*inputs)).captured.count("cell") == 1
    assert len(log("replay")) == STEPS and not log("wait") and not log("capture")
    assert len(log.kernels) <= 5 * STEPS + 3 < len(eager.kernels) / 2
    assert log.kernels.count("refresh") == STEPS * skips and ("hoisted" in str(report)) == skips


def test_a_patched_model_serves_threads_and_takes_its_graphs_with_it():
    model = Loop(plain_steps.Tutorial()).cuda()
    attnfast.patch(model)
    answer = torch.no_grad()(lambda x: x(*inputs_of(x, 2, STEPS)))
    answer(model)
    with ThreadPoolExecutor(2) as pool:
        log = log_of(lambda: list(pool.map(answer, [model] * 6)))
    assert len(log("replay")) >= 6 * STEPS - 4 and not log("spoilt")
    model = None
    gc.collect()
    assert not buckets._kept


def test_shapes_that_never_repeat_go_back_to_the_step_as_written(monkeypatch):
    monkeypatch.setattr(heuristics, "FIRST_SLOW_CALLS", 4)
    decoder = plain_steps.Tutorial().cuda()
    (tokens,), hidden = inputs_of(Loop(decoder), 2, 1)[1], torch.empty(2, 128, device="cuda")
    with attnfast.fused(decoder) as report:
        for keys in range(2, 140):
            decoder(tokens, hidden, torch.empty(2, keys, 128, device="cuda"))
    # The check of the new capture was the first slow call.
    assert "one graph (6x)" in str(report) and "seldom repeat" in str(report)


@torch.enable_grad()
def test_training_is_served_only_where_the_gpu_is_the_limit():
    model = Loop(plain_steps.Slanext()).cuda()

    def trained(batch):
        return log_of(lambda: model(*inputs_of(model, batch, STEPS)).sum().backward())

    trained(64)
    eager = trained(64)
    with attnfast.fused(model) as report:
        trained(64)
        assert trained(64).kernels == eager.kernels and not eager("wait")
        assert "too small to gain without a graph" in str(report) and "fused" not in str(report)
    model = Loop(plain_steps.Slanext()).cuda()
    with attnfast.fused(model) as report:
        logs = [trained(256) for _ in range(3)]
    assert "gradient of the keys" in str(report) and len(logs[-1]("wait")) <= STEPS


@pytest.mark.parametrize(("batch", "is_served"), [(2, False), (32, True)])
def test_attention_alone_is_served_only_if_it_is_large(batch, is_served):
    class Attention(plain_steps.Slanext):
        def forward(self, hidden, encoded):
            scores = self.score((self.of_keys(encoded) + self.of_state(hidden)[:, None]).tanh())
            return (scores.softmax(1) * encoded).sum(1)

    model, encoded = Attention().cuda(), torch.empty(batch, 256, 512, device="cuda")
    with attnfast.fused(model):
        log = log_of(lambda: [model(encoded[:, 0].clone(), encoded) for _ in range(STEPS)])
    assert bool(log("replay")) == is_served
