import pytest
import torch

import attnfast
from tests.engine.common import native_steps

GRAPH_LOOP = pytest.param("graph loop", marks=pytest.mark.gpu)


@pytest.fixture(params=["kernels", "torch", "native loop", GRAPH_LOOP])
def form(request):
    """Each way in which a search runs. It fails a test in which that way was not taken."""
    if request.param == "torch":
        with attnfast.use_backend("reference"):
            yield request.param
    elif request.param == "graph loop":
        tokens = request.getfixturevalue("graph_tokens")
        with torch.device("cuda"):
            yield request.param
        assert len(tokens) > 1
    else:
        cpu = request.getfixturevalue("cpu")
        if request.param == "native loop":
            request.getfixturevalue("captures_at_once")
        yield request.param
        assert (
            native_steps(cpu) > 1
            if request.param == "native loop"
            else "conclude" in cpu.kernels_run
        )
