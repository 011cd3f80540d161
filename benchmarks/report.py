"""Rewrite the tables and plots of the README and docs/ from benchmark results.

A page marks a table with `<!-- benchmarks: PATTERN; COLUMN; ... -->` and `<!-- end -->`. The table
has the workloads whose names match the pattern, and is left as it is if the results have none of
them. Without columns it has all.
"""

import argparse
import json
import re
from pathlib import Path

from benchmarks import plots, ratios

DOCS = Path(__file__).parents[1] / "docs"
PUBLISHED = Path(__file__).with_name("results.json")
MARKED = re.compile(r"(<!-- benchmarks: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def read(path):
    """The machine and the rows of a file that --benchmark-json or `publish` wrote."""
    results = json.loads(path.read_bytes())
    timed = ((b["group"], b["extra_info"], b["stats"]["median"]) for b in results["benchmarks"])
    return results["machine_info"]["attnfast"], ratios.collect(timed)


def publish(source, target):
    """Keep what `read` needs, with a line for each timing so that changes show in a diff."""
    results = json.loads(source.read_bytes())
    machine = json.dumps({"attnfast": results["machine_info"]["attnfast"]})
    kept = (
        {"group": b["group"], "extra_info": b["extra_info"]}
        | {"stats": {name: b["stats"][name] for name in ("median", "iqr", "rounds")}}
        for b in results["benchmarks"]
    )
    lines = ",\n".join(map(json.dumps, kept))
    target.write_text(f'{{"machine_info": {machine}, "benchmarks": [\n{lines}\n]}}\n')


def pages(docs):
    return [*docs.glob("*.md"), *docs.parent.glob("README.md")]


def fill_tables(text, rows, machine):
    def fill(match):
        opening, request, closing = match.groups()
        pattern, *columns = request.split("; ")
        if pattern == "machine":
            content = "{device}, {threads} threads, torch {torch}.".format(**machine)
        elif chosen := {name: row for name, row in rows.items() if re.match(pattern, name)}:
            content = ratios.table(chosen, columns)
        else:
            return match[0]
        return f"{opening}{content}\n{closing}"

    return MARKED.sub(fill, text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="?", default=PUBLISHED, help="what --benchmark-json wrote"
    )
    parser.add_argument("--publish", action="store_true", help=f"keep them as {PUBLISHED.name}")
    parser.add_argument("--docs", type=Path, default=DOCS)
    options = parser.parse_args(arguments)
    try:
        machine, rows = read(options.results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.results} is not a results file of these benchmarks: {error!r}")
    if options.publish:
        publish(options.results, PUBLISHED)
    for page in pages(options.docs):
        text = page.read_text(encoding="utf-8")
        if (filled := fill_tables(text, rows, machine)) != text:
            page.write_text(filled, encoding="utf-8")
    plots.time_by_length(rows, machine, options.docs / "images" / "time_by_length.png")
    plots.gain_by_decoder(rows, machine, options.docs / "images" / "gain_by_decoder.png")


if __name__ == "__main__":
    main()
