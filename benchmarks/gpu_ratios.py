"""The headline ratios among the results that `make gpu` has saved so far."""

import json


def _entries(path, key):
    return json.loads(path.read_text())[key] if path.exists() else []


def rows_of(results):
    """Each ratio's name and value, which is None if its step has not saved it."""
    seconds = {
        (x["group"], x["extra_info"]["contender"]): x["stats"]["median"]
        for x in _entries(results / "translator.json", "benchmarks")
    }
    for workload in ("one sentence", "400 tokens"):
        for peer in ("eager", "reduce-overhead"):
            other, own = (
                seconds.get((f"RNNsearch, {workload}, float32", x)) for x in (peer, "fused")
            )
            yield f"{workload}, over {peer}", other and own and other / own
    timings = _entries(results / "headline.json", "microseconds")
    shares = {(x["workload"], x["contender"]): x.get("share of copy rate") for x in timings}
    for workload in ("step", "one long sentence"):
        share = shares.get((f"{workload}, float32", "fused"))
        yield f"{workload}, share of the copy rate", share


def report(results):
    return "".join(
        f"{name}: {'not measured' if ratio is None else f'{ratio:.2f}'}\n"
        for name, ratio in rows_of(results)
    )
