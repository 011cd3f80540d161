"""What a profile has measured, and how that grows with the length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from attnfast.profiling.names import PYTHON
from attnfast.profiling.work import Work

EAGER, FUSED = "eager", "fused"
MISMATCH = 0.1  # between the parts as measured and the total, beyond which both are redone
FORESEEN = 4  # growth is followed to this many times the longest length
_SMALLEST_SHARE = 0.02  # of a part that is shown by its name


class DeviceUse(NamedTuple):
    busy_ms: float
    launches: int  # of kernels, copies and CUDA graphs
    waits: int


@dataclass
class Timing:
    """One run in one mode. What an error kept from being measured is None or empty."""

    ms: float | None = None
    spread: float | None = None  # the interquartile range over the median
    peak_bytes: int | None = None
    captures: int = 0
    capture_seconds: float = 0.0
    traced_ms: float | None = None  # of a run under the profiler, from which the parts come
    unscaled_ms: float | None = None  # their sum, before it was scaled to `ms`
    parts: dict[str, float] = field(default_factory=dict)
    work: dict[str, Work] = field(default_factory=dict)
    device: DeviceUse | None = None
    error: str | None = None


class Row(NamedTuple):
    length: int | None
    timings: dict[str, Timing]  # by their modes
    tokens: int | None = None  # that a run makes

    def gain_of(self, mode: str) -> float | None:
        eager, own = self.timings.get(EAGER, Timing()).ms, self.timings[mode].ms
        return eager / own if eager and own else None


class Growth(NamedTuple):
    """Between the two longest lengths, time grows as the length to these powers."""

    lengths: tuple[int, int]
    power: float
    part_powers: dict[str, float]
    dominant_part: str  # if that goes on up to `FORESEEN` times the longest
    dominant_share: float


def growth_of(rows: Sequence[Row], mode: str) -> Growth | None:
    by_length = {x.length: x.timings[mode] for x in rows if x.length and x.timings[mode].parts}
    if len(by_length) < 2:
        return None
    shorter, longer = sorted(by_length)[-2:]
    before, after = by_length[shorter].parts, by_length[longer].parts

    def power(old: float, new: float) -> float:
        return math.log(new / old) / math.log(longer / shorter)

    powers = {
        name: power(before[name], ms) for name, ms in after.items() if ms and before.get(name)
    }
    whole = power(sum(before.values()), sum(after.values()))
    # No decoder shrinks or grows faster than a square, but a small part's noise may seem to.
    later = {x: ms * FORESEEN ** min(max(powers.get(x, whole), 0), 2) for x, ms in after.items()}
    top = max(later, key=later.__getitem__)
    return Growth((shorter, longer), whole, powers, top, later[top] / sum(later.values()))


def large_parts(rows: Sequence[Row], mode: str, most: int) -> list[str]:
    """The parts with the largest shares at any length, from the largest at the longest on."""
    traced = [x.timings[mode] for x in rows if x.timings[mode].parts]
    shares: dict[str, float] = {}
    for timing in traced:
        for name, ms in timing.parts.items():
            shares[name] = max(shares.get(name, 0), ms / (timing.ms or 1))
    large = sorted(shares, key=lambda x: (x != PYTHON, -shares[x]))[:most]
    large = [x for x in large if x == PYTHON or shares[x] >= _SMALLEST_SHARE]
    return sorted(large, key=lambda x: -traced[-1].parts.get(x, 0))
