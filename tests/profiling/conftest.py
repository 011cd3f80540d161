import pytest


@pytest.fixture(autouse=True)
def _brief(brief_profiles, small_problems_count):
    pass
