"""What torch's profiler sees on the mock."""

import ctypes
import itertools
import time

import pytest
import torch
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import DeviceType

import attnfast
from attnfast.profiling.recorder import torch_profiler
from tests.cuda_mock import machine
from tests.cuda_mock.decoders import tutorial


class Trace:
    def __init__(self, run):
        with torch_profiler(torch.device("cuda")) as recording, machine.watched() as self.log:
            run()
        events = sorted(recording.profiler.kineto_results.events(), key=lambda x: x.start_ns())
        events = [x for x in events if not x.is_user_annotation()]
        self.work = [x for x in events if x.device_type() == DeviceType.CUDA]
        host = [x for x in events if x.device_type() == DeviceType.CPU]
        # Calls and operators are numbered separately. The last call is the profiler's own wait.
        self.calls = {x.correlation_id(): x for x in host if x.name().startswith("cu")}
        self.calls.popitem()
        self.operators = {x.correlation_id(): x for x in host if not x.name().startswith("cu")}

    def named(self, name):
        return [x for x in self.calls.values() if x.name() == name]


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("cuda_graph", [True, False])
def test_a_search_has_the_events_of_its_log(backend, cuda_graph):
    search = tutorial(cuda_graph=cuda_graph)
    with attnfast.use_backend(backend):
        search()
        trace = Trace(search)
    log, replays = trace.log, [int(line[0]) for line in trace.log("replay")]
    alone = len(log.kernels) + len(log("upload")) + len(log("download"))
    assert len(trace.work) == alone + sum(replays) and bool(replays) == cuda_graph
    assert len(trace.calls) == alone + len(replays) + len(log("wait"))
    assert len(trace.named("cudaStreamSynchronize")) == len(log("wait"))
    numbers = [x.correlation_id() for x in trace.work]
    assert [numbers.count(x.correlation_id()) for x in trace.named("cudaGraphLaunch")] == replays
    assert {"top_tokens", "advance"} <= {x.name() for x in trace.work}
    assert all(x.start_ns() >= trace.calls[x.correlation_id()].start_ns() for x in trace.work)
    assert all(x.end_ns() <= later.start_ns() for x, later in itertools.pairwise(trace.work))


def test_work_is_linked_to_the_innermost_operator():
    layer = attnfast.AdditiveAttention(16, 16, 16).cuda()
    keys = torch.empty(2, 5, 16, device="cuda")

    def run():
        with _RecordFunctionFast("outer"), attnfast.use_backend("triton"):
            keys.neg_().cpu()
            layer(keys[:, 0], keys)

    run()
    trace = Trace(run)
    calls = [trace.calls[x.correlation_id()] for x in trace.work]
    operators = [trace.operators[x.linked_correlation_id()] for x in trace.work]
    pairs = [(x.name(), operator.name()) for x, operator in zip(calls, operators, strict=True)]
    assert pairs[:2] == [("cudaLaunchKernel", "aten::neg_"), ("cudaMemcpyAsync", "aten::copy_")]
    assert pairs[-1] == ("cuLaunchKernelEx", "attnfast attend kernel")
    assert trace.work[1].name() == "Memcpy DtoH (Device -> Pageable)"
    for call, operator in zip(calls, operators, strict=True):
        assert operator.start_ns() <= call.start_ns() <= call.end_ns() <= operator.end_ns()
        assert call.device_resource_id() == operator.device_resource_id()  # the thread


def test_a_memset_is_no_kernel():
    target = torch.empty(8, device="cuda")
    given = ctypes.c_void_p(target.data_ptr()), 0, ctypes.c_size_t(target.nbytes), None
    trace = Trace(lambda: machine.library.cudaMemsetAsync(*given))
    assert [x.name() for x in trace.work] == ["Memset (Device)"] and trace.named("cudaMemsetAsync")


def test_a_capture_has_calls_and_only_its_replay_has_work():
    x, graph = torch.empty(8, device="cuda"), torch.cuda.CUDAGraph()

    def capture():
        with torch.cuda.graph(graph):
            x.neg_().clone()

    trace = Trace(capture)
    assert len(trace.work) == len(trace.log.kernels) and trace.named("cudaMemcpyAsync")
    with machine.unlogged():
        kernel, copy = Trace(graph.replay).work[-2:]
    assert "neg_kernel" in kernel.name() and copy.name() == "Memcpy DtoD (Device -> Device)"


@pytest.mark.parametrize(
    ("name", "wait"),
    [
        ("cudaDeviceSynchronize", lambda _: torch.cuda.synchronize()),
        ("cudaStreamSynchronize", lambda x: x[0].item()),
        (
            "cudaEventSynchronize",
            lambda _: torch.cuda.current_stream().record_event().synchronize(),
        ),
        ("cudaMemcpyAsync", lambda x: x.cpu()),
    ],
)
def test_the_host_waits_for_slow_work(name, wait):
    x = torch.empty(8, device="cuda")

    def run():
        with machine.work_taking(microseconds=10_000):
            x.neg_().neg_()
        wait(x)

    trace = Trace(run)
    assert [x.duration_ns() for x in trace.work[:2]] == pytest.approx([1e7, 1e7], rel=0.01)
    assert trace.named(name)[0].end_ns() >= trace.work[-1].end_ns()


def test_without_a_profiler_work_takes_no_time():
    x = torch.empty(8, device="cuda")
    assert Trace(x.neg_).work[0].duration_ns() == pytest.approx(2000, rel=0.01)
    with machine.work_taking(microseconds=10e6):
        start = time.perf_counter()
        x.neg_().cpu()
        assert time.perf_counter() - start < 5
