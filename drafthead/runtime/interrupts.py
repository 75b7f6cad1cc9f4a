"""Let work reach a safe point before Ctrl-C ends it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C or SIGTERM only sets the event, for the caller to save and stop. A second Ctrl-C ends it at once.

    SIGTERM never counts as the second: `accelerate launch` follows every Ctrl-C with one.
    """
    requested, presses = threading.Event(), count()

    def handle(number: int, _frame: object) -> None:
        requested.set()
        if number == signal.SIGINT and next(presses):
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
