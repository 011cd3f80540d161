import contextlib
import functools
import statistics

import pytest

from benchmarks import turns


class Machine:
    """A clock that only work moves, and that makes work take twice as long after `slow_from`."""

    def __init__(self, slow_from=float("inf")):
        self.now, self.slow_from, self.setting = 0.0, slow_from, None

    def work(self, seconds):
        assert self.setting == seconds
        self.now += seconds * (2 if self.now >= self.slow_from else 1)

    @contextlib.contextmanager
    def set_up_for(self, seconds):
        self.setting = seconds
        yield
        self.setting = None

    def race(self, *costs):
        times = [[] for _ in costs]
        entrants = [
            turns.Entrant(
                functools.partial(self.work, cost),
                cost,
                functools.partial(self.set_up_for, cost),
                mine.append,
            )
            for cost, mine in zip(costs, times, strict=True)
        ]
        turns.take_turns(entrants, lambda: self.now)
        return times


@pytest.mark.parametrize("share", [0.125, 0.5, 0.875])
def test_a_machine_that_slows_down_leaves_the_ratio_alone(share):
    fast, slow = Machine(slow_from=share * 2 * turns.SECONDS_EACH).race(0.001, 0.003)
    assert statistics.median(slow) / statistics.median(fast) == pytest.approx(3)


def test_a_slow_contender_gets_its_fewest_rounds_and_no_more():
    _, slow = Machine().race(0.001, 5.0)
    assert slow == pytest.approx([5.0] * turns.FEWEST_ROUNDS)
