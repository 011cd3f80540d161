"""From timings to tables of ratios."""

import math
import re
from dataclasses import dataclass, field

from attnfast.support import tables

LIMITS = {"sdpa": "SDPA", "one-read": "one read", "products": "the products", "beam-50": "beam 50"}
# A workload belongs to the first topic whose pattern its name starts with.
TOPICS = {
    "Whole decoders in attnfast.fused": "fused: ",
    "Plain steps in attnfast.generate": "generate: ",
    "The translator": "RNNsearch",
    "An exported decoder": "exported: ",
    "Training in a CUDA graph": "graphed: ",
    "Options of a search": "option: ",
    "Products and cells": "product: ",
    "Reading text": "reading",
    "Under the compile backend": "d2l",
    "Many queries": "(train|long),",
    "Sentence lengths": "length ",
    "Masks": "mask: ",
    "Layers": "layer: ",
    "Memory": "memory: ",
    "Scaling": r"B \d",
    "Decoding steps": "",
}


@dataclass
class Row:
    seconds: dict = field(default_factory=dict)  # by contender
    megabytes: dict = field(default_factory=dict)
    captures: dict = field(default_factory=dict)  # their seconds, and the calls in one timing


def collect(measurements):
    """(workload, extra_info, seconds) of each benchmark -> a Row for each workload."""
    rows = {}
    for workload, info, seconds in measurements:
        row = rows.setdefault(workload, Row())
        row.seconds[info["contender"]] = seconds
        if "megabytes" in info:
            row.megabytes[info["contender"]] = info["megabytes"]
        if "captures" in info:
            row.captures[info["contender"]] = info["captures"], info["calls"]
    return rows


def by_topic(rows):
    topics = {title: {} for title in TOPICS}
    for workload, row in rows.items():
        title = next(title for title, start in TOPICS.items() if re.match(start, workload))
        topics[title][workload] = row
    return {title: chosen for title, chosen in topics.items() if chosen}


def short_name(workload):
    """Without the topic before its colon."""
    return re.sub(r"^\w+: ", "", workload)


def gain(row):
    """Over the best peer, or else over the limit."""
    others = {
        x: s for x, s in row.seconds.items() if not x.startswith(("fused", "one-thread", "int8"))
    }
    peers = [s for name, s in others.items() if name not in LIMITS] or others.values()
    return min(peers, default=1) / row.seconds.get("fused", math.inf)


def _milliseconds(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def _cells(row, contender):
    own = row.seconds[contender]
    others = {name: s for name, s in row.seconds.items() if not name.startswith("fused")}
    one_thread = others.pop("one-thread", None)
    unmasked = others.pop("unmasked", None)
    unfused = others.pop("int8", None)
    without = others.pop("without", None)
    peers = {name: s for name, s in others.items() if name not in LIMITS}
    best = min(peers, key=peers.get) if set(peers) - {"eager"} else None
    limit = next((name for name in others if name in LIMITS), None)
    times = tables.times
    captures, calls = row.captures.get(contender, (0, 1))
    saved = (peers.get("eager", own) - own) / calls
    repaid = f"{math.ceil(captures / saved):,}" if saved * calls > own / 20 else "never"
    megabytes = (f"{x.replace('fused', 'attnfast')} {mb:,.0f}" for x, mb in row.megabytes.items())
    return {
        "attnfast, ms": _milliseconds(own),
        "Over eager": times(peers["eager"] / own) if "eager" in peers else "",
        "Over best alternative": f"{times(peers[best] / own)} ({best})" if best else "",
        "Over int8 outside": times(unfused / own) if unfused and "int8" in contender else "",
        "Time over limit": f"{times(own / others[limit])} {LIMITS[limit]}" if limit else "",
        "Over one thread": times(one_thread / own) if one_thread else "",
        "Over no mask": times(unmasked / own) if unmasked else "",
        "Time added": f"{own / without - 1:+.0%}" if without else "",
        "Captures, s": f"{captures:.1f}" if captures else "",
        "Calls to repay": repaid if captures else "",
        "Extra MB": ", ".join(megabytes),
    }


def table(rows, columns=(), markdown=True):
    """With these columns after the first, or by default with all that are not empty."""
    lines = [
        {"Workload": short_name(workload) + name.removeprefix("fused").replace("-", ", ")}
        | _cells(row, name)
        for workload, row in rows.items()
        for name in row.seconds
        if name.startswith("fused")
    ]
    if not lines:
        return "No fused contender ran."
    filled = [title for title in lines[0] if any(line[title] for line in lines)]
    titles = ["Workload", *columns] if columns else filled
    cells = [[line[title] for title in titles] for line in lines]
    return tables.table([titles, *cells], left=len(titles), markdown=markdown)
