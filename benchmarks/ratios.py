"""From timings to a table of ratios."""

from dataclasses import dataclass, field

LIMITS = {"sdpa": "SDPA", "one-read": "one read", "products": "the products"}


@dataclass
class Row:
    seconds: dict = field(default_factory=dict)  # by contender
    megabytes: dict = field(default_factory=dict)


def collect(measurements):
    """(workload, extra_info, seconds) of each benchmark -> a Row for each workload."""
    rows = {}
    for workload, info, seconds in measurements:
        row = rows.setdefault(workload, Row())
        row.seconds[info["contender"]] = seconds
        if "megabytes" in info:
            row.megabytes[info["contender"]] = info["megabytes"]
    return rows


def _milliseconds(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def _times(ratio):
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def _cells(row, contender):
    own = row.seconds[contender]
    others = {name: s for name, s in row.seconds.items() if not name.startswith("fused")}
    one_thread = others.pop("one-thread", None)
    unmasked = others.pop("unmasked", None)
    peers = {name: s for name, s in others.items() if name not in LIMITS}
    best = min(peers, key=peers.get, default=None)
    limit = next((name for name in others if name in LIMITS), None)
    memory = ", ".join(f"{name} {size:,.0f}" for name, size in row.megabytes.items())
    return {
        "Fused, ms": _milliseconds(own),
        "Over best peer": f"{_times(peers[best] / own)} ({best})" if best else "",
        "Over eager": _times(peers["eager"] / own) if "eager" in peers else "",
        "Time over limit": f"{_times(own / others[limit])} {LIMITS[limit]}" if limit else "",
        "Over one thread": _times(one_thread / own) if one_thread else "",
        "Over no mask": _times(unmasked / own) if unmasked else "",
        "Extra memory, MB": memory,
    }


def table(rows):
    """Markdown, aligned so that it reads in a terminal too. Empty columns are left out."""
    lines = [
        {"Workload": workload + name.replace("fused", "").replace("-", ", "), **_cells(row, name)}
        for workload, row in rows.items()
        for name in row.seconds
        if name.startswith("fused")
    ]
    titles = [title for title in (lines[0] if lines else ()) if any(x[title] for x in lines)]
    widths = [max(len(title), *(len(line[title]) for line in lines)) for title in titles]

    def render(cells):
        return "| " + " | ".join(c.ljust(w) for c, w in zip(cells, widths, strict=True)) + " |"

    body = [render([line[title] for title in titles]) for line in lines]
    return "\n".join([render(titles), render(["-" * w for w in widths]), *body])
