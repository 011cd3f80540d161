"""What the real launchers would start on a chip of 132 multiprocessors, and their host time.

The numbers of blocks come from the launchers. Trips are calculated from those: they are the batches
of loads that a thread issues one after another, each counted as a wait even if it is fetched ahead.
"""

import contextlib
import math
import statistics
import timeit
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from attnfast import backends
from attnfast.backends import cuda
from attnfast.backends.base import problem_of
from attnfast.core.operands import Setting
from attnfast.support.native import import_native
from attnfast.support.tables import table
from benchmarks.workloads import WORKLOADS, Sizes

MULTIPROCESSORS, MOST_TRIPS, MOST_SCRATCH = 132, 10, 1.5
MOST_MICROSECONDS = {"cuda": 10, "triton": 40}
STEPS = ("step", "beam", "one long sentence", "recurrent")
JOINS = ("merge", "join_runs")  # small launches, which need not fill the chip


def _call(backend: str, sizes: Sizes) -> Any:
    batch, queries, keys, width, value_width = sizes
    operands = {
        "query": torch.empty(batch, queries, width),
        "key": torch.empty(batch, keys, width),
        "value": torch.empty(batch, keys, value_width),
        "score_vector": torch.empty(width),
    }
    problem = problem_of(operands, Setting("tanh", 0.0, backend))
    tensors, run = (
        operands | {"context": torch.empty(batch, queries, value_width)},
        backends.load(backend).run,
    )
    return lambda: run("attend", problem, tensors)


@contextlib.contextmanager
def _rehearsing_cuda(listing: bool = True) -> Iterator[list[int]]:
    module, blocks = import_native("_cuda"), []
    rehearse: Any = module.rehearse  # type: ignore[union-attr]
    run = (lambda *given: blocks.extend(rehearse(*given))) if listing else rehearse
    properties = types.SimpleNamespace(multi_processor_count=MULTIPROCESSORS)
    with (
        mock.patch.dict(backends.loaded, cuda=cuda.CudaBackend(types.SimpleNamespace(run=run))),
        mock.patch.object(torch.cuda, "current_device", lambda: -1),
        mock.patch.object(torch.cuda, "get_device_properties", lambda _: properties),
        mock.patch.object(cuda.torch_internals, "current_cuda_stream", lambda _: 0),
    ):
        yield blocks


def _turns(count: float, at_once: int) -> int:
    return math.ceil(count / at_once)


def _cuda_launches(sizes: Sizes) -> list[tuple[str, int, int]]:
    with _rehearsing_cuda() as blocks:
        _call("cuda", sizes)()
    batch, queries, keys, width, value_width = sizes
    first, second = blocks
    own_keys = _turns(keys * batch, first)
    if queries == 1:
        # A batch has 8 keys by 1,024 floats, and a joining block takes 128 runs at a time at most.
        batches = _turns(own_keys, 8) * (_turns(width, 1024) + _turns(value_width, 1024))
        return [
            ("single_query", first, batches),
            ("join_runs", second, 2 + _turns(first, 128 * batch)),
        ]
    # A warp loads 4 keys by 256 units, and then its share of the queries one by one. The guard
    # reads the score vector again.
    tasks = _turns(own_keys, 4) * _turns(width, 256)
    scoring = _turns(tasks, 8) * (1 + _turns(queries, max(1, 8 // tasks))) + 1
    # Each four queries have their share of the threads, which take 4 keys by 8 columns each.
    columns, threads = _turns(value_width * batch, second), 256 // min(4, _turns(queries, 3))
    summing = _turns(queries * keys, 2048) + _turns(keys * columns, threads * 4 * 8)
    return [("scores", first, scoring), ("attend", second, summing)]


def _triton_launches(sizes: Sizes) -> list[tuple[str, int, int]]:
    from benchmarks.machine_code import offline

    with offline.compiling_for("sm_90") as launches:
        _call("triton", sizes)()

    def trips(name: str, given: dict[str, Any]) -> int:
        if name == "score":
            return _turns(given["width"], given["UNITS"])
        if name == "weighted_sum":  # the scores say which values to read
            return 2 * _turns(min(given["split_keys"], given["keys"]), given["KEYS"])
        return 3 * _turns(given["splits"], given["SPLITS"])

    return [(x.name, x.grid[0], trips(x.name, x.arguments)) for x in launches]


def _scratch_traffic(sizes: Sizes) -> float:
    """Each float of scratch is written once and read once, over the inputs and outputs."""
    from benchmarks.machine_code import offline

    with offline.compiling_for("sm_90") as launches:
        _call("triton", sizes)()
    names = ("records", "scores", "partials", "statistics")
    scratch = {n: x.arguments[n].numel() for x in launches for n in names if n in x.arguments}
    batch, queries, keys, width, value_width = sizes
    return 2 * sum(scratch.values()) / (batch * (queries + keys) * (width + value_width))


def report(backend: str) -> list[str]:
    failures = []
    print(f"\ncalculated for {MULTIPROCESSORS} multiprocessors, in float32; nothing here was timed")
    rows: list[tuple] = [("workload", "launch", "blocks", "trips")]
    for workload in STEPS:
        launches_of = _cuda_launches if backend == "cuda" else _triton_launches
        for name, blocks, trips in launches_of(WORKLOADS[workload]):
            rows.append((workload, name, blocks, trips))
            if trips > MOST_TRIPS or (blocks < MULTIPROCESSORS and name not in JOINS):
                failures.append(
                    f"{backend}: {name} has {blocks} blocks, {trips} trips on {workload}"
                )
    print(table(rows, left=2))
    if backend == "triton":
        traffic = _scratch_traffic(WORKLOADS["train"])
        print(f"scratch traffic of train forward: {traffic:.2f} times its inputs and outputs")
        if traffic > MOST_SCRATCH:
            failures.append(f"triton: scratch traffic is {traffic:.2f} times the data")
    return failures


def report_host_time(backend: str) -> list[str]:
    if backend == "cuda":
        stubbed: Any = _rehearsing_cuda(listing=False)
    else:
        from benchmarks.machine_code import offline

        stubbed = offline.compiling_for("sm_90", listing=False)
    with stubbed:
        call = _call(backend, WORKLOADS["step"])
        call()
        taken = 1e6 * statistics.median(timeit.repeat(call, number=200, repeat=25)) / 200
    most = MOST_MICROSECONDS[backend]
    print(f"host time of a step, launches stubbed out: {taken:.1f} us, measured (limit: {most})")
    return [f"{backend}: a step takes the host {taken:.1f} us"] if taken > most else []
