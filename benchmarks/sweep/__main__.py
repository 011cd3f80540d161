"""Times every layer and function beside plain PyTorch, and prints the worst cases first."""

import argparse
import itertools
import statistics
import sys
import time
import warnings
from typing import NamedTuple

import torch

from attnfast.profiling.machine import device_name
from attnfast.support.tables import table
from benchmarks.sweep.drawing import MODES, PRECISIONS, Draw
from benchmarks.sweep.features import FEATURES

TURNS, TURN_SECONDS = 7, 0.004
# Among hundreds of short timings the lowest are the unlucky ones, so those are timed again.
TIMED_AGAIN_BELOW, TURNS_AGAIN = 1.1, 31
# The error of all results together, relative to their norm. It catches a wrong job, not rounding.
TOLERANCE, TOLERANCE_IN_FEW_BITS = 1e-3, 0.1
# The groups of features, and the mode whose loops are averaged or None for the worst case.
SUMMARY = {
    "Additive loops in inference, mean": (["additive"], "inference"),
    "Additive loops in training, mean": (["additive"], "training"),
    "Dot and general loops in inference, mean": (["dot"], "inference"),
    "Dot and general loops in training, mean": (["dot"], "training"),
    "Additive layers and functions, worst": (["additive"], None),
    "Luong's other scores and multi-head, worst": (["dot", "other"], None),
    "select, slices and heads that share keys, worst": (["rows"], None),
    "int8 over its float original, worst": (["int8"], None),
}


class Case(NamedTuple):
    feature: str
    loop: bool
    mode: str
    precision: str
    number: int


class Result(NamedTuple):
    gain: float
    seconds: float
    case: Case
    options: str


def cases(chosen, count):
    for name, feature in FEATURES.items():
        if not chosen or any(word in name for word in chosen):
            kinds = feature.loops, feature.modes, PRECISIONS, range(count)
            yield from (Case(name, *kind) for kind in itertools.product(*kinds))


def jobs_of(case, seed, device):
    """attnfast's job and its peers', with their backward passes in training; and the options."""
    draw = Draw(f"{seed} {case}", case.loop, case.mode, case.precision, device)
    forwards = FEATURES[case.feature].jobs(draw)
    if not draw.trains:
        return forwards, draw.options
    results = forwards[0]()
    # A masked position's log-probability is -inf, and no loss uses it.
    gradients = [torch.randn_like(x).masked_fill(x.isinf(), 0) for x in results]

    def with_backward(forward):
        results = forward()
        options = {"allow_unused": True, "retain_graph": FEATURES[case.feature].keeps_graph}
        return *results, *torch.autograd.grad(results, draw.leaves, gradients, **options)

    return [lambda x=x: with_backward(x) for x in forwards], draw.options


def error_of(jobs):
    def numbers(job):
        torch.manual_seed(0)  # for dropout
        parts = [x.detach().flatten().float() for x in job() if x is not None]
        return torch.cat(parts).nan_to_num(torch.nan, neginf=0)

    ours, *peers = map(numbers, jobs)
    return max(float((ours - x).norm() / x.norm()) for x in peers)


def median_seconds(jobs, turns, device):
    def timed(job, calls):
        start = time.perf_counter()
        for _ in range(calls):
            job()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / calls

    calls = [max(1, int(TURN_SECONDS / min(timed(job, 1) for _ in range(2)))) for job in jobs]
    rounds = [list(map(timed, jobs, calls)) for _ in range(turns)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def running(case, device):
    return torch.autocast(device.type, torch.bfloat16, case.precision == "autocast")


def check(case, jobs):
    is_exact = case.precision == "float32" and FEATURES[case.feature].group != "int8"
    if not (error := error_of(jobs)) < (TOLERANCE if is_exact else TOLERANCE_IN_FEW_BITS):
        raise AssertionError(f"{case} differs from its peer by {error:.2g}")


def measure(case, seed, device):
    with running(case, device), torch.set_grad_enabled(case.mode == "training"):
        jobs, options = jobs_of(case, seed, device)
        check(case, jobs)
        ours, *peers = median_seconds(jobs, TURNS, device)
        if min(peers) / ours < TIMED_AGAIN_BELOW:
            ours, *peers = median_seconds(jobs, TURNS_AGAIN, device)
    described = " ".join(f"{name}={x}" for name, x in options.items())
    return Result(min(peers) / ours, ours, case, described)


def report(results, shown):
    rows = [("Gain", "us", "Feature", "As", "Mode", "Precision", "Drawn")]
    for gain, seconds, case, options in sorted(results)[:shown]:
        form = "loop" if case.loop else "call"
        cells = f"{gain:.2f}", round(seconds * 1e6), case.feature, form, case.mode, case.precision
        rows.append((*cells, options))
    summary = [("Over plain PyTorch", "Cases", "Gain")]
    for title, (groups, mode) in SUMMARY.items():
        own = [x for x in results if FEATURES[x.case.feature].group in groups]
        gains = [x.gain for x in own if mode is None or (x.case.loop and x.case.mode == mode)]
        if gains:
            gain = min(gains) if mode is None else statistics.geometric_mean(gains)
            summary.append((title, len(gains), f"{gain:.2f}x"))
    return f"{table(rows, left=7)}\n\n{table(summary, left=3, markdown=True)}"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("features", nargs="*", help="parts of their names (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=2, help="for each kind of case (default: 2)")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--shown", type=int, default=25, help="of the worst cases (default: 25)")
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args(arguments)
    # The reference would be timed under the name of the kernels.
    warnings.filterwarnings("error", "attnfast is running its slow")
    torch.backends.cudnn.allow_tf32 = False
    chosen = [
        case
        for case in cases(options.features, options.draws)
        if case.mode in options.modes
        and (options.device.type == "cpu" or FEATURES[case.feature].group != "int8")
    ]
    if not chosen:
        parser.error(f"no feature has such a name; there are {', '.join(FEATURES)}")
    results = []
    for case in chosen:
        results.append(measure(case, options.seed, options.device))
        if sys.stderr.isatty():
            print(f"{len(results)} of {len(chosen)}", end="\r", file=sys.stderr)
    machine = f"{device_name(options.device)}, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}, seed {options.seed}\n")
    print(report(results, options.shown))


if __name__ == "__main__":
    main()
