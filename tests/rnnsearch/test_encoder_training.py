"""The encoder trains on the kernels where it may, and as in torch under every mode."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

from attnfast.core import kernels, recurrence


def plainly(loss, rows):
    loss(rows).backward()


def under_autocast(loss, rows):
    with torch.autocast("cpu", torch.bfloat16):
        result = loss(rows)
    result.backward()


def with_its_backward_under_autocast(loss, rows):
    result = loss(rows)
    with torch.autocast("cpu", torch.bfloat16):
        result.backward()


def checkpointed(loss, rows):
    checkpoint(loss, rows, use_reentrant=False).backward()


def checkpointed_reentrantly(loss, rows):
    checkpoint(loss, rows, use_reentrant=True).backward()


def compiled(loss, rows):
    torch.compile(loss, backend="eager")(rows).backward()


def with_compiled_autograd(loss, rows):
    result = loss(rows)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        result.backward()


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    ("train", "kernels_used"),
    [
        (plainly, {"sequence", "sequence_backward"}),
        (under_autocast, set()),
        (with_its_backward_under_autocast, {"sequence", "sequence_backward"}),
        (checkpointed, set()),
        (checkpointed_reentrantly, {"sequence", "sequence_backward"}),
        (compiled, set()),
        (with_compiled_autograd, {"sequence"}),
    ],
)
def test_the_gradients_are_torchs(any_size_pays, monkeypatch, kind, train, kernels_used):
    network, rows = kind(4, 5, bidirectional=True), torch.randn(5, 4, requires_grad=True)
    leaves, launch, launched = [rows, *network.parameters()], kernels.launch, set()
    monkeypatch.setattr(kernels, "launch", lambda x, *y, **z: launched.add(x) or launch(x, *y, **z))

    def gradients(train, run):
        def loss(rows):
            packed = PackedSequence(rows, torch.tensor([2, 2, 1]))
            return (run(network, packed) or network(packed)[0]).data.sin().sum()

        for leaf in leaves:
            leaf.grad = None
        train(loss, rows)
        return [leaf.grad for leaf in leaves]

    expected = gradients(train if train is under_autocast else plainly, lambda *_: None)
    torch.testing.assert_close(gradients(train, recurrence.train_packed), expected)
    assert launched & {"sequence", "sequence_backward"} == kernels_used
