import pytest

from attnfast.backends.native import import_native
from benchmarks.machine_code import cuda, launches
from tests.targets.base import missing


@pytest.mark.slow
def test_the_machine_code_meets_its_targets():
    if isinstance(reason := import_native("_cuda"), str):
        missing(reason)
    assert cuda.report() + launches.report("cuda") == []
