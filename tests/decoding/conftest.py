import pytest
import torch

import attnfast
from attnfast.core.torch_internals import (
    DispatchMode,
    edited_arguments,
    named_arguments,
    tree_leaves,
)
from attnfast.decoding import graphs
from tests.engine.common import native_steps


class Tape(DispatchMode):
    """Stands in for a graph: it replays operators on the tensors that it saw, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.edited, self.replays = [], [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        for name in edited_arguments(operator):
            edited = named_arguments(operator, args, kwargs or {})[name]
            self.edited.append((edited, edited.clone()))
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls:
            fresh = tree_leaves(operator(*args, **kwargs))
            for old, new in zip(tree_leaves(result), fresh, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def tapes(monkeypatch, captures_at_once):
    tapes = []

    def capture(work, _):
        with Tape() as tape:
            work()
        for tensor, before in reversed(tape.edited):  # a capture computes nothing
            tensor.copy_(before)
        tapes.append(tape)
        return tape.replay

    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(graphs, "can_capture_on", lambda _: True)
    monkeypatch.setattr(graphs, "_kept", type(graphs._kept)())
    with attnfast.use_backend("reference"):
        yield tapes


@pytest.fixture(params=["kernels", "torch", "native loop", "graph"])
def form(request):
    """Each way in which a search runs. It fails a test in which that way was not taken."""
    if request.param == "torch":
        with attnfast.use_backend("reference"):
            yield request.param
    elif request.param == "graph":
        tapes = request.getfixturevalue("tapes")
        yield request.param
        assert any(tape.replays for tape in tapes)
    else:
        cpu = request.getfixturevalue("cpu")
        if request.param == "native loop":
            request.getfixturevalue("captures_at_once")
        yield request.param
        assert (
            native_steps(cpu) > 1
            if request.param == "native loop"
            else "advance" in cpu.kernels_run
        )
