"""A profile as text."""

import textwrap
from collections.abc import Mapping, Sequence

from attnfast.profiling.machine import Rates
from attnfast.profiling.names import REST
from attnfast.profiling.results import (
    EAGER,
    FORESEEN,
    MISMATCH,
    Row,
    Timing,
    growth_of,
    large_parts,
)
from attnfast.support import tables

_MOST_PARTS, _WIDTH = 9, 100


def number(x: float) -> str:
    """With three digits, or as many as stand before the point."""
    return f"{x:,.{0 if x >= 99.95 else 1 if x >= 9.995 else 2 if x >= 0.1 or not x else 3}f}"


def heading(settings: Mapping[str, object], rates: Rates | None) -> str:
    text = paragraph(", ".join(f"{name} {value}" for name, value in settings.items()))
    if rates:
        reads, multiplies = (number(x / 1e9) for x in rates)
        text += "\n" + paragraph(
            f"The device was measured to read {reads} GB and do {multiplies} G multiply-adds a "
            "second. Brackets give a part's rate as a share of that, which caches can exceed."
        )
    return text


def totals(rows: Sequence[Row]) -> str:
    """A line for each length, with the modes side by side, and then that length's errors."""
    modes, has_tokens = list(rows[0].timings), rows[0].tokens is not None
    has_gains = EAGER in modes
    cells = [["Length"]]
    for mode in modes:
        cells[0] += [f"{mode.capitalize()} ms", "Spread", *["Tokens/s"] * has_tokens, "Peak MB"]
        cells[0] += [*["Gain"] * has_gains, "Captures"] * (mode != EAGER)
    for row in rows:
        cells.append([_length(row)])
        for mode, x in row.timings.items():
            cells[-1] += [number(x.ms), f"{x.spread:.0%}"] if x.ms else ["failed", ""]
            cells[-1] += [f"{1000 * (row.tokens or 0) / x.ms:,.0f}" if x.ms else ""] * has_tokens
            cells[-1] += ["" if x.peak_bytes is None else number(x.peak_bytes / 1e6)]
            if mode != EAGER:
                gain = row.gain_of(mode)
                cells[-1] += [*[tables.times(gain) if gain else ""] * has_gains, _captures(x)]
    first, *lines = _by_length(cells, rows).splitlines()
    return "\n".join([first, *[x + _errors(row) for x, row in zip(lines, rows, strict=True)]])


def _by_length(cells: list[list[str]], rows: Sequence[Row]) -> str:
    """A table whose first column has the lengths, unless none was given."""
    return tables.table([line[rows[0].length is None :] for line in cells])


def _length(row: Row) -> str:
    return "-" if row.length is None else f"{row.length:,}"


def _captures(timing: Timing) -> str:
    if timing.captures:
        return f"{timing.captures} in {timing.capture_seconds:.1f} s"
    return f"tried for {timing.capture_seconds:.1f} s" if timing.capture_seconds >= 0.05 else "0"


def _errors(row: Row) -> str:
    errors = dict.fromkeys([x.error for x in row.timings.values() if x.error])
    modes = [" and ".join([k for k, x in row.timings.items() if x.error == y]) for y in errors]
    return "".join([f"  {mode}: {error}" for mode, error in zip(modes, errors, strict=True)])


def device_use(rows: Sequence[Row]) -> str:
    cells = [["Length"]]
    for mode in rows[0].timings:
        cells[0] += [f"{mode.capitalize()}: busy ms", "Launches", "Waits", "Limit"]
    for row in rows:
        cells.append([_length(row)])
        for x in row.timings.values():
            if x.device is None or not x.ms:
                cells[-1] += [""] * 4
                continue
            busy, launches, waits = x.device
            limit = "device" if busy > x.ms / 2 else "host"
            cells[-1] += [
                f"{number(busy)} ({busy / x.ms:.0%})",
                f"{launches:,}",
                f"{waits:,}",
                limit,
            ]
    if any(x.device for row in rows for x in row.timings.values()):
        return _by_length(cells, rows)
    return "Torch's profiler saw no launch on the GPU, so the parts are the host's times alone."


def parts(rows: Sequence[Row], mode: str, rates: Rates | None) -> str:
    """A line for each large part, with its time at each length and its rates at the longest."""
    if not (rows := [x for x in rows if x.timings[mode].parts]):
        return ""
    named, timings = large_parts(rows, mode, _MOST_PARTS), [x.timings[mode] for x in rows]
    last, growth = timings[-1], growth_of(rows, mode)
    lengths = ["ms" if x.length is None else _length(x) for x in rows]
    titles = ["Share", *["Growth"] * bool(growth), "MB read", "M multiply-adds"]
    cells = [
        [f"{mode.capitalize()} parts" + ", ms at length" * bool(rows[0].length), *lengths, *titles]
    ]
    for name in named:
        ms, power = last.parts.get(name, 0), growth and growth.part_powers.get(name)
        cells.append([name, *[number(x.parts[name]) if name in x.parts else "" for x in timings]])
        cells[-1] += [f"{ms / (last.ms or 1):.0%}", *[_power(power)] * bool(growth)]
        for done, rate in zip(last.work.get(name, (0, 0)), rates or (0, 0), strict=True):
            share = f" ({1000 * done / ms / rate:4.0%})" if rate and ms else ""
            cells[-1].append(number(done / 1e6) + share if done >= 500 else "")
    rest = [sum([ms for name, ms in x.parts.items() if name not in named]) for x in timings]
    if any(rest):
        cells.append([REST, *map(number, rest), f"{rest[-1] / (last.ms or 1):.0%}"])
        cells[-1] += [""] * (len(titles) - 1)
    text = tables.table(cells, left=1)
    for row, x in zip(rows, timings, strict=True):
        if x.ms and x.unscaled_ms and abs(x.unscaled_ms / x.ms - 1) > MISMATCH:
            where = "" if row.length is None else f" at {row.length:,}"
            text += (
                f"\nThe parts{where} are rough: they were scaled from {number(x.unscaled_ms)} ms."
            )
    if growth:
        shorter, longer = growth.lengths
        text += "\n" + paragraph(
            f"From {shorter:,} to {longer:,}, {mode} grows as {_power(growth.power)}. At "
            f"{FORESEEN * longer:,}, {growth.dominant_part} would take {growth.dominant_share:.0%}."
        )
    return text


def _power(power: float | None) -> str:
    return "" if power is None else f"n^{round(power, 1) + 0:.1f}"


def paragraph(text: str, bullet: str = "") -> str:
    indents = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False, break_long_words=False, **indents)  # type: ignore[arg-type]
