"""Says on stderr what a profile is doing, once it has taken a while."""

import sys
import time

_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 1.0, 10.0


class Progress:
    """A terminal or a notebook has one line rewritten. A log gets a new line now and then."""

    def __init__(self) -> None:
        self._rewrites = sys.stderr.isatty() or "ipykernel" in sys.modules
        first = _QUIET_SECONDS if self._rewrites else _SECONDS_BETWEEN_LINES
        self._due, self._width = time.monotonic() + first, 0

    def show(self, status: str) -> None:
        if time.monotonic() < self._due:
            return
        if self._rewrites:
            print(f"\r{status:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(status)
        else:
            print(status, file=sys.stderr, flush=True)
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
