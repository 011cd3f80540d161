"""Traces a run that has been timed, for its time by part, its work and its peak of memory."""

import collections
import itertools
import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from attnfast.profiling import names, work
from attnfast.profiling.contender import Contender
from attnfast.profiling.recorder import Recorder, torch_profiler
from attnfast.profiling.results import DeviceUse
from attnfast.profiling.timeline import RUN, Timeline, timelines_in
from attnfast.support.collector import no_collection

_TRACED_MS, _MOST_TRACED_RUNS = 100, 9
_OPERATORS = 150_000  # of all traced runs, unless one has more
# What a traced run took beyond this for each of its operators is noise, and not the recording.
_MOST_NS_TO_RECORD, _MOST_SHARE_TO_RECORD = 1000, 0.8


class Trace:
    """Warm runs under torch's profiler: those whose times are nearest the contender's total."""

    def __init__(self, contender: Contender, operators: int, attempt: int = 0) -> None:
        """`operators` is about how many one run calls. A further attempt takes more runs."""
        self.contender, recorder = contender, Recorder(contender.model)
        count = min(max(int(_TRACED_MS / self._total), 3 + 3 * attempt), _MOST_TRACED_RUNS)
        count = 1 if contender.is_long else min(count, _OPERATORS // (operators + 1) or 1)
        if contender.is_fused or not contender.is_long:
            contender.seconds()  # other runs have had their turns since
        with recorder.installed(), no_collection(), torch_profiler(contender.device) as profiler:
            are_warm = [contender.seconds(recorder.stage(RUN)) is not None and count == 1]
            while sum(are_warm) < count:
                are_warm.append(contender.seconds(recorder.stage(RUN)) is not None)
        self.labels = recorder.labels
        runs = itertools.compress(timelines_in(profiler, self.labels), are_warm)
        # Page faults alone make one run a third longer than the next.
        nearest = sorted(runs, key=lambda x: abs(x.duration - 1e6 * self._total))
        self._runs, self.typical = nearest[: 1 if attempt else (count + 2) // 3], nearest[0]
        for run in self._runs:
            run.events.clear()  # which frees the profiler's

    @property
    def _total(self) -> float:
        return self.contender.timing.ms or 0

    @property
    def sum_over_total(self) -> float:
        """How the parts as measured compare with the contender's time without a profiler."""
        return sum([sum(x.values()) for x in self._measured()]) / self._total

    @property
    def mismatch(self) -> float:
        return abs(self.sum_over_total - 1)

    def as_ms_of_the_total(self, nanoseconds: float) -> float:
        return nanoseconds * self._total / self.typical.duration

    def fill_in(self) -> None:
        """Give the contender's timing all that it lacks. The parts are scaled to its total."""
        timing, (host, device) = self.contender.timing, self._measured()
        device = _with_graphs_opened(device, _count_work(self.contender).in_graphs)
        busy = min(sum(device.values()), self._total)
        parts: Any = collections.Counter({names.PYTHON: 0.0} | _scaled(device, busy))
        parts.update(_scaled(host, self._total - busy))
        timing.parts = {name: ms for name, ms in parts.most_common() if ms or name == names.PYTHON}
        timing.work = {name: x for name, x in timing.work.items() if name in parts and any(x)}
        timing.traced_ms = self.typical.duration / 1e6
        timing.unscaled_ms = self.sum_over_total * self._total
        if self.typical.launches:
            timing.device = DeviceUse(busy, self.typical.launches, self.typical.waits)

    def _measured(self) -> list[dict[str, float]]:
        """The median milliseconds of each part: on the host, and on the device."""
        host = [_without_recording(x, 1e6 * self._total) for x in self._runs]
        return [_medians(host), _medians([x.device for x in self._runs])]


def _medians(runs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    parts = dict.fromkeys(itertools.chain(*runs))
    return {x: statistics.median([run.get(x, 0) for run in runs]) / 1e6 for x in parts}


def _count_work(contender: Contender) -> Timeline:
    """Trace one more run with its shapes, which is too slow to be timed."""
    device, recorder = contender.device, Recorder(contender.model, counts_work=True)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    older = [torch.empty(1, device="cpu")]
    with (
        recorder.installed(),
        no_collection(),
        torch_profiler(device, with_shapes=True) as profiler,
    ):
        _free_quietly(older)
        contender.seconds(recorder.stage(RUN))
    (timeline,) = timelines_in(profiler, recorder.labels)
    contender.timing.work = work.by_part(timeline.events)
    if device.type in ("cpu", "cuda"):
        is_cuda = device.type == "cuda"
        peak = torch.cuda.max_memory_allocated(device) - before if is_cuda else _peak_in(timeline)
        contender.timing.peak_bytes = peak + recorder.hidden_bytes
    return timeline


def _free_quietly(older: list[torch.Tensor]) -> None:
    """Use up the line that torch logs when a tensor from before its profiler is freed.

    It logs one for every thousand, and nearly any run frees some, such as its last gradients.
    """
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            older.clear()
        finally:
            os.dup2(stderr.fileno(), 2)


def _peak_in(timeline: Timeline) -> int:
    changes = [event.nbytes() for event, _ in timeline.events if event.name() == "[memory]"]
    return max(itertools.accumulate(changes, initial=0))


def _without_recording(timeline: Timeline, untraced_ns: float) -> dict[str, float]:
    """Take what tracing has added to the run from the parts, by their numbers of events."""
    each = (timeline.duration - untraced_ns) / max(timeline.costs.total(), 1)
    each = min(max(each, 0), _MOST_NS_TO_RECORD)
    host, costs = timeline.host, timeline.costs
    return {
        name: x - min(each * costs[name], _MOST_SHARE_TO_RECORD * x) for name, x in host.items()
    }


def _with_graphs_opened(device: dict[str, float], in_graphs: Mapping[str, Any]) -> dict[str, float]:
    """Share out the time of the CUDA graphs as their work took it when it ran without them."""
    if not any(in_graphs.values()):
        return device
    opened = collections.Counter(device)
    opened.update(_scaled(in_graphs, opened.pop(names.GRAPHS, 0)))
    return dict(opened)


def _scaled(parts: Mapping[str, float], total: float) -> dict[str, float]:
    own = sum(parts.values())
    return {name: x * total / own for name, x in parts.items()} if own else {}
