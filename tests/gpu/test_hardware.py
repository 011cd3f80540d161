"""Streams, graphs, devices and large sizes. The conformance suite runs on the same targets."""

import pytest
import torch

import attnfast
from attnfast import accuracy
from attnfast.accuracy import results
from attnfast.cli import main
from tests.conformance.common import attention

each_regime = pytest.mark.parametrize("queries", [1, 4, 40], ids=["step", "beams", "many"])


def need_memory(gpu, gibibytes):
    gpu.need(large=True)
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        gpu.skip(f"it needs {gibibytes} GiB of free GPU memory")


def train(query, key, value, weight, lengths=None):
    """Outputs and gradients, with nothing copied from the host."""
    leaves = [x.detach().requires_grad_() for x in (query, key, value, weight)]
    context, weights = attention(key_lengths=lengths)(*leaves)
    gradients = torch.autograd.grad(
        [context, weights], leaves, [context.detach(), weights.detach()]
    )
    return [context.detach(), weights.detach(), *gradients]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_regime
def test_a_side_stream(gpu, queries):
    gpu.need_hardware("the mock's streams never run at the same time")
    inputs = gpu.inputs(3, queries, 200, 64, 48)
    expected = train(**inputs)
    late = {name: torch.full_like(x, torch.nan) for name, x in inputs.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run before the copies, and read NaN.
        torch.cuda._sleep(500_000_000)
        for name, x in inputs.items():
            late[name].copy_(x)
        actual = train(**late)
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@each_regime
def test_graph_replay_on_new_data(gpu, queries):
    keys = 70 if gpu.slow else 200
    static = gpu.inputs(3, queries, keys, 64, 48) | {"lengths": gpu.tensor([keys, 7, 50])}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(**static)  # kernels compile and load outside the capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = train(**static)
    # The scales fall on each side of the range guard, which the replay must decide afresh.
    for scale, lengths in [(1, [3, keys, 0]), (50, [keys, keys, 1]), (0.01, [64, 65, 66])]:
        fresh = gpu.inputs(3, queries, keys, 64, 48, scale) | {"lengths": gpu.tensor(lengths)}
        for name, x in fresh.items():
            static[name].copy_(x)
        graph.replay()
        assert_same_bits(captured, train(**fresh))


@each_regime
def test_nothing_waits_for_the_device(gpu, queries):
    inputs = gpu.inputs(3, queries, 200, 64, 48) | {"lengths": gpu.tensor([200, 7, 90])}
    expected = train(**inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = train(**inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(actual, expected)


@each_regime
def test_a_second_device(gpu, queries):
    if torch.cuda.device_count() < 2:
        gpu.skip("it needs two GPUs")
    inputs = gpu.inputs(3, queries, 40, 64, 48)
    with torch.cuda.device(0):
        gpu.check(attention(), inputs)
        gpu.check(attention(), {name: x.to("cuda:1") for name, x in inputs.items()})
        assert torch.cuda.current_device() == 0


@each_regime
def test_a_batch_above_65535(gpu, queries):
    need_memory(gpu, 8)
    gpu.check(attention(), gpu.inputs(70_000, queries, 3, 8, 8))


def check_last_row(query, key, value, weight):
    """The reference could not hold the batch, and the last row has the largest offsets."""

    def last_row(query, key, value, weight):
        leaves = [x.detach().requires_grad_() for x in (query, key)]
        context, _ = attnfast.additive_attention(*leaves, value, weight)
        gradients = torch.autograd.grad(context[-1].sum(), leaves)
        return [x[-1].detach().clone() for x in (context, *gradients)]

    actual = last_row(query, key, value, weight)
    alone = query[-1:], key[-1:], value[-1:], weight
    with attnfast.use_backend("reference"):
        plain, exact = last_row(*alone), last_row(*(x.double() for x in alone))
    assert list(map(accuracy.violation, actual, exact, plain)) == [None] * 3


@pytest.mark.parametrize(
    "sizes",
    [(2100, 1, 1024, 1024), (2100, 17, 1024, 1024), (2100, 1024, 1024, 8)],
    ids=["keys of a step", "keys of many queries", "weights"],
)
def test_more_than_2_to_the_31_elements(gpu, sizes):
    need_memory(gpu, 40)
    batch, queries, keys, width = sizes
    shapes = (batch, queries, width), (batch, keys, width), (width,)
    query, key, weight = (torch.randn(s, device="cuda", dtype=torch.float16) for s in shapes)
    try:
        check_last_row(query, key, key[..., -8:], weight * 2 / width**0.5)
    finally:
        gpu.calls[:] = [kernel for kernel, _, _ in gpu.calls]  # let go of the tensors


@each_regime
@pytest.mark.parametrize("batch", [1, 300], ids=["split keys", "full chip"])
def test_the_same_bits_on_a_busy_chip(gpu, queries, batch):
    gpu.need_hardware("the mock runs one block at a time")
    inputs = gpu.inputs(batch, queries, 500, 128, 320)
    first = results(attention(), inputs)
    for _ in range(10):
        gpu.calls.clear()
        assert_same_bits(results(attention(), inputs), first)


@each_regime
def test_a_full_chip_is_accurate(gpu, queries):
    """With this many rows no key is split off, so each program walks over many tiles."""
    need_memory(gpu, 8)
    lengths = torch.randint(100, 201, (300,))
    gpu.check(attention(key_lengths=lengths), gpu.inputs(300, queries, 200, 40, 320))


def test_attnfast_check(gpu, capsys):
    gpu.need_hardware("on the mock, `make rehearse-gpu` runs it")
    assert main(["check", "--backend", gpu.backend]) == 0, capsys.readouterr().out
