import pytest
import torch
from hypothesis import HealthCheck, settings

from attnfast.decoding import deferral, products

pytest.register_assert_rewrite("tests.targets")

from tests.targets import TARGETS  # noqa: E402
from tests.targets.base import fixture_over  # noqa: E402

settings.register_profile(
    "attnfast",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("attnfast")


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
def any_size_pays(monkeypatch):
    """The small products and cells run on their kernels even where torch would be faster."""
    monkeypatch.setattr(products, "SHORTEST_OF_MANY_ROWS", 0)
    monkeypatch.setattr(deferral, "pays", lambda *_: True)
    monkeypatch.setattr(deferral, "SMALLEST_WEIGHT", 0)
    for suffix in ("", "_IN_TRAINING"):
        monkeypatch.setattr(products, f"SMALLEST_WEIGHT{suffix}", 0)
        monkeypatch.setattr(products, f"MOST_ROWS{suffix}", 10**9)
