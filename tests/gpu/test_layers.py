"""Every layer on a GPU gives the results and gradients that it gives on a CPU."""

import copy

import pytest
import torch

from tests.layers.kinds import call, each_layer, inputs, make, prepare

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("any_gpu")]


@each_layer
@pytest.mark.parametrize("prepares", [False, True])
def test_nan_in_the_padding_and_a_row_without_keys(kind, prepares):
    real, (query, keys) = torch.arange(5) < torch.tensor([[5], [3], [0]]), inputs(3)
    keys[~real] = torch.nan

    def run(layer, device):
        given = [x.to(device, copy=True).requires_grad_() for x in (query, keys)]
        source = [given[1], real.to(device)]
        source = [prepare(layer, *source)] if prepares else source
        outputs = [call(layer, given[0] * factor, *source) for factor in (1, 2)]
        loss, wanted = sum(x.sin().sum() for x in outputs), [*given, *layer.parameters()]
        gradients = torch.autograd.grad(loss, wanted, materialize_grads=True)
        return [x.cpu() for x in (*outputs, *gradients)]

    layer = make(kind)
    actual = run(copy.deepcopy(layer).cuda(), "cuda")
    torch.testing.assert_close(actual, run(layer, "cpu"), rtol=1e-3, atol=1e-4)
