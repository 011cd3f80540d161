"""Sets what `make gpu` measured beside the targets. A miss is shown, and fails nothing."""

import json
import sys
from pathlib import Path

from attnfast.support.tables import table
from benchmarks import report

SPEED_UPS = {"eager": 8, "reduce-overhead": 2}
SHARE_OF_COPY_RATE = 0.85


def rows_of(results):
    """(what, measured, target). A figure that is absent is None."""
    searches = report.read(results / "translator.json")[1]
    for workload in ("one sentence", "400 tokens"):
        row = searches.get(f"RNNsearch, {workload}, float32")
        seconds = row.seconds if row else {}
        for peer, target in SPEED_UPS.items():
            has_both = {peer, "fused"} <= seconds.keys()
            ratio = seconds[peer] / seconds["fused"] if has_both else None
            yield f"{workload}, over {peer}", ratio, target
    timings = json.loads((results / "headline.json").read_text())["microseconds"]
    shares = {(x["workload"], x["contender"]): x.get("share of copy rate") for x in timings}
    for workload in ("step", "one long sentence"):
        share = shares.get((f"{workload}, float32", "fused"))
        yield f"{workload}, share of the copy rate", share, SHARE_OF_COPY_RATE


def main(results):
    lines = [("", "Measured", "Target", "")]
    for name, measured, target in rows_of(results):
        if measured is None:
            lines.append((name, "", target, "not measured"))
        else:
            lines.append(
                (name, f"{measured:.2f}", target, "met" if measured >= target else "MISSED")
            )
    card = json.loads((results / "headline.json").read_text())["card"]
    text = f"Card: {card}\n{table(lines, left=1)}\n"
    (results / "targets.txt").write_text(text)
    print(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
