"""Times a workload's contenders in turns, so that a machine whose speed drifts slows them alike."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

SECONDS_EACH = 0.7
TURNS = 8
FEWEST_ROUNDS = 2


@dataclass
class Entrant:
    run_round: Callable[[], object]
    round_seconds: float  # roughly
    setting: Callable[[], AbstractContextManager]  # what its rounds run under
    record: Callable[[float], None]
    passes: int = 1  # through all the turns: more where a few percent matter


def take_turns(entrants, clock=time.perf_counter):
    spent = [0.0] * len(entrants)
    for turn in range(1, TURNS + 1):
        for at, entrant in enumerate(entrants):
            # One whose round outlasts a turn sits some turns out.
            due = max(SECONDS_EACH, FEWEST_ROUNDS * entrant.round_seconds) * turn / TURNS
            with entrant.setting():
                if entrant.round_seconds < SECONDS_EACH / TURNS:
                    entrant.run_round()  # the one before it has had the caches
                while spent[at] + entrant.round_seconds / 2 < due:
                    start = clock()
                    entrant.run_round()
                    seconds = clock() - start
                    spent[at] += seconds
                    entrant.record(seconds)
