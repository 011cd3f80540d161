"""The order of a profile's work. All totals come first, as a profiler may slow what follows it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import nn

from attnfast.core import events
from attnfast.profiling import machine
from attnfast.profiling.advice import advice_for
from attnfast.profiling.contender import Contender, time_in_turns
from attnfast.profiling.inspection import Inspection
from attnfast.profiling.parts import Trace
from attnfast.profiling.progress import Progress
from attnfast.profiling.report import Profile
from attnfast.profiling.results import MISMATCH, Row
from attnfast.profiling.snapshot import Snapshot
from attnfast.runtime.state import thread

# A trace takes up to 5 kB for each operator, with those that other operators call.
MOST_TRACED_OPERATORS = 500_000
_MOST_TRACES = 3
_profiling = threading.Lock()


class Entry(NamedTuple):
    """One length, with its contenders by the names of their columns."""

    length: int | None
    contenders: Mapping[str, Contender]
    tokens: int | None = None  # that a run makes
    # A block that holds what its runs need, so that other lengths can do without that memory.
    loaded: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext


def compare(entries: Sequence[Entry], settings: Mapping[str, object] | None = None) -> Profile:
    """`settings` are shown before the device's."""
    everyone = [x for entry in entries for x in entry.contenders.values()]
    device, dtype = everyone[0].device, _dtype_of(everyone[0].model)
    seen, advice, rates = [], list[str](), None
    with _alone(), Progress() as progress, machine.within_free_memory(device):
        snapshot = Snapshot([y for x in everyone for y in (x.model, x.run)], device)
        for contender in everyone:
            contender.before_each_run = snapshot.rewind

        def show(at: int, what: str) -> None:
            length = f", length {entries[at].length:,}" if entries[at].length is not None else ""
            progress.show(f"attnfast.profile [{at + 1}/{len(entries)}]{length}: {what}")

        with snapshot.restored_at_the_end():
            for at, entry in enumerate(entries):
                show(at, "warming up")
                with entry.loaded():
                    seen.append(_warm_up(entry, snapshot))
                    time_in_turns([*entry.contenders.values()], functools.partial(show, at))
                snapshot.restore()
            for at, entry in enumerate(entries):
                show(at, "tracing its parts")
                with entry.loaded():
                    eager, fused = _trace(entry, seen[at], snapshot)
                advice = advice_for(eager, fused, seen[at]) if eager or fused else advice
            with contextlib.suppress(RuntimeError, MemoryError):  # as on a full device
                rates = machine.rates_of(device, dtype)
    known = {"device": machine.device_name(device), "dtype": str(dtype).removeprefix("torch.")}
    others = {"threads": torch.get_num_threads(), "torch": str(torch.__version__)}
    rows = [
        Row(x.length, {k: y.timing for k, y in x.contenders.items()}, x.tokens) for x in entries
    ]
    return Profile(
        {**(settings or {}), **known, **others}, rates, rows, advice, device.type == "cuda"
    )


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    if events.is_profiling() or thread.trial or not _profiling.acquire(blocking=False):
        raise RuntimeError("attnfast.profile needs torch's profiler, which is in use already")
    try:
        yield
    finally:
        _profiling.release()


def _dtype_of(model: nn.Module) -> torch.dtype:
    return next((x.dtype for x in model.parameters() if x.is_floating_point()), torch.float32)


def _warm_up(entry: Entry, snapshot: Snapshot) -> Inspection:
    """Run each contender once. The eager one is watched meanwhile."""
    first = next(iter(entry.contenders.values()))
    seen = Inspection(first.model, first.device)
    for contender in [x for x in entry.contenders.values() if not x.timing.error]:
        with contender.noting_errors():
            contender.seconds(None if contender.is_fused else seen.watching())
        snapshot.restore()
    return seen


def _trace(entry: Entry, seen: Inspection, snapshot: Snapshot) -> list[Trace | None]:
    """Measure the parts. Returns the first eager and the first fused contender's trace."""
    contenders = [x for x in entry.contenders.values() if not x.timing.error]
    if seen.operators > MOST_TRACED_OPERATORS:
        for contender in contenders:
            contender.timing.error = (
                f"no parts, as about {seen.operators:,} operators are too many to trace: the most "
                f"is {MOST_TRACED_OPERATORS:,}, so take fewer sentences or steps"
            )
        return [None, None]
    traces = _matching_traces(contenders, seen.operators)
    for trace in traces:
        with trace.contender.noting_errors():
            trace.fill_in()
    snapshot.restore()
    whole = [x for x in traces if x.contender.timing.parts]
    return [next((x for x in whole if x.contender.is_fused == y), None) for y in (False, True)]


def _matching_traces(contenders: Sequence[Contender], operators: int) -> list[Trace]:
    """Trace each one again while its parts miss its total, as when the machine's load has changed.

    A CPU is timed again too, if tracing was faster or missed twice. The state of its heap alone can
    halve the time of a long run, and a first trace may have to grow that heap.
    """
    traces: dict[Contender, Trace] = {}

    def unmatched() -> list[Contender]:
        left = [x for x in contenders if not x.timing.error]
        return [x for x in left if x not in traces or traces[x].mismatch > MISMATCH]

    for attempt in range(_MOST_TRACES):
        were_faster = any(traces[x].sum_over_total < 1 for x in unmatched() if x in traces)
        is_last = attempt == _MOST_TRACES - 1 > 0
        if (were_faster or (is_last and unmatched())) and contenders[0].device.type == "cpu":
            time_in_turns([x for x in contenders if x in unmatched() or not x.is_long])
        for contender in unmatched():
            with contender.noting_errors():
                new = Trace(contender, operators, attempt)
                traces[contender] = min(new, traces.get(contender, new), key=lambda x: x.mismatch)
    return [trace for contender, trace in traces.items() if not contender.timing.error]
