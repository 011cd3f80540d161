"""Gives each moment of a traced run to one part, so that the parts add up to the run.

While a GPU is busy, the moment belongs to the part that launched its work. Any other belongs to
what the host is doing: an operator, a module's own code, or the Python between operators.
"""

import bisect
import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.autograd import DeviceType

from attnfast.core import events
from attnfast.profiling import names
from attnfast.profiling.names import BACKWARD, PYTHON
from attnfast.profiling.recorder import Kind, Label

RUN = "attnfast run"  # the event around one run, with its last wait for the device
# What a module's call spends between operators beyond this is the module's own doing.
_MOST_PYTHON_NS = 100_000
# Recording one of our events, or a call of CUDA, takes about as long as this many operators do.
_COST_OF_OUR_EVENT, _COST_WITHIN_OUR_EVENT, _COST_OF_A_CUDA_CALL = 8, 2, 16
_NODE, _OF_CUDA = "autograd::engine::evaluate_function: ", ("cuda", "cuLaunch", "hip")
_STAGES = {events.SEARCH: names.SEARCH, events.STEP: names.STEP}


def timelines_in(profiler: Any, labels: Mapping[str, Label]) -> list["Timeline"]:
    """One for each `RUN` that torch's profiler has recorded. It takes the trace from that."""
    recorded = sorted(profiler.profiler.kineto_results.events(), key=lambda x: x.start_ns())
    profiler.profiler = None  # which is in a cycle, and would hold gigabytes until a collection
    host = [x for x in recorded if x.device_type() == DeviceType.CPU]
    device = [x for x in recorded if x.device_type() != DeviceType.CPU]
    device = [x for x in device if not x.is_user_annotation()]
    timelines = []
    for at, run in enumerate(host):
        if run.name() == RUN:
            last = bisect.bisect_left(host, run.end_ns(), key=lambda x: x.start_ns())
            timelines.append(Timeline(run, host[at + 1 : last], device, labels))
    return timelines


@dataclass(slots=True)
class _Open:
    """An event that has begun."""

    part: str
    start: int
    end: int
    is_backward: bool = False
    is_in_graph: bool = False
    is_in_module: bool = False
    is_operator: bool = False  # then all of its time is its part's, and none is Python's
    is_call: bool = False  # of a module or a method
    compiled: int = 0  # of its time
    pauses: int = 0  # its time outside operators and other events
    cost: int = 0  # of recording the events that begin in those
    owns_pauses: bool = False  # not if it is served, since they are then attnfast's


class Timeline:
    """One run, with the nanoseconds of each part."""

    def __init__(
        self, run: Any, host: Sequence[Any], device: Sequence[Any], labels: Mapping[str, Label]
    ) -> None:
        self.host: collections.Counter[str] = collections.Counter()
        self.device: collections.Counter[str] = collections.Counter()
        self.in_graphs: collections.Counter[str] = collections.Counter()  # of `device`
        # Of each module or method with its callees, less the compiled steps among those.
        self.as_written: collections.Counter[str] = collections.Counter()
        self.calls: collections.Counter[str] = collections.Counter()
        self.callers: dict[str, set[str]] = collections.defaultdict(set)  # direct or not
        self.costs: collections.Counter[str] = collections.Counter()  # of recording, in operators
        self.events: list[tuple[Any, str]] = []  # the host's, each with its part
        self.launches = self.waits = self.idle_after_waits = 0
        self.duration, self._labels = run.duration_ns(), labels
        self._busy = _BusyTimes(device)
        self._launched_by: dict[int, _Open] = {}
        self._made_by: dict[int, str] = {}  # the part of each autograd node, by its number
        self._now, self._end = run.start_ns(), run.end_ns()
        self._open = [_Open(PYTHON, self._now, self._end)]
        for event in host:
            self._enter(event)
        self._leave_until(self._end)
        self.waits = max(self.waits - 1, 0)  # the last is the profile's own
        for event, nanoseconds in zip(device, self._busy.own_times, strict=True):
            if (launcher := self._launched_by.get(event.correlation_id())) is not None:
                self.device[launcher.part] += nanoseconds
                self.in_graphs[launcher.part] += nanoseconds * launcher.is_in_graph

    def _enter(self, event: Any) -> None:
        start, name = event.start_ns(), event.name()
        self._leave_until(start)
        own = outer = self._open[-1]
        if outer.is_operator and name.startswith("aten::"):  # most are, and change nothing
            self.costs[outer.part] += 1
        elif name != "[memory]":
            self._spend_until(start)
            # A GPU's backward pass has a thread of its own, for which the caller waits.
            own = _Open(outer.part, start, min(event.end_ns(), outer.end))
            own.is_backward, own.is_in_graph = outer.is_backward, outer.is_in_graph
            own.is_in_module = outer.is_in_module
            self._describe(own, outer, event, name)
            self._open.append(own)
        # A checkpoint makes nodes in the backward pass. A node's own event has its maker's thread.
        if (number := event.sequence_nr()) >= 0 and not (own.is_backward and event.fwd_thread_id()):
            self._made_by[number] = own.part.removesuffix(BACKWARD)
        self.events.append((event, own.part))

    def _describe(self, own: _Open, outer: _Open, event: Any, name: str) -> None:
        """Say how an event differs from the one around it."""
        kind = self._labels[name].kind if name in self._labels else None
        outer.cost += _COST_OF_OUR_EVENT if kind or name.startswith("attnfast ") else 1
        if kind is Kind.MODULE or name in _STAGES:
            own.part, own.is_call = _STAGES.get(name, name) + BACKWARD * own.is_backward, True
            own.is_in_module, own.owns_pauses = kind is Kind.MODULE, name != events.SEARCH
            return
        if event.is_user_annotation():
            own.part = name if outer.part == PYTHON else outer.part
            own.is_operator, own.owns_pauses = outer.is_operator, own.part != PYTHON
            return
        own.is_operator = True
        if kind is Kind.OPERATION or (kind and not (outer.is_in_module or outer.is_backward)):
            own.part, own.is_in_module = name + BACKWARD * own.is_backward, True
            self.calls[own.part] += 1
            self.costs[own.part] += _COST_WITHIN_OUR_EVENT
            if kind is Kind.OPERATION:
                outer.owns_pauses, own.compiled = False, own.end - own.start
        elif name == events.GRAPH:
            own.part, own.is_in_graph, own.is_in_module = names.GRAPHS, True, False
            outer.owns_pauses = False
        elif name.startswith(_NODE):
            own.part, own.is_backward = self._part_of_node(event, name), True
        elif name.startswith(_OF_CUDA):
            self._note_call_of_cuda(own, event, name)
        elif outer.part == PYTHON:
            own.part = f"{name.removeprefix('aten::')} {names.IN_NO_MODULE}"

    def _part_of_node(self, event: Any, name: str) -> str:
        if name.endswith("AccumulateGrad"):
            return names.GRADIENTS
        made_by = self._made_by.get(event.sequence_nr())
        return made_by + BACKWARD if made_by else f"{name.removeprefix(_NODE)} {names.IN_NO_MODULE}"

    def _note_call_of_cuda(self, own: _Open, event: Any, name: str) -> None:
        self.costs[own.part] += _COST_OF_A_CUDA_CALL
        self._launched_by[event.correlation_id()] = own
        self.launches += any(x in name for x in ("Launch", "Memcpy", "Memset"))
        if "Synchronize" in name:
            self.waits += 1
            self.idle_after_waits += min(self._busy.next_start(own.end), self._end) - own.end

    def _leave_until(self, moment: int) -> None:
        while self._open and self._open[-1].end <= moment:
            self._spend_until(self._open[-1].end)
            own = self._open.pop()
            self._share_out_pauses(own)
            if own.is_call:
                self.calls[own.part] += 1
                self.callers[own.part].update([x.part for x in self._open if x.is_call])
                self.as_written[own.part] += own.end - own.start - own.compiled
            if self._open:
                self._open[-1].compiled += own.compiled

    def _spend_until(self, moment: int) -> None:
        idle = moment - self._now - (self._busy.until(moment) - self._busy.until(self._now))
        self._now, own = moment, self._open[-1]
        if own.is_operator:
            self.host[own.part] += idle
        else:
            own.pauses += idle

    def _share_out_pauses(self, own: _Open) -> None:
        beyond = max(own.pauses - _MOST_PYTHON_NS, 0) * own.owns_pauses
        cost = own.cost if own.is_operator else own.cost * beyond // max(own.pauses, 1)
        self.host[own.part] += beyond
        self.host[PYTHON] += own.pauses - beyond
        self.costs[own.part] += cost
        self.costs[PYTHON] += own.cost - cost


class _BusyTimes:
    """When a device is busy. Where its streams overlap, the earlier work gets the time."""

    def __init__(self, work: Sequence[Any]) -> None:
        self._starts, self.own_times, end = list[int](), list[int](), 0
        for event in work:
            self._starts.append(start := max(event.start_ns(), end))
            end = max(event.end_ns(), start)
            self.own_times.append(end - start)
        self._totals = [0, *itertools.accumulate(self.own_times)]

    def until(self, moment: int) -> int:
        if not (begun := bisect.bisect(self._starts, moment)):
            return 0
        last = min(moment - self._starts[begun - 1], self.own_times[begun - 1])
        return self._totals[begun - 1] + last

    def next_start(self, moment: int) -> Any:
        at = bisect.bisect_left(self._starts, moment)
        return self._starts[at] if at < len(self._starts) else math.inf
