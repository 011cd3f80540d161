"""Times the kernels on a GPU, where the host's time and the L2 cache would otherwise hide them.

`headline` sets the default backend beside its peers and its limits. `splits` tries each backend at
several split sizes, which settles `backends.PREFERENCE` and the launchers' constants.
"""

import argparse
import contextlib
import functools
import json
import math
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch

import attnfast
from attnfast import backends
from attnfast.support.saving import write_file
from benchmarks import contenders
from benchmarks.test_many_queries import runner
from benchmarks.workloads import WORKLOADS, Sizes, make_inputs

MOST_QUERIES_OF_A_STEP = 16  # such a call is bound by reading its keys and values
# A workload, its dtype, and whether it has a backward.
HEADLINE = [
    ("step", torch.float32, False),
    ("one long sentence", torch.float32, False),
    ("beam", torch.float32, False),
    ("train", torch.float32, False),
    ("train", torch.float32, True),
    ("step", torch.bfloat16, False),
    ("long", torch.float32, False),
    ("long", torch.float32, True),
]
SPLITS = [*HEADLINE, *[(name, torch.float32, False) for name in ("recurrent", "tiny")]]
SPLITS += [("train", torch.bfloat16, True)]
COMPILED = ("compile-sigmoid", "reduce-overhead")  # the mock cannot run Inductor's kernels
PEERS = ("eager", *COMPILED, "sdpa")
BLOCKS_PER_MULTIPROCESSOR = (1, 2, 4, 8)
_MOST_COPIES, _REPEATS = 32, 15


def rotating_inputs(sizes, device, dtype, backward, most):
    """Enough copies that each has left L2 when its turn comes again, unless it is tiny."""
    first = make_inputs(sizes, device, dtype, requires_grad=backward)
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    count = min(most, 1 + math.ceil(2 * cache / sum(x.nbytes for x in first)))
    return [[x.detach().clone().requires_grad_(backward) for x in first] for _ in range(count)]


def calls_of(contender, copies):
    """A function for each copy of the inputs. Each returns a list of tensors."""
    query = copies[0][0]
    is_step = query.shape[1] <= MOST_QUERIES_OF_A_STEP and not query.requires_grad
    if contender.startswith("fused") and is_step:
        steps = [contenders.stepper(contender)(*inputs[1:]) for inputs in copies]
        return [lambda f=f, x=x: [f(x[0])] for f, x in zip(steps, copies, strict=True)]
    if contender != "reduce-overhead":
        function = contenders.attention(contender)
        return [runner(function, inputs) for inputs in copies]
    compiled = torch.compile(contenders.through_sigmoid, dynamic=False, mode=contender)
    for inputs in copies:
        for tensor in inputs[1:]:  # or each replay would first copy the keys and values
            torch._dynamo.mark_static_address(tensor, guard=False)

    def function(*inputs):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs)

    return [runner(function, inputs) for inputs in copies]


def _device_clock(device):
    """Start timing on the device. The function that it returns gives the milliseconds since."""
    if device.type != "cuda":
        began = time.perf_counter()
        return lambda: 1e3 * (time.perf_counter() - began)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(torch.cuda.current_stream(device))

    def elapsed():
        end.record(torch.cuda.current_stream(device))
        end.synchronize()
        return start.elapsed_time(end)

    return elapsed


def microseconds(calls, device, replays, repeats=_REPEATS):
    """Per call: as called from Python, the host's part of that, and replayed as a graph."""

    def run_all():
        for call in calls:
            call()

    def timed(run):
        on_device, on_host = [], []
        for _ in range(repeats):
            elapsed, began = _device_clock(device), time.perf_counter()
            run()
            on_host.append(1e3 * (time.perf_counter() - began))
            on_device.append(elapsed())
        return [1e3 * statistics.median(times) / len(calls) for times in (on_device, on_host)]

    for _ in range(min(3, repeats)):
        run_all()
    times = dict(zip(("called", "host"), timed(run_all), strict=True))
    if replays:
        rounds = math.ceil(2 * repeats / len(calls))  # or the graph's own launch would count
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(rounds):
                run_all()
        graph.replay()  # the first uploads it
        times["replayed"] = timed(graph.replay)[0] / rounds
    return times


def copy_rate(device, floats):
    """Gigabytes a second, read and written."""
    source, target = torch.randn(2, floats, device=device)
    taken = microseconds([lambda: target.copy_(source)] * 4, device, True)
    # A graph's copy is not the driver's fastest.
    return 2 * source.nbytes / min(taken["called"], taken["replayed"]) / 1e3


@contextlib.contextmanager
def split_into(name, blocks):
    backend = backends.load(name)
    with (
        attnfast.use_backend(name),
        mock.patch.object(backend, "blocks_per_multiprocessor", blocks, create=True),
    ):
        yield


def entrants(kind, brief):
    """(label, contender, setting)"""
    if kind == "headline":
        peers = [x for x in PEERS if not (brief and x in COMPILED)]
        return [(name, name, contextlib.nullcontext) for name in ("fused", *peers)]
    return [
        (f"{name}, {blocks} a multiprocessor", "fused", functools.partial(split_into, name, blocks))
        for name in backends.PREFERENCE["cuda"]
        for blocks in BLOCKS_PER_MULTIPROCESSOR
    ]


def measure(contender, copies, device, rate, repeats):
    calls = calls_of(contender, copies)
    if contender not in contenders.UNCHECKED:
        exact = [x.detach().float().requires_grad_(x.requires_grad) for x in copies[0]]
        contenders.check(calls[0](), runner(contenders.eager, exact)())
    row = microseconds(calls, device, contender != "reduce-overhead", repeats)
    read = sum(x.nbytes for x in copies[0])
    return row | {"share of copy rate": read / row.get("replayed", row["called"]) / 1e3 / rate}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["headline", "splits"])
    parser.add_argument("results", type=Path, help="the JSON file, written after each timing")
    parser.add_argument(
        "--brief", action="store_true", help="tiny sizes and one round, to rehearse"
    )
    options = parser.parse_args(arguments)
    device, brief, rows = torch.device("cuda"), options.brief, []
    workloads = HEADLINE if options.kind == "headline" else SPLITS
    rate = copy_rate(device, 1 << (10 if brief else 27))
    results = {"card": torch.cuda.get_device_name(device), "torch": torch.__version__}
    results |= {"copy GB/s": rate, "microseconds": rows}
    for name, dtype, backward in (workloads[0], workloads[4]) if brief else workloads:
        sizes = Sizes(*[min(x, 2) for x in WORKLOADS[name]]) if brief else WORKLOADS[name]
        copies = rotating_inputs(sizes, device, dtype, backward, 1 if brief else _MOST_COPIES)
        workload = f"{name}, {str(dtype).removeprefix('torch.')}{', with backward' * backward}"
        for label, contender, setting in entrants(options.kind, brief):
            try:
                with setting():
                    row = measure(contender, copies, device, rate, 1 if brief else _REPEATS)
            except Exception as error:  # the others' timings are still worth having
                row = {"error": repr(error)}
            rows.append({"workload": workload, "contender": label, **row})
            write_file(options.results, json.dumps(results, indent=1).encode())
            shown = [f"{key} {x:.3g}" if isinstance(x, float) else x for key, x in row.items()]
            print(f"{workload:32}{label:28}", *shown, sep="  ", flush=True)
        torch.compiler.reset()
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
