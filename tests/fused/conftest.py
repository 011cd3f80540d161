import pytest

from tests.fused.generated import let_small_problems_count


@pytest.fixture
def small_problems_count(monkeypatch, any_size_pays):
    let_small_problems_count(monkeypatch.setattr)
