"""Times the operations of a loaded decoder, for its caller or for torch's profiler."""

import collections
import contextlib
import functools
import importlib
import sys
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from attnfast.program.ir import Operation
from attnfast.program.loop_plan import LoopPlan
from attnfast.program.observer import Observer


class _Stopwatch:
    """The event of each operation in turn."""

    def __init__(self) -> None:
        self.milliseconds: dict[str, float] = collections.defaultdict(float)

    def __call__(self, operation: Operation) -> "_Stopwatch":
        self._label = operation.label()
        return self

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        elapsed = time.perf_counter() - self._start
        self.milliseconds[self._label] += 1000 * elapsed


_running: ContextVar[_Stopwatch | None] = ContextVar("stopwatch", default=None)
_UNOBSERVED = contextlib.nullcontext()


def time_by_operation(search: Callable[[], object]) -> dict[str, float]:
    for _ in range(2):  # the first may have a plan or a table to make
        token, start = _running.set(stopwatch := _Stopwatch()), time.perf_counter()
        try:
            search()
        finally:
            _running.reset(token)
    parts = stopwatch.milliseconds
    parts["Python"] = 1000 * (time.perf_counter() - start) - sum(parts.values())
    return dict(sorted(parts.items(), key=lambda part: -part[1]))


def observer_of(
    loop: Any, plan: LoopPlan, search: Any, values: Mapping[str, Any]
) -> contextlib.AbstractContextManager[Observer | None]:
    """A block that gives a native loop's observer, or None if nothing times it."""
    if stopwatch := _running.get():
        return Observer(plan.stages, stopwatch)
    if "torch.profiler" not in sys.modules or not (events := _events()).is_profiling():
        return _UNOBSERVED
    events.current.note_memory(loop.own_bytes())
    sizes = plan.sizes_in(search, values)
    return Observer(plan.stages, functools.partial(events.current.operation, sizes=sizes))


@functools.cache
def _events() -> Any:
    """It imports torch, which a loaded decoder never does first."""
    return importlib.import_module("attnfast.core.events")
