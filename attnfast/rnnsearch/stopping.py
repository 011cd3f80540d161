"""Hold back Ctrl-C, SIGTERM and SIGHUP until training has saved a checkpoint."""

import signal
import threading
import time
from typing import Any, Self

_REPEAT_SECONDS = 0.5  # a launcher may pass on a Ctrl-C that the terminal has sent already


class HeldSignals:
    """Within this block the first signal only sets `pending`. A second Ctrl-C acts at once.

    A second SIGTERM does not, since a scheduler and torchrun each send one.
    """

    def __init__(self) -> None:
        self.pending = 0
        self._since = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.pending and kind is None:
            self.deliver(self.pending)

    def deliver(self, number: int) -> None:
        """Do what the signal would have done. This returns only if the caller's handler does."""
        self.pending = 0
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        else:
            raise SystemExit(128 + number)

    def _hold(self, number: int, _: object) -> None:
        if not self.pending:
            self.pending, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _REPEAT_SECONDS:
            self.deliver(number)
