"""A count of translated lines on a terminal. A short run never waits for tqdm's import."""

import time
from typing import Any

from attnfast.support.extras import require

_DELAY = 1.0  # seconds before lines of unknown number get a bar


class Progress:
    def __init__(self, total: int | None, is_shown: bool) -> None:
        self._total, self._is_shown, self._done = total, is_shown, 0
        self._due = time.monotonic() + (_DELAY if total is None else 0)
        self._bar: Any = None
        self.update(0)

    def update(self, lines: int) -> None:
        self._done += lines
        if self._bar is not None:
            self._bar.update(lines)
        elif self._is_shown and time.monotonic() >= self._due:
            self._bar = require("tqdm").tqdm(
                total=self._total,
                initial=self._done,
                unit=" lines",
                leave=False,
                mininterval=0,  # it is cleared for each block of output, so it is drawn after each
                miniters=1,
            )

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
