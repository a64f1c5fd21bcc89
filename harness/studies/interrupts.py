"""Ctrl-C and SIGTERM during a run ask it to stop in good order. A second one stops it at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferring_interrupts(stop: threading.Event) -> Iterator[threading.Event]:
    """Yields an event that says whether one came."""
    came = threading.Event()

    def on_signal(*_: object) -> None:
        if came.is_set():
            raise KeyboardInterrupt
        came.set()
        stop.set()

    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield came
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
