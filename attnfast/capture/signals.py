"""Keeps a capture from swallowing what a signal handler raises, such as a timeout."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def raising_at_the_end() -> Iterator[None]:
    """Delay a handler's first exception to the block's end, so Dynamo is never half imported."""
    raised: list[BaseException] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = signal.valid_signals() if is_main else ()
    handlers: dict[int, Any] = {x: own for x in numbers if callable(own := signal.getsignal(x))}

    def handle(number: int, frame: Any) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            raised.append(error)
            if len(raised) > 1:
                raise

    try:
        for number in handlers:
            signal.signal(number, handle)
        yield
    finally:
        for number in [x for x in handlers if signal.getsignal(x) is handle]:
            signal.signal(number, handlers[number])
        if raised:
            raise raised[0]
