import functools
import gc
import logging
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from attnfast import heuristics
from attnfast.capture import cache
from attnfast.core import signatures
from attnfast.core.deferred import weights as deferred_weights
from attnfast.decoding.graph_loop import GraphLoop
from attnfast.runtime.gpu import buckets
from tests.fused.common import let_small_problems_count

pytest.register_assert_rewrite("tests.targets")

from tests.targets import TARGETS  # noqa: E402
from tests.targets.base import fixture_over  # noqa: E402

SMALLEST_AS_SHIPPED = {
    name: getattr(heuristics, name) for name in ("SMALLEST_DEFERRED_KEYS", "SMALLEST_INT8_MODEL")
}

settings.register_profile(
    "attnfast",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("attnfast")


def pytest_collection_finish():
    """Tracing makes many objects, and each collection would walk all of torch and all tests."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def _call_in_large_frame(function):
    return function()


_call_in_large_frame.__code__ = _call_in_large_frame.__code__.replace(co_stacksize=1 << 17)


def pytest_runtest_setup(item):
    """Run the test above a frame so large that CPython maps one block for all later frames.

    It otherwise maps and unmaps 16 KB whenever a call crosses a block's end, as tracing often does.
    """
    item.runtest = functools.partial(_call_in_large_frame, item.runtest)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """With pytest's handlers on this logger, torch.compile would write out every graph it makes."""
    trace = logging.getLogger("torch.__trace")
    handlers, trace.handlers = trace.handlers, []
    try:
        return (yield)
    finally:
        trace.handlers = handlers


@pytest.fixture(autouse=True)
def _no_step_has_run(monkeypatch):
    """Or whether a step is captured would depend on the tests that ran before."""
    monkeypatch.setattr(cache, "_of_code", weakref.WeakKeyDictionary())
    monkeypatch.setattr(buckets, "_kept", {})
    signatures.decisions.clear()
    monkeypatch.setattr(cache.Captures, "has_loaded_dynamo", False)


@pytest.fixture(autouse=True, scope="session")
def _tiny_sizes_stand_for_large_ones():
    """Tiny keys then defer their gradients, and a tiny model is quantized."""
    with mock.patch.multiple(heuristics, **dict.fromkeys(SMALLEST_AS_SHIPPED, 0)):
        yield


@pytest.fixture
def smallest_as_shipped(monkeypatch):
    for name, size in SMALLEST_AS_SHIPPED.items():
        monkeypatch.setattr(heuristics, name, size)


@pytest.fixture
def captures_at_once(monkeypatch):
    monkeypatch.setattr(heuristics, "STEPS_BEFORE_FIRST_CAPTURE", 1)
    monkeypatch.setattr(heuristics, "STEPS_BEFORE_CAPTURE", 1)


@pytest.fixture
def brief_profiles(monkeypatch):
    """With the fewest runs that still reach every capture, and small measures of the machine."""
    for name in ("contender._SECONDS", "contender._TURN_SECONDS", "parts._TRACED_MS"):
        monkeypatch.setattr(f"attnfast.profiling.{name}", 0)
    monkeypatch.setattr("attnfast.profiling.contender._TURNS", 3)
    monkeypatch.setattr("attnfast.profiling.comparison._MOST_TRACES", 1)
    monkeypatch.setattr("attnfast.profiling.machine._READ_BYTES", 1 << 20)
    monkeypatch.setattr("attnfast.profiling.machine._WIDTH", 8)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


target = fixture_over(TARGETS)


@pytest.fixture
def cpu():
    """As `target`, for tests of what all backends share: the installed CPU kernels only."""
    with TARGETS[0].running() as running:
        yield running
    assert running.calls, "no CPU kernel ran"


@pytest.fixture
def any_gpu(monkeypatch):
    """For tests of what the GPU backends share. The default ones run."""
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def graph_tokens(monkeypatch, any_gpu, captures_at_once):
    """A list that gets the bucket of each token which a GPU's loop makes."""
    made, advance = [], GraphLoop.advance

    def counted(loop, most):
        before = loop.search.steps
        advance(loop, most)
        assert loop._bucket.step.graph
        made.extend([loop._bucket] * (loop.search.steps - before))

    monkeypatch.setattr(GraphLoop, "advance", counted)
    return made


@pytest.fixture
def small_problems_count(monkeypatch, any_size_pays):
    """In `fused` and `patch`."""
    let_small_problems_count(monkeypatch.setattr)


@pytest.fixture
def any_size_pays(monkeypatch):
    """The small products and cells run on their kernels even where torch would be faster."""
    monkeypatch.setattr(heuristics, "SHORTEST_OF_MANY_ROWS", 0)
    monkeypatch.setattr(deferred_weights, "pays", lambda *_: True)
    monkeypatch.setattr(heuristics, "SMALLEST_DEFERRED_WEIGHT", 0)
    for suffix in ("", "_IN_TRAINING"):
        monkeypatch.setattr(heuristics, f"SMALLEST_WEIGHT{suffix}", 0)
        monkeypatch.setattr(heuristics, f"MOST_ROWS{suffix}", 10**9)
