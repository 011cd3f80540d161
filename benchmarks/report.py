"""Rewrite the tables and plots of the README and docs/ from benchmark results.

A page marks a table with `<!-- benchmarks: PATTERN; COLUMN; ... -->` and `<!-- end -->`. The table
has the workloads whose names match the pattern, and is left as it is if the results have none of
them. Without columns it has all. `<!-- gain: WORKLOAD; over CONTENDER -->` and `<!-- end -->` mark
a single ratio within a line.

Ratios differ severalfold between makers of CPUs, so each has a file of results and a table of its
own. A single ratio and the plots show each workload where it gains least.
"""

import argparse
import json
import re
from pathlib import Path

from attnfast.support import tables
from attnfast.support.saving import write_file
from benchmarks import plots, ratios

DOCS = Path(__file__).parents[1] / "docs"
PUBLISHED = Path(__file__).with_name("results")
MARKED = re.compile(r"(<!-- benchmarks: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
GAIN = re.compile(r"(<!-- gain: (.+?); over (\S+) -->).*?(<!-- end -->)")


def read(path):
    """The machine and the rows of a file that --benchmark-json or `write` wrote."""
    results = json.loads(path.read_bytes())
    timed = ((b["group"], b["extra_info"], b["stats"]["median"]) for b in results["benchmarks"])
    return results["machine_info"]["attnfast"], ratios.collect(timed)


def write(results, target):
    """Keep what `read` needs, with a line for each timing so that changes show in a diff."""
    machine = json.dumps({"attnfast": results["machine_info"]["attnfast"]})
    kept = (
        {"group": b["group"], "extra_info": b["extra_info"]}
        | {"stats": {name: b["stats"][name] for name in ("median", "iqr", "rounds")}}
        for b in results["benchmarks"]
    )
    lines = ",\n".join(map(json.dumps, kept))
    write_file(target, f'{{"machine_info": {machine}, "benchmarks": [\n{lines}\n]}}\n'.encode())


def pages(docs):
    return [*docs.rglob("*.md"), *docs.parent.glob("README.md")]


def published():
    """The machine and the rows of each maker."""
    return {path.stem: read(path) for path in sorted(PUBLISHED.glob("*.json"))}


def lowest(results):
    """One set of results, with the row of each workload that has the least gain."""
    machines, rows = [machine for machine, _ in results], {}
    for _, own in results:
        for name, row in own.items():
            rows[name] = min(rows.get(name, row), row, key=ratios.gain)
    devices = " and ".join([machine["device"] for machine in machines])
    return machines[0] | {"device": "the lower of " * (len(machines) > 1) + devices}, rows


def fill_tables(text, results):
    def fill(match):
        opening, request, closing = match.groups()
        pattern, *columns = request.split("; ")
        parts = []
        for machine, rows in results:
            if pattern == "machine":
                parts.append("{device}, {threads} threads, torch {torch}.".format(**machine))
            elif chosen := {name: row for name, row in rows.items() if re.match(pattern, name)}:
                parts += [f"{machine['device']}:"] * (len(results) > 1)
                parts.append(ratios.table(chosen, columns))
        return opening + "\n\n".join(parts) + f"\n{closing}" if parts else match[0]

    return MARKED.sub(fill, text)


def fill_gains(text, results):
    def fill(match):
        opening, workload, contender, closing = match.groups()
        timed = [rows[workload].seconds for _, rows in results if workload in rows]
        gains = [x[contender] / x["fused"] for x in timed if {contender, "fused"} <= x.keys()]
        return opening + tables.times(min(gains)) + closing if gains else match[0]

    return GAIN.sub(fill, text)


def filled(text, results):
    return fill_gains(fill_tables(text, results), results)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", help="what --benchmark-json wrote")
    parser.add_argument("--publish", action="store_true", help="keep them as their maker's")
    parser.add_argument("--docs", type=Path, default=DOCS)
    options = parser.parse_args(arguments)
    by_maker = published()
    if options.results:
        try:
            machine, rows = read(options.results)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{options.results} is not a results file of these benchmarks: {error!r}")
        maker = machine.get("maker", "other").lower()
        if options.publish:
            write(json.loads(options.results.read_bytes()), PUBLISHED / f"{maker}.json")
        by_maker = published() if options.publish else {maker: (machine, rows)}
    results = list(by_maker.values())
    for page in pages(options.docs):
        text = page.read_text(encoding="utf-8")
        if (rewritten := filled(text, results)) != text:
            page.write_text(rewritten, encoding="utf-8")
    machine, rows = lowest(results)
    plots.time_by_length(rows, machine, options.docs / "images" / "time_by_length.png")
    plots.gain_by_decoder(rows, machine, options.docs / "images" / "gain_by_decoder.png")


if __name__ == "__main__":
    main()
