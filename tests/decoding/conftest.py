import pytest

import attnfast
from attnfast import backends
from attnfast.decoding import search_bucket
from attnfast.engine import gpu
from tests.engine.common import native_steps


@pytest.fixture
def graph_tokens(monkeypatch, captures_at_once):
    """Searches run in a GPU's loop, which here records nothing. Each token lists its bucket."""
    made, run_token = [], search_bucket.SearchBucket.run_token
    monkeypatch.setattr(gpu, "has_graphs", lambda _: True)
    monkeypatch.setattr(backends, "for_decoding", lambda _: None)
    monkeypatch.setattr(
        search_bucket.SearchBucket,
        "run_token",
        lambda *given: run_token(*given) or made.append(given[0]),
    )
    return made


@pytest.fixture(params=["kernels", "torch", "native loop", "graph loop"])
def form(request):
    """Each way in which a search runs. It fails a test in which that way was not taken."""
    if request.param == "torch":
        with attnfast.use_backend("reference"):
            yield request.param
    elif request.param == "graph loop":
        tokens = request.getfixturevalue("graph_tokens")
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
            else "advance" in cpu.kernels_run
        )
