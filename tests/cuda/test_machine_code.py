from pathlib import Path

import pytest

from attnfast.support.native import import_native
from benchmarks.machine_code import cuda, launches, sass
from tests.prerequisites import missing


@pytest.mark.slow
def test_the_machine_code_keeps_within_its_limits():
    if isinstance(reason := import_native("_cuda"), str):
        missing(reason)
    assert cuda.report() + launches.report("cuda") == []


@pytest.mark.slow
def test_every_kernel_is_built_for_a_t4():
    if isinstance(module := import_native("_cuda"), str):
        missing(module)
    oldest, usual = (sass.read(Path(module.__file__), chip) for chip in ("sm_75", "sm_90"))
    assert len(oldest) == len(usual) == 15
