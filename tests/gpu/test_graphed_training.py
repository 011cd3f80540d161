"""A whole loop of a layer inside `torch.cuda.make_graphed_callables`, as the example trains it."""

import copy

import pytest
import torch

from benchmarks.plain_reverser import PlainReverser
from examples import graphed_training as example

BATCH, WIDTH, LENGTHS = 3, 16, (2, 5)


def updates(model, forward, batches, dtype):
    optimiser, seen = torch.optim.SGD(model.parameters(), 0.5), []
    for source, target in batches:
        optimiser.zero_grad()
        loss = example.loss_of(forward, source, target, dtype)
        loss.backward()
        seen.append([loss.detach(), *[x.grad.clone() for x in model.parameters()]])
        optimiser.step()
    return seen


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
def test_losses_and_gradients_are_those_without_a_graph(gpu, dtype):
    gpu.need(dtype or torch.float32)
    model, plain = (x(WIDTH, max(LENGTHS)).cuda() for x in (example.Reverser, PlainReverser))
    plain.load_state_dict(model.state_dict())
    direct, exact = copy.deepcopy(model), copy.deepcopy(plain).double()
    batches = [example.make_batch(BATCH, length) for length in (5, 1, 4, 2, 5)]
    forward = example.graphed(model, BATCH, LENGTHS, dtype)
    captured = len(gpu.calls)
    actual = updates(model, forward, batches, dtype)
    assert len(gpu.calls) == captured and "attend_backward" in gpu.kernels_run

    def error(seen):
        flat = [torch.cat([y.flatten() for x in own for y in x]) for own in (seen, expected)]
        return (flat[0] - flat[1]).norm()

    expected = updates(exact, exact, batches, None)
    assert error(actual) <= 2 * error(updates(plain, plain, batches, dtype))
    close = {"atol": torch.finfo(dtype).eps, "rtol": 0} if dtype else {}
    torch.testing.assert_close(actual, updates(direct, direct, batches, dtype), **close)


def test_gradients_accumulate_over_batches_of_any_length(gpu):
    model = example.Reverser(WIDTH, max(LENGTHS)).cuda()
    direct = copy.deepcopy(model)
    forward = example.graphed(model, BATCH, LENGTHS)
    for length in (5, 5, 2):
        batch = example.make_batch(BATCH, length)
        for each in (forward, direct):
            example.loss_of(each, *batch, None).backward()
    torch.testing.assert_close(*[[x.grad for x in y.parameters()] for y in (model, direct)])


def test_the_example_runs(gpu, capsys):
    example.main(["--steps", "3", "--batch", "2", "--width", "8", "--lengths", "1", "3"])
    assert 0 < float(capsys.readouterr().out.split("step 3: loss ")[1]) < 5
