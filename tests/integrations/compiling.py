"""Runs the backend's rewrite without Inductor, whose C++ takes seconds for each graph."""

import logging

import torch

from attnfast.capture.attention.rewrite import fuse
from tests.integrations.models import assert_same


class Compiled:
    """function under torch.compile, with a record of what was fused and logged."""

    def __init__(self, function, then="eager", **options):
        torch._dynamo.reset()
        self.graphs, self.fused, self.messages = [], 0, []
        self.then = torch._dynamo.lookup_backend(then)
        self.function = torch.compile(function, backend=self.backend, **options)

    def backend(self, graph, inputs):
        handler, log = logging.Handler(), logging.getLogger("attnfast")
        handler.emit = lambda record: self.messages.append(record.getMessage())
        level, before = log.level, str(graph.graph)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            fused = fuse(graph)
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
        assert fused or str(graph.graph) == before
        compiled = self.then(graph, inputs)
        self.fused += fused
        self.graphs.append(graph)
        return compiled

    def __call__(self, *inputs):
        return self.function(*inputs)


def results(function, inputs):
    """The outputs, the gradients of a fixed random loss, and the inputs after the call."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    given = [
        torch.nn.Parameter(leaf.clone()) if isinstance(x, torch.nn.Parameter) else leaf.clone()
        for x, leaf in zip(inputs, leaves, strict=True)
    ]
    torch.manual_seed(1)
    outputs = function(*given)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    wanted = [x if x.is_leaf else leaf for x, leaf in zip(given, leaves, strict=True)]
    wanted = [x for x in wanted if x.requires_grad]
    loss = sum((y * torch.randn(y.shape)).sum() for y in outputs)
    gradients = torch.autograd.grad(loss, wanted, materialize_grads=True)
    return [x.detach() for x in (*outputs, *gradients, *given)]


def check(function, inputs, **options):
    """Compiles function and asserts that it gives eager mode's results and gradients."""
    compiled = Compiled(function, **options)
    assert_same(results(compiled, inputs), results(function, inputs))
    return compiled
