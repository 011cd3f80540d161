"""d2l's layer under both compile backends."""

import pytest
import torch

from tests.integrations import models
from tests.integrations.hosts import host


@pytest.mark.parametrize("contender", ["fused", "compile"])
def test_d2l_layer(enter, caplog, contender, device):
    torch.manual_seed(0)
    layer = host("d2l.torch").AdditiveAttention(256, dropout=0.0).to(device)
    inputs = [torch.randn(8, 128, 256, device=device, requires_grad=True) for _ in range(3)]
    lengths, seed = models.ragged(8, 128).to(device), torch.randn(8, 128, 256, device=device)

    def forward_and_backward(model):
        context = model(*inputs, lengths)
        return [context, *torch.autograd.grad(context, [*inputs, *layer.parameters()], seed)]

    expected = forward_and_backward(layer)
    compiled = torch.compile(layer, backend="attnfast" if contender == "fused" else "inductor")
    with caplog.at_level("INFO", "attnfast"):
        models.assert_same(forward_and_backward(compiled), expected, tolerance=1e-4)
    assert ("fused tanh scores" in caplog.text) == (contender == "fused")
    enter("d2l AdditiveAttention, forward + backward", lambda: forward_and_backward(compiled))
