import pytest

from tests.targets import TARGETS

ON_GPU = [target for target in TARGETS if target.device == "cuda"]


@pytest.fixture(params=[pytest.param(t, id=t.name, marks=t.marks) for t in ON_GPU])
def gpu(request):
    """As `target`, for each backend on a real GPU. It skips with a reason where there is none."""
    with request.param.running() as running:
        yield running
    assert running.calls, f"no kernel of {running.name} ran"
