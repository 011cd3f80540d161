"""What a block did, and what it has learnt about where trying pays."""

import collections
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import nn

HOISTED, FUSED, DEFERRED, ON_KERNELS, PASSED_OVER = _KINDS = (
    "hoisted",
    "fused",
    "deferred",
    "on kernels",
    "passed over",
)
_RETRY_EVERY = 32


class Report:
    """`str(report)` has a line for each thing that was done or passed over, and how often."""

    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, str, str]] = collections.Counter()

    def __str__(self) -> str:
        events = sorted(self._counts.items(), key=lambda event: _KINDS.index(event[0][0]))
        lines = [f"{kind}: {name}: {what} ({count:,}x)" for (kind, name, what), count in events]
        return "\n".join(lines) or "nothing was large enough to gain, so all ran as written"

    __repr__ = __str__


class Credit:
    """Allows a few tries in a row that come to nothing, and after those one now and then."""

    def __init__(self) -> None:
        self.left = 3

    def allows(self) -> bool:
        self.left -= 1
        return self.left >= 0 or self.left % _RETRY_EVERY == 0

    def renew(self) -> None:
        self.left = 8

    def top_up(self, tries: int = 3) -> None:
        self.left = max(self.left, tries)

    def withdraw(self) -> None:
        self.left = min(self.left, 0)


@dataclass
class Habits:
    """What trying has come to at one module, in all blocks so far. No result depends on it."""

    marking: Credit = field(default_factory=Credit)
    summing: Credit = field(default_factory=Credit)
    hoisting: Credit = field(default_factory=Credit)
    glimpsing: Credit = field(default_factory=Credit)
    meets_keys_again: bool = False
    largest_input: int = 0
    # Of the scores (False) and the weighted sum (True): see `Pending.is_trusted`.
    trusted: set[bool] = field(default_factory=set)
    on_trial: dict[bool, list[Any]] = field(default_factory=dict)
    # For so many calls on inputs of this shape, it is not even looked at.
    rests: int = 0
    rests_on: Any = None
    longest_rest: int = _RETRY_EVERY // 2

    def rest(self, shape: Any) -> None:
        """After a call at which nothing was gained or tried."""
        self.longest_rest = min(2 * self.longest_rest, 8 * _RETRY_EVERY)
        self.rests, self.rests_on = self.longest_rest, shape
        # Waking up is itself the retry.
        self.marking.top_up(1)
        self.glimpsing.top_up(1)


_habits: dict[int, Habits] = {}


def habits_of(module: nn.Module) -> Habits:
    """By its id, since a module may define equality and have no hash."""
    if id(module) not in _habits:
        _habits[id(module)] = Habits()
        weakref.finalize(module, _habits.pop, id(module), None)
    return _habits[id(module)]


class Site:
    """One module in one block."""

    def __init__(self, module: nn.Module, name: str, reports: list[Report]) -> None:
        self.module, self.name, self.reports = module, name, reports
        self.habits = habits_of(module)
        self.last_input: Any = None  # a glimpse of it
        self.is_busy = False  # something was done or tried in its current call

    def note(self, kind: str, what: str) -> None:
        self.is_busy = True
        for report in self.reports:
            report._counts[kind, self.name, what] += 1
