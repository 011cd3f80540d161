"""The shim and the sanitisers must catch faults that are put into the real kernels."""

import functools

import pytest

from tests.conformance.common import attention
from tests.conformance.test_low_rank import attend, with_term
from tests.targets.base import Target
from tests.targets.cuda import NARROW, host_target, on_host, start
from tests.targets.remote import ROOT, KernelCrash

SOURCES = ROOT / "csrc" / "cuda"

BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted(SOURCES.glob("*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line or "__syncwarp()" in line
]

# File, right code, wrong code. Each shows only at certain sizes, so one build holds them all.
FAULTS = [
    ("rows.cuh", "count == kPack &&", "count > 0 &&"),
    ("chunk.cuh", "j < whole_tiles", "j < min(whole_tiles, chunk.keys)"),
    (
        "weighted_sum.cuh",
        "if (query >= block.queries)",
        "if (query + lane_index() / 31 * 3 == block.queries || query >= block.queries)",
    ),
]


@functools.cache
def _faulty_server():
    folder = ROOT / "build" / "cuda-planted" / "planted"
    (folder / "cuda").mkdir(parents=True, exist_ok=True)
    for name, right, wrong in FAULTS:
        source = (SOURCES / name).read_text()
        assert source.count(right) == 1
        copy, planted = folder / "cuda" / name, source.replace(right, wrong)
        if not copy.exists() or copy.read_text() != planted:
            copy.write_text(planted)
    return start("cuda-planted", "asan", f"-DPLANTED={folder}")


def _run_faulty(queries, keys, width):
    with Target("faulty", "cuda", lambda: on_host(_faulty_server, NARROW)).running() as target:
        target.check(attention(), target.inputs(1, queries, keys, width, 8))


@pytest.mark.slow
def test_faults_in_the_source_are_caught():
    _run_faulty(queries=2, keys=64, width=8)  # which wakes none of them
    with pytest.raises(KernelCrash, match="heap-buffer-overflow"):
        _run_faulty(queries=2, keys=64, width=4)
    # Shared memory that nothing wrote holds the poison.
    with pytest.raises(KernelCrash, match="load of value 255"):
        _run_faulty(queries=2, keys=5, width=8)
    # One lane leaves before a shuffle.
    with pytest.raises(KernelCrash, match="some threads never arrive"):
        _run_faulty(queries=3, keys=64, width=8)


@pytest.mark.parametrize("barrier", BARRIERS)
@pytest.mark.slow
def test_a_missing_barrier_is_caught(barrier):
    with (
        host_target("faulty", "tsan", NARROW, barrier).running() as target,
        pytest.raises(KernelCrash, match="ThreadSanitizer: data race"),
    ):
        if barrier.startswith("low_rank"):
            target.check(attend(), with_term(target, (1, 1, 70, 65, 8), 3))
        elif barrier.startswith("single_query"):
            target.check(attention(), target.inputs(1, 1, 17 * 256, 4, 4))
            target.check(attention(), target.inputs(1, 1, 9, 1028, 4))
        else:
            target.check(attention(), target.inputs(1, 17, 260, 65, 8))
