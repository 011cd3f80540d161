"""Ways to run a model, and the comparison of a block's results with eager's."""

import contextlib
import copy
import threading

import torch

import attnfast
from attnfast import accuracy, heuristics


def let_small_problems_count(setattr):
    setattr(heuristics, "SMALLEST_FUSED_IN_TRAINING", 0)
    setattr(heuristics, "SMALLEST_HOISTED_IN_TRAINING", 0)
    setattr(heuristics, "SMALLEST_WORK", 0)
    setattr(heuristics, "SMALLEST_LAYER", 0)


def in_a_thread(function, x):
    results, modes = [], (torch.is_inference_mode_enabled(), torch.is_grad_enabled())

    def run():
        with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
            results.append(function(x))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return results[0]


def loss_of(outputs):
    return sum((x.float() + 1).sin().sum() for x in outputs if x.requires_grad)


def gradients(model):
    return [torch.zeros_like(x) if x.grad is None else x.grad.clone() for x in model.parameters()]


def train(model):
    outputs = model()
    loss_of(outputs).backward()
    return outputs + gradients(model)


def infer(model):
    with torch.no_grad():
        return model()


def infer_strictly(model):
    with torch.inference_mode():
        return model()


def assert_as_eager(model, run, calls=2):
    """run(a copy) in a block obeys the accuracy rule. Gives the report."""

    def results(dtype, block):
        own = copy.deepcopy(model).to(dtype)
        torch.manual_seed(0)
        with block(own) as report:
            tensors = [x for _ in range(calls) for x in run(own)]
            assert {type(x) for x in tensors} == {torch.Tensor}
        return [x.detach() for x in tensors], report

    same_dtype, _ = results(torch.float32, contextlib.nullcontext)
    exact, _ = results(torch.float64, contextlib.nullcontext)
    actual, report = results(torch.float32, attnfast.fused)
    for index, three in enumerate(zip(actual, exact, same_dtype, strict=True)):
        assert torch.equal(three[0].isinf(), three[2].isinf())  # masked scores may be kept
        three = [x.masked_fill(x.isinf(), 0) for x in three]
        assert accuracy.violation(*three) is None, (index, accuracy.violation(*three), report)
    assert "capture failed" not in str(report) and "it raised" not in str(report), report
    return str(report)
