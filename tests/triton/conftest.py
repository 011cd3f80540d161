import pytest

from attnfast.backends.triton import interpreter_requested
from tests.targets.triton import require_triton


@pytest.fixture
def offline():
    """The stand-in driver, for tests that compile in this process."""
    require_triton()
    if interpreter_requested():
        pytest.skip("TRITON_INTERPRET is set, so nothing compiles")
    from benchmarks.machine_code import offline

    return offline
