"""The manual's plots of benchmark results. One whose workloads did not run is left as it is."""

import re

from attnfast.support import tables
from attnfast.support.extras import require
from benchmarks import ratios

LINES = {"eager": "eager PyTorch", "fused": "attnfast", "sdpa": "dot product (SDPA)"}
BARS = {"fused": "inside attnfast.fused", "projected-once": "by hand: keys projected once"}


def _figure(size, title, machine):
    figure = require("matplotlib.figure", "bench").Figure(figsize=size, layout="constrained")
    figure.suptitle("{}; {device}, {threads} threads".format(title, **machine))
    return figure


def time_by_length(rows, machine, path):
    lengths = sorted({int(m[1]) for name in rows if (m := re.match(r"length (\d+),", name))})
    if not lengths:
        return
    figure = _figure((9, 3.6), "One sentence, width 256, float32", machine)
    passes = "forward", "forward + backward"
    for axes, title in zip(figure.subplots(1, 2, sharey=True), passes, strict=True):
        for contender, label in LINES.items():
            times = [1e3 * rows[f"length {n}, {title}"].seconds[contender] for n in lengths]
            axes.loglog(lengths, times, "o-", label=label)
        axes.set(title=title, xlabel="sentence length (queries and keys)", ylabel="milliseconds")
        axes.set_xticks(lengths, map(str, lengths))
        axes.grid(alpha=0.3)
        axes.label_outer()
    axes.legend()
    figure.savefig(path, dpi=100)


def gain_by_decoder(rows, machine, path):
    timed = {name: row.seconds for name, row in rows.items() if name.startswith("fused: ")}
    names = sorted(timed, key=lambda name: timed[name]["eager"] / timed[name]["fused"])
    if not names:
        return
    figure = _figure((9, 1 + 0.23 * len(names)), "Whole decoders, unchanged, float32", machine)
    axes = figure.subplots()
    gains = {
        contender: [
            timed[name]["eager"] / timed[name].get(contender, float("nan")) for name in names
        ]
        for contender in BARS
    }
    labels = [ratios.short_name(name) for name in names]
    axes.barh(labels, gains["fused"], label=BARS["fused"])
    for label, gain in zip(labels, gains["fused"], strict=True):
        axes.text(0.05, label, tables.times(gain), color="white", va="center_baseline")
    axes.plot(gains["projected-once"], labels, "k|", markersize=11, label=BARS["projected-once"])
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("times faster than eager PyTorch")
    axes.margins(x=0.02, y=0.02)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)
