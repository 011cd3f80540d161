"""What a block did."""

import collections

from attnfast.runtime.state import KINDS, CaptureCount, Note


class FusionReport(CaptureCount):
    """`str(report)` has a line for each thing that was done or passed over, and how often.

    `captures` counts the captures that the block made, and `capture_seconds` is what they took.
    """

    def __init__(self) -> None:
        # By the name of a module, that of its method, and the notes of one call.
        self._calls: collections.Counter[tuple[str, str, tuple[Note, ...]]] = collections.Counter()

    def __str__(self) -> str:
        counts: collections.Counter[tuple[str, str, str]] = collections.Counter()
        for (module, method, notes), count in list(self._calls.items()):
            for kind, submodule, what in notes:
                own = submodule or ("" if method == "forward" else method)
                name = ".".join(filter(None, [module, own])) or "the model"
                counts[kind, name, what] += count
        events = sorted(counts.items(), key=lambda event: KINDS.index(event[0][0]))
        lines = [f"{kind}: {name}: {what} ({count:,}x)" for (kind, name, what), count in events]
        return "\n".join(lines) or "all ran as written: no call that could gain was repeated enough"

    __repr__ = __str__
