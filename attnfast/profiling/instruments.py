"""Clocks, named ranges, and measures of memory and of the machine."""

import os
import platform
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

Moment = float | torch.cuda.Event

_READ_BYTES = 1 << 28  # more than any cache holds


def now(device: torch.device) -> Moment:
    """On CUDA, the moment at which the stream gets here, which costs no synchronisation."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def milliseconds(start: Moment, end: Moment) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return 1000 * (end - start)
    assert isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event)
    end.synchronize()
    return float(start.elapsed_time(end))


class Ranges:
    """Times named stretches of code, which also show in profiler traces and as NVTX ranges."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._open: list[str] = []
        self._closed: list[tuple[str, str | None, Moment, Moment]] = []

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        outer = self._open[-1] if self._open else None
        self._open.append(name)
        nvtx = torch.cuda.nvtx.range(name) if self.device.type == "cuda" else nullcontext()
        with torch.profiler.record_function(name), nvtx:
            start = now(self.device)
            yield
            self._closed.append((self._open.pop(), outer, start, now(self.device)))

    def totals(self) -> dict[str, float]:
        """The milliseconds under each name, less those of the ranges inside it."""
        totals: dict[str, float] = defaultdict(float)
        for name, outer, start, end in self._closed:
            elapsed = milliseconds(start, end)
            totals[name] += elapsed
            if outer is not None:
                totals[outer] -= elapsed
        return dict(totals)


def profiler(device: torch.device, memory: bool = False) -> torch.profiler.profile:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it logs each start and stop otherwise
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # there is only one cycle
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    return torch.profiler.profile(activities=activities, profile_memory=memory)


def busy_totals(events: Iterable[Any], names: Collection[str], kind: str) -> dict[str, float]:
    """As `Ranges.totals`, from a profiler's events: the time that the "device" or "cpu" was busy.

    A GPU waits between launches, and a range's start and end would count those gaps too.
    """
    totals = dict.fromkeys(names, 0.0)
    for event in events:
        if event.name in names and event.device_type == torch.autograd.DeviceType.CPU:
            elapsed, outer = getattr(event, f"{kind}_time_total") / 1000, event.cpu_parent
            while outer is not None and outer.name not in names:
                outer = outer.cpu_parent
            totals[event.name] += elapsed
            if outer is not None:
                totals[outer.name] -= elapsed
    return totals


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that torch holds at once during `work`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profiler(device, memory=True) as recording:
        work()
    assert recording.profiler is not None and recording.profiler.kineto_results is not None
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(accumulate((event.nbytes() for event in events), initial=0)))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.processor() or platform.machine()


def free_bytes(device: torch.device) -> float:
    """What may still be allocated. Linux kills a process that takes more, and raises no error."""
    if device.type == "cuda":
        return float("inf")  # its allocator does raise an error
    limits = [float("inf")]
    with suppress(OSError):
        if available := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            limits.append(1024 * int(available[1]))
    for container in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", container).read_text()))
    return min(limits)


def read_rate(device: torch.device) -> float:
    """The gigabytes a second at which the device sums a tensor that fits in no cache."""
    data, times = torch.ones(_READ_BYTES // 4, device=device), []
    for _ in range(5):
        start = now(device)
        data.sum()
        times.append(milliseconds(start, now(device)))
    return _READ_BYTES / min(times) / 1e6
