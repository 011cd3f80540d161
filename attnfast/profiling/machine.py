"""What the device is, what it can do, and how much memory is left on it."""

import contextlib
import functools
import os
import platform
import re
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from attnfast.core import products

_READ_BYTES = 1 << 28  # more than most caches hold
_ROWS, _WIDTH = 256, 1024  # of the product on a CPU. A GPU gets 16 and 4 times these
_usual_limits: list[tuple[int, int]] = []


class Rates(NamedTuple):
    bytes_per_second: float
    multiply_adds_per_second: float


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.processor() or platform.machine()


def wait_for(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def rates_of(device: torch.device, dtype: torch.dtype) -> Rates:
    return _rates(device, dtype, torch.get_num_threads())


@functools.cache
@torch.no_grad()
def _rates(device: torch.device, dtype: torch.dtype, _threads: int) -> Rates:
    """From a sum over a large tensor, and from the faster of torch's product and attnfast's."""
    data = torch.ones(_READ_BYTES // 4, dtype=torch.float32, device=device)
    reading = _READ_BYTES / _least_seconds(data.sum, device)
    del data
    count, width = (_ROWS, _WIDTH) if device.type == "cpu" else (16 * _ROWS, 4 * _WIDTH)
    rows, weight = (torch.ones(x, width, dtype=dtype, device=device) for x in (count, width))
    functions = torch.nn.functional.linear, products.linear
    seconds = min([_least_seconds(functools.partial(x, rows, weight), device) for x in functions])
    return Rates(reading, count * width * width / seconds)


def _least_seconds(work: Callable[[], object], device: torch.device) -> float:
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        work()
        wait_for(device)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _bytes_in(file: str, field: str) -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+) kB", Path("/proc", file).read_text()):
            return 1024 * int(found[1])
    return None


def free_bytes(device: torch.device) -> float:
    """What may still be allocated, on a device whose allocator would not say that it is full."""
    limits = [float("inf")]
    if device.type == "cpu":
        limits.append(_bytes_in("meminfo", "MemAvailable") or limits[0])
        for container in ("memory.max", "memory/memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                allowed = int(Path("/sys/fs/cgroup", container).read_text())
                limits.append(allowed - (_bytes_in("self/status", "RssAnon") or 0))
    return min(limits)


@contextlib.contextmanager
def within_free_memory(device: torch.device) -> Iterator[None]:
    """Make an allocation beyond the free memory fail. Linux would grant it, and then kill us."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = (_bytes_in("self/status", "VmData") or float("inf")) + free_bytes(device)
    if limit < (float("inf") if before[0] == resource.RLIM_INFINITY else before[0]):
        resource.setrlimit(resource.RLIMIT_DATA, (int(limit), before[1]))
    _usual_limits.append(before)
    try:
        yield
    finally:
        _lift_the_limit()


def _lift_the_limit() -> None:
    while _usual_limits:
        resource.setrlimit(resource.RLIMIT_DATA, _usual_limits.pop())


os.register_at_fork(after_in_child=_lift_the_limit)  # a data loader's workers may last
