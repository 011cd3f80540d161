"""What kept graphs hold, and that none uses memory which was freed."""

import gc

import pytest
import torch
from torch import nn

from attnfast.engine.gpu import buckets
from benchmarks import plain_steps
from tests.cuda_mock import machine
from tests.cuda_mock.decoders import log_of, tutorial

MANY = 8  # sentences, whose rows go to cuBLAS


def test_the_mock_sees_a_graph_use_freed_memory():
    model = plain_steps.Tutorial().cuda()
    tutorial(model)()
    (graph,) = [bucket.step.graph for bucket in buckets._kept.values()]
    model.output.weight = nn.Parameter(model.output.weight.clone())
    with machine.watched() as log:
        graph.replay()
    assert machine.freed_addresses(log)


@pytest.mark.parametrize("sentences", [1, MANY])
def test_a_weight_that_is_replaced(sentences):
    model = plain_steps.Tutorial().cuda()
    search = tutorial(model, sentences)
    search()
    for replace in (
        lambda: setattr(model.output, "weight", nn.Parameter(model.output.weight.clone())),
        lambda: setattr(model.output.weight, "data", model.output.weight.clone()),
        lambda: setattr(model.of_keys.weight, "data", model.of_keys.weight.clone()),
        lambda: model.cpu().cuda(),
    ):
        replace()
        assert not buckets._kept
        assert log_of(search).captured.count("advance") == 1
    model.output.weight.add_(1)
    assert not log_of(search)("capture")


def test_workspaces_and_caches_may_be_dropped():
    for _ in range(2):  # the second model's graphs have another pool, and the same workspace
        model = plain_steps.Tutorial().cuda()
        for keys in (5, 6):
            assert "cublasLtMatmul" in log_of(tutorial(model, MANY, keys)).captured
        del buckets._kept[next(iter(buckets._kept))]
        log_of(tutorial(model, MANY, 6))
        del model
        gc.collect()
        torch.cuda.empty_cache()
    search = tutorial(sentences=MANY)
    search()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert not log_of(search)("capture")


def memory():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), machine.count_graphs()


def test_graphs_share_a_pool_and_go_with_their_model():
    tutorial(sentences=MANY)()
    before, model = memory(), plain_steps.Tutorial().cuda()
    for keys in range(2, 12):
        tutorial(model, MANY, keys)()
    assert machine.count_graphs() == before[2] + 20
    assert len({bucket.step.graph.pool for bucket in buckets._kept.values()}) == 1
    del model
    assert memory() == before and buckets.kept_bytes() == 0


def test_the_bound_that_ships():
    model = plain_steps.Tutorial().cuda()
    tutorial(model, MANY)()
    before = memory()[1] - buckets.kept_bytes()
    for keys in range(8000, 8008):
        tutorial(model, MANY, keys)()
        assert 128 << 20 < buckets.kept_bytes() <= 512 << 20
    assert memory()[1] - before < 1.05 * (512 << 20)  # torch rounds each segment up
    assert not log_of(tutorial(model, MANY, 8007))("capture")
    assert log_of(tutorial(model, MANY, 8000))("capture")
    with machine.watched() as log:
        tutorial(model, MANY, 50_000)()  # too large to keep
    assert log("replay") and memory()[1] - before < 1.05 * (512 << 20)


def test_the_number_of_graphs_is_bounded_too(monkeypatch):
    monkeypatch.setattr(buckets, "MOST_BUCKETS", 3)
    model = plain_steps.Tutorial().cuda()
    for keys in (2, 3, 4, 2, 5):
        tutorial(model, keys=keys)()
    captures = [bool(log_of(tutorial(model, keys=keys))("capture")) for keys in (2, 4, 5, 3)]
    assert captures == [False, False, False, True]


def test_a_graph_does_not_outlive_cudnns_precision():
    search = tutorial()
    search()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert log_of(search)("capture")
