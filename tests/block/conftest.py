import pytest

from attnfast.integrations.block import modules, operations


@pytest.fixture(autouse=True)
def small_problems_count(monkeypatch, any_size_pays):
    """A step's (B, m, H) tensors are large here, and its queries and weights are not."""
    monkeypatch.setattr(operations, "SMALLEST_LAZY", 100)
    monkeypatch.setattr(modules, "SMALLEST_HOISTED", 500)
    monkeypatch.setattr(modules, "SMALLEST_PRODUCT", 1)
