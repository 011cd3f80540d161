"""A profile as a picture: time against length, and the parts stacked."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from attnfast.profiling.names import PYTHON, REST
from attnfast.profiling.results import EAGER, Row, large_parts
from attnfast.profiling.table import number
from attnfast.support import pictures
from attnfast.support.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PARTS = 7  # of each mode
Parts = dict[str, list[str]]  # those that each mode shows by name


def figure_of(rows: Sequence[Row]) -> "Figure":
    has_curves = len({x.length for x in rows}) > 1
    figure, bars = pictures.new_figure(13 if has_curves else 8, 4.8)
    if has_curves:
        bars.remove()
        curves, bars = figure.subplots(1, 2, width_ratios=[1, 1.7])
        _draw_curves(curves, rows)
    named = {mode: large_parts(rows, mode, _MOST_PARTS) for mode in rows[0].timings}
    colours = _colours_of(named)
    _draw_parts(bars, rows, named, colours, in_shares=has_curves)
    _draw_legend(figure, named, colours)
    return figure


def _colours_of(named: Parts) -> dict[str, Any]:
    palette = require("matplotlib").colormaps["tab20"].colors
    palette = [x for x in palette[::2] + palette[1::2] if len(set(x)) > 1]  # the greys are taken
    names = [x for x in dict.fromkeys(itertools.chain(*named.values())) if x != PYTHON]
    return dict(zip(names, itertools.cycle(palette))) | {PYTHON: "0.35", REST: "0.85"}


def _draw_legend(figure: "Figure", named: Parts, colours: dict[str, Any]) -> None:
    """Each mode's parts under its name, in the order in which they are stacked."""
    entries = []
    for mode, parts in named.items():
        entries += [
            (f"{mode.capitalize()}:", "none"),
            *[(x, colours[x]) for x in [REST, *parts[::-1]]],
        ]
    patches = [require("matplotlib.patches").Patch(color=colour) for _, colour in entries]
    labels = [" " + name.replace("$", r"\$") for name, _ in entries]  # "_x" would be hidden
    figure.legend(patches, labels, loc="outside right center", frameon=False, fontsize=9)


def _draw_curves(axes: "Axes", rows: Sequence[Row]) -> None:
    for at, mode in enumerate(rows[0].timings):
        timed = [(x.length, x.timings[mode].ms) for x in rows if x.timings[mode].ms]
        if timed:
            colour = "0.35" if mode == EAGER else f"C{max(at - 1, 0)}"
            axes.plot(*zip(*timed, strict=True), "o-", color=colour, label=mode)
            axes.set(xscale="log", yscale="log")
            axes.legend(frameon=False)
    lengths = [x.length or 0 for x in rows]
    axes.set_xticks(lengths, [f"{x:,}" for x in lengths])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter(lambda x, _: f"{x:,g}")
    axes.yaxis.set_minor_formatter(lambda x, _: f"{x:,g}" if f"{x:e}"[0] in "25" else "")
    axes.set(xlabel="Length", ylabel="Milliseconds", title="Time of a run")
    axes.grid(alpha=0.3)


def _draw_parts(
    axes: "Axes", rows: Sequence[Row], named: Parts, colours: dict[str, Any], in_shares: bool
) -> None:
    """Across lengths they are drawn as shares, or most bars would be too low to read."""
    width, ticks = 0.84 / len(named), {}
    for at, row in enumerate(rows):
        for side, (mode, timing) in enumerate(row.timings.items()):
            place, top, total = at + (side + 0.5) * width - 0.42, 0.0, timing.ms or 0
            shown = {x: timing.parts.get(x, 0) for x in named[mode]}
            shown[REST] = total - sum(shown.values())
            for name, ms in shown.items() if total else ():
                height = ms / total if in_shares else ms
                axes.bar(place, height, 0.92 * width, top, color=colours[name])
                top += height
            text = f"{number(total)}\nms" if total else "failed"
            axes.text(place, top, text, ha="center", va="bottom", fontsize=8)
            ticks[place] = mode
    axes.set_xticks(list(ticks), list(ticks.values()), fontsize=8)
    if rows[0].length is not None:
        axes.set_xticks(
            [x + 1e-3 for x in range(len(rows))], [f"{x.length:,}" for x in rows], minor=True
        )
        axes.tick_params("x", which="minor", length=0, pad=20)
        axes.set_xlabel("Length")
    top = 1 if in_shares else max([x.ms or 0 for row in rows for x in row.timings.values()]) or 1
    axes.set(xlim=(-0.5, len(rows) - 0.5), ylim=(0, 1.1 * top), title="Time by part")
    axes.set_ylabel("Share of the run" if in_shares else "Milliseconds")
    if in_shares:
        axes.yaxis.set_major_formatter(lambda x, _: f"{x:.0%}")
