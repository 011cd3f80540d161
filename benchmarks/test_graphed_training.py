"""A decoder's forward and backward on a GPU: the layer or plain PyTorch, with a graph or none."""

import pytest
import torch

from benchmarks.plain_reverser import PlainReverser
from examples import graphed_training as example

# Batch, length and width.
WORKLOADS = {"small": (32, 16, 128), "medium": (64, 48, 512), "long": (32, 192, 512)}


@pytest.mark.against("eager", "eager-in-a-graph", "layer-without-a-graph")
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_an_update(measure, contender, device, brief, workload, dtype):
    if device.type != "cuda":
        pytest.skip("it is for GPUs")
    batch, length, width = (2, 3, 8) if brief else WORKLOADS[workload]
    torch.manual_seed(0)
    source, target = example.make_batch(batch, length)

    def runner(contender):
        torch.manual_seed(0)
        kind = PlainReverser if contender.startswith("eager") else example.Reverser
        model = forward = kind(width, length).to(device)

        def run():
            nonlocal forward
            if forward is model and contender not in ("eager", "layer-without-a-graph"):
                forward = example.graphed(model, batch, [length], dtype)  # on the chosen backend
            loss = example.loss_of(forward, source, target, dtype)
            return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

        return run

    name = f"graphed: batch {batch}, {length} tokens, width {width}{', autocast' * bool(dtype)}"
    measure(name, runner(contender), runner("eager"), tolerance=5e-2 if dtype else 1e-3)
