"""What kept graphs hold, and that none uses memory which was freed."""

import gc

import pytest
import torch
from torch import nn

from attnfast.runtime.gpu import buckets
from benchmarks import plain_steps
from tests.cuda_mock import machine
from tests.cuda_mock.decoders import Translator, log_of, tutorial

MANY = 8  # sentences, whose rows go to cuBLAS


def test_the_mock_sees_a_graph_use_freed_memory():
    model = plain_steps.Tutorial().cuda()
    tutorial(model)()
    (graph,) = [bucket.step.graph for bucket in buckets._kept.values()]
    model.output.weight = nn.Parameter(model.output.weight.clone())
    with machine.watched() as log:
        graph.replay(work=None)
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


def reserved_for_graphs():
    """The pools, whether or not any graph is left in them."""
    segments = torch.cuda.memory_snapshot()
    return sum(x["total_size"] for x in segments if x["segment_pool_id"] != (0, 0))


def test_the_bound_that_ships():
    model = plain_steps.Tutorial().cuda()
    tutorial(model, MANY)()
    workspaces = reserved_for_graphs() - buckets.kept_bytes()

    def reserved():
        return sum(x.nbytes for x in buckets._kept.values()) + reserved_for_graphs() - workspaces

    for keys in range(8000, 8008):
        tutorial(model, MANY, keys)()
        assert 128 << 20 < buckets.kept_bytes() <= 512 << 20 and reserved() <= 513 << 20
    assert not log_of(tutorial(model, MANY, 8007))("capture")
    assert log_of(tutorial(model, MANY, 8000))("capture")
    with machine.watched() as log:
        tutorial(model, MANY, 50_000)()  # too large to keep
    assert log("replay") and reserved() <= 513 << 20
    assert not log_of(tutorial(model, MANY, 8000))("capture")


@pytest.mark.parametrize("cuda_graph", [None, True])
@pytest.mark.parametrize("sentences", [128, 512])
def test_large_searches_leave_no_memory_behind_and_flush_no_graph(sentences, cuda_graph):
    model, reserved = Translator(), []
    small = model.searcher(2)
    small()
    for length in (30, 31, 32, 30, 31, 32, 30, 31, 32):
        model.searcher(sentences, length, cuda_graph=cuda_graph, max_length=3)()
        reserved.append(torch.cuda.memory_reserved())
        assert buckets.kept_bytes() <= 512 << 20
    assert max(reserved[6:]) <= max(reserved[:6])
    assert sentences < 512 or not log_of(small)("capture")


@pytest.mark.parametrize(("keys", "shares"), [(8000, True), (8400, False)])
def test_only_small_work_lies_in_the_shared_pool(keys, shares):
    model = plain_steps.Tutorial().cuda()
    for own in (2, keys):
        tutorial(model, MANY, own)()
    assert len({bucket.once.graph.pool for bucket in buckets._kept.values()}) == 2 - shares


def test_a_capture_on_a_full_card_takes_what_torch_has_cached():
    model = Translator()
    model.searcher(64, cuda_graph=True, max_length=3)()
    buckets._kept.clear()
    [torch.empty(1 << 22, device="cuda") for _ in range(64)]  # which stay in torch's cache
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (1 << 22)) / total)
    try:
        for length in (30, 40, 50):
            assert log_of(model.searcher(64, length, cuda_graph=True, max_length=3))("replay")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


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
