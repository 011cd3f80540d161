"""A capture never costs a result or a process."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import attnfast
from attnfast.cli import selftest
from attnfast.decoding import graph_loop, search_bucket
from attnfast.runtime import gpu
from attnfast.runtime.gpu import buckets
from benchmarks import plain_steps
from tests.cuda_mock import machine
from tests.cuda_mock.decoders import (
    TOKEN_COUNT,
    Loop,
    inputs_of,
    log_of,
    searcher,
    token_replays,
    tutorial,
)

WAITING = {
    "if": lambda x: -x if x.max() > 0 else x,
    "item": lambda x: x * x.max().item(),
    "tolist": lambda x: x * len(x.tolist()),
    "from the host": lambda x: x + torch.rand(x.shape).cuda(),
}


def searcher_of(change, **options):
    output = nn.Linear(8, 16).cuda()
    state = torch.zeros(2, 8, device="cuda")
    return searcher(lambda _, x: (x := change(x), x), state, output, **options)


@pytest.mark.parametrize("first_at", [0, 6])
@pytest.mark.parametrize("name", WAITING)
def test_a_step_that_waits_runs_without_a_graph(name, first_at):
    calls = []

    def late(x):
        calls.append(None)
        return WAITING[name](x) if len(calls) > first_at else x + 1

    log = log_of(searcher_of(late if first_at else WAITING[name]))
    assert log.kernels.count("advance") == TOKEN_COUNT and not log("replay") and not log("spoilt")
    assert len(log("wait")) >= TOKEN_COUNT - first_at
    with pytest.raises(ValueError, match="cuda_graph=True, but this step is no graph"):
        searcher_of(late if first_at else WAITING[name], cuda_graph=True)()


def during_captures(monkeypatch, action):
    run_token = search_bucket.SearchBucket.run_token

    def interrupted(*given):
        if torch.cuda.is_current_stream_capturing():
            action()
        run_token(*given)

    monkeypatch.setattr(search_bucket.SearchBucket, "run_token", interrupted)


def test_a_wait_that_shows_only_in_the_capture(monkeypatch):
    flag, search = torch.zeros(1, device="cuda"), tutorial()
    during_captures(monkeypatch, flag.item)
    for attempt in range(5):
        log = log_of(search)
        assert log.kernels.count("advance") == TOKEN_COUNT
        assert len(log("spoilt")) == (attempt < 3)
    with pytest.raises(ValueError, match="its capture failed"):
        tutorial(cuda_graph=True)()
    buckets._kept.clear()
    gc.collect()
    torch.empty(1 << 28, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()  # which frees nothing while torch believes that a capture goes on
    assert torch.cuda.memory_reserved() <= reserved - (1 << 30)
    monkeypatch.undo()
    assert log_of(tutorial(cuda_graph=True))("replay")


def test_a_graph_that_finds_no_memory(monkeypatch):
    def new(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(buckets.Bucket, "new", new)
    assert log_of(tutorial()).kernels.count("advance") == TOKEN_COUNT


def test_other_allocators_get_no_graph(monkeypatch):
    search = tutorial()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
        logs = [log_of(search)]
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        logs.append(log_of(search))
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    for log in logs:
        assert log.kernels.count("advance") == TOKEN_COUNT and not log("capture")


def test_rocm_gets_no_graph_and_is_asked_for_none(monkeypatch):
    monkeypatch.setattr(gpu, "torch", mock.Mock(version=mock.Mock(hip="6.4")))
    log = log_of(searcher_of(torch.tanh))
    assert log.kernels and not log("capture")
    with pytest.raises(ValueError, match="got ROCm"):
        searcher_of(torch.tanh, cuda_graph=True)()
    with mock.patch.object(selftest, "_search", return_value=[]) as search:
        assert selftest.search_faults(torch.device("cuda")) == []
    assert {x.kwargs.get("cuda_graph") for x in search.call_args_list} == {None, False}
    model = Loop(plain_steps.Tutorial()).cuda()
    with attnfast.fused(model) as report:
        log = log_of(lambda: [model(*inputs_of(model, 2, 12)) for _ in range(2)])
    assert not log("capture") and "NVIDIA" in str(report)


class Recurrent(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.output = network, nn.Linear(8, 16)

    def step(self, _, state):
        rows = state.flatten(0, 1)[None]
        layers = self.network.num_layers * (1 + self.network.bidirectional)
        hidden = rows[..., : self.network.hidden_size].expand(layers, -1, -1).contiguous()
        new, _ = self.network(rows, (hidden, hidden) if "LSTM" in self.network.mode else hidden)
        return (new := functional.dropout(new[0], 0.1, self.training).view_as(state)), new


@pytest.mark.parametrize(
    ("network", "training", "autocast", "kernel"),
    [
        (nn.GRU(8, 8), False, False, "cell"),
        (nn.LSTM(8, 8, 2), True, False, "cell"),
        (nn.GRU(8, 4, bidirectional=True), False, False, "cudnnRNNForward"),
        (nn.LSTM(8, 4, bidirectional=True), True, False, "cudnnRNNForward"),
        (nn.GRU(8, 8), True, True, "advance"),
        (nn.LSTM(8, 8), False, True, "advance"),
    ],
    ids=str,
)
def test_networks_dropout_and_autocast_are_captured(network, training, autocast, kernel):
    model = Recurrent(network).cuda().train(training)
    search = searcher(model.step, torch.zeros(2, 8, device="cuda"), model.output)
    with torch.autocast("cuda", enabled=autocast):
        assert kernel in log_of(search).captured
    with torch.autocast("cuda", enabled=autocast):
        torch.cuda.empty_cache()
        log = log_of(search)
    # A first step is made apart if it draws numbers, or has a state in another dtype.
    assert len(token_replays(log)) == TOKEN_COUNT - (training or autocast) and not log("capture")
    assert sum("dropout" in name for name in log.kernels) == TOKEN_COUNT * training


def test_two_threads_search_at_once(monkeypatch):
    model, both = plain_steps.Tutorial().cuda(), threading.Barrier(2, timeout=60)
    tutorial(model, keys=4)()
    close = graph_loop.GraphLoop.close
    monkeypatch.setattr(graph_loop.GraphLoop, "close", lambda *x: (both.wait(), close(*x)))
    with ThreadPoolExecutor(2) as pool:
        first, second = (
            log_of(lambda: list(pool.map(lambda _: tutorial(model)(), range(2)))) for _ in range(2)
        )
    assert first.captured.count("advance") == 2 and not first("spoilt")
    assert len(token_replays(second)) == 2 * TOKEN_COUNT and not second("capture")
    assert len({tuple(line) for line in second("used")}) == 4  # each has its own two graphs


def train():
    with torch.enable_grad():
        model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.GRU(64, 64)).cuda()
        loss = model(torch.randn(3, 2, 64, device="cuda"))[0].sum()
        loss.backward()
        torch.optim.SGD(model.parameters()).step()
    return loss.item()


def use_many_streams():
    for stream in [torch.cuda.Stream(priority=at % 2 - 1) for at in range(80)]:
        with torch.cuda.stream(stream):
            torch.ones(3, device="cuda").cpu()


@pytest.mark.parametrize(
    "work",
    [
        train,
        lambda: (torch.empty(1 << 28, device="cuda"), torch.cuda.empty_cache()),
        use_many_streams,
    ],
    ids=["trains", "allocates", "uses every stream"],
)
def test_another_thread_works_during_a_capture(monkeypatch, work):
    with ThreadPoolExecutor(1) as pool:
        during_captures(monkeypatch, lambda: pool.submit(work).result())
        log = log_of(tutorial())
    assert not log("spoilt") and len(token_replays(log)) == TOKEN_COUNT - 2
    assert token_replays(log)[0] <= 12 and buckets.kept_bytes() < 1 << 26


@pytest.mark.parametrize("synchronize", [torch.cuda.synchronize, torch.accelerator.synchronize])
def test_another_thread_waits_for_the_device_during_a_capture(monkeypatch, synchronize):
    waits = []

    def start():
        waits.append(pool.submit(synchronize))
        with pytest.raises(TimeoutError):
            waits[0].result(0.05)

    with ThreadPoolExecutor(1) as pool, machine.watched() as log:
        during_captures(monkeypatch, start)
        tutorial()()
        waits[0].result()
    assert log("replay") and ["device", "0:0"] in log("wait") and not log("spoilt")


def test_a_second_device_and_another_stream():
    model = plain_steps.Tutorial().to("cuda:1")
    search, stream = tutorial(model, device="cuda:1"), torch.cuda.Stream("cuda:1")
    places = set()
    for own in (torch.cuda.default_stream("cuda:1"), stream):
        torch.cuda.set_stream(own)
        try:
            torch.cuda.set_device(0)
            assert log_of(search).captured.count("advance") == 1
            log = log_of(search)
            assert torch.cuda.current_device() == 0 and not log("capture")
        finally:
            torch.cuda.set_stream(torch.cuda.default_stream("cuda:1"))
            torch.cuda.set_device(0)
        (place,) = {line[-1] for line in log if line[0] != "used"}
        places.add(place)
    pools = {bucket.step.graph.pool for bucket in buckets._kept.values()}
    assert places == {"1:0", f"1:{stream.cuda_stream}"} and len(pools) == 2


def test_a_default_device_is_captured_and_guarded():
    search = searcher_of(lambda x: x + torch.ones(8) * torch.rand(()))
    with torch.device("cuda"):
        assert log_of(search)("replay")
        assert not log_of(search)("capture")
    for other in ("cpu", "cuda:1"):
        with torch.device(other), pytest.raises(RuntimeError, match="on the same device"):
            search()
    with pytest.raises(RuntimeError, match="on the same device"):
        search()
