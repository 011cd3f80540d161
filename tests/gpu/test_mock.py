"""The mock that computes is as strict as a GPU, or its other tests would prove little."""

import pytest
import torch

from tests.cuda_mock import machine

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not machine.COMPUTES, reason="it tests the mock that computes"),
]


def test_a_graph_works_only_when_replayed_and_at_the_addresses_that_it_captured():
    x, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
    captured = x
    with torch.cuda.graph(graph):
        y = x.add_(1) * 2
    assert x.tolist() == [1] * 3
    x = torch.zeros(3, device="cuda")
    for expected in (2, 3):
        graph.replay()
        assert captured.tolist() == [expected] * 3 and y.tolist() == [2 * expected] * 3
    assert not x.any()


def test_new_memory_holds_nan():
    torch.cuda.empty_cache()
    assert torch.empty(5 << 20, device="cuda").isnan().all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: x + x.to("cuda:1"), "same device"),
        (lambda x: torch.embedding(x[:, None], 3 * x.long()), "device-side assert"),
        (lambda x: torch.nn.GRU(3, 3).cuda().eval()(x[None])[0].sum().backward(), "training mode"),
    ],
)
def test_what_a_gpu_refuses_is_refused(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        mistake(torch.ones(3, device="cuda"))
