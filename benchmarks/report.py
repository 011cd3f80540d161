"""python -m benchmarks.report RESULTS.json: rewrite the tables and the plot in docs/.

A page marks a table with `<!-- benchmarks: PATTERN -->` and `<!-- end -->`. The table has the
workloads whose names match the pattern, and is left as it is if the results have none of them.
"""

import argparse
import json
import re
from pathlib import Path

from attnfast.support.extras import require
from benchmarks import ratios

DOCS = Path(__file__).parents[1] / "docs"
MARKED = re.compile(r"(<!-- benchmarks: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
LINES = {"eager": "eager PyTorch", "fused": "attnfast", "sdpa": "dot product (SDPA)"}


def fill_tables(text, rows, machine):
    def fill(match):
        opening, pattern, closing = match.groups()
        if pattern == "machine":
            content = "{device}, {threads} threads, torch {torch}.".format(**machine)
        elif chosen := {name: row for name, row in rows.items() if re.match(pattern, name)}:
            content = ratios.table(chosen)
        else:
            return match[0]
        return f"{opening}{content}\n{closing}"

    return MARKED.sub(fill, text)


def plot_lengths(rows, machine, path):
    lengths = sorted({int(m[1]) for name in rows if (m := re.match(r"length (\d+),", name))})
    if not lengths:
        return
    figure = require("matplotlib.figure", "bench").Figure(figsize=(9, 3.6), layout="constrained")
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
    figure.suptitle(
        "One sentence, width 256, float32; {device}, {threads} threads".format(**machine)
    )
    figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what --benchmark-json wrote")
    parser.add_argument("--docs", type=Path, default=DOCS)
    options = parser.parse_args(arguments)
    try:
        results = json.loads(options.results.read_bytes())
        machine = results["machine_info"]["attnfast"]
        timed = results["benchmarks"]
        rows = ratios.collect((b["group"], b["extra_info"], b["stats"]["median"]) for b in timed)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.results} is not a results file of these benchmarks: {error!r}")
    for page in options.docs.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        if (filled := fill_tables(text, rows, machine)) != text:
            page.write_text(filled, encoding="utf-8")
    plot_lengths(rows, machine, options.docs / "images" / "time_by_length.png")


if __name__ == "__main__":
    main()
