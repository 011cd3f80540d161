"""Sets what `make gpu` has measured so far beside the targets. A miss fails nothing."""

import json

SPEED_UPS = {"eager": 8, "reduce-overhead": 2}
SHARE_OF_COPY_RATE = 0.85


def _entries(path, key):
    return json.loads(path.read_text())[key] if path.exists() else []


def rows_of(results):
    """(what, measured, target). A figure that is absent is None."""
    seconds = {
        (x["group"], x["extra_info"]["contender"]): x["stats"]["median"]
        for x in _entries(results / "translator.json", "benchmarks")
    }
    for workload in ("one sentence", "400 tokens"):
        for peer, target in SPEED_UPS.items():
            other, own = (
                seconds.get((f"RNNsearch, {workload}, float32", x)) for x in (peer, "fused")
            )
            yield f"{workload}, over {peer}", other and own and other / own, target
    timings = _entries(results / "headline.json", "microseconds")
    shares = {(x["workload"], x["contender"]): x.get("share of copy rate") for x in timings}
    for workload in ("step", "one long sentence"):
        share = shares.get((f"{workload}, float32", "fused"))
        yield f"{workload}, share of the copy rate", share, SHARE_OF_COPY_RATE


def report(results):
    lines = []
    for name, measured, target in rows_of(results):
        if measured is None:
            lines.append(f"{name}: not measured\n")
        else:
            verdict = "met" if measured >= target else "MISSED"
            lines.append(f"{name}: {measured:.2f}, and the target of {target} is {verdict}\n")
    return "".join(lines)
