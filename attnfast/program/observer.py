"""Gives each operation an event of its own, in code that runs many of them in one call."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from attnfast.program.ir import Operation
from attnfast.program.kernel_calls import calls_for

Stages = Sequence[Sequence[Operation]]  # for each list of calls, the operation behind each call
NewEvent = Callable[[Operation], AbstractContextManager[object]]


def behind_each_call(operations: Sequence[Operation]) -> list[Operation]:
    """Each operation, once for each call that csrc/cpu/program/program.cpp makes for it."""
    return [x for x in operations for y in calls_for(x) or () if y.kernel != "linear_with_next"]


class Observer:
    """The code calls it before each of its calls. The last event ends with the `with` block."""

    def __init__(self, stages: Stages, new_event: NewEvent) -> None:
        self._stages, self._new_event = stages, new_event
        self._event: AbstractContextManager[object] | None = None

    def __call__(self, stage: int, place: int) -> None:
        operations = self._stages[stage]
        if place == 0 or operations[place] is not operations[place - 1]:
            self.__exit__()
            event = self._new_event(operations[place])
            event.__enter__()
            self._event = event

    def __enter__(self) -> "Observer":
        return self

    def __exit__(self, *_: object) -> None:
        event, self._event = self._event, None
        if event is not None:
            event.__exit__(None, None, None)
