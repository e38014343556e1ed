"""Saying what a long wait is for. A short one says nothing."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

FIRST_PAUSE, LONGEST_PAUSE = 3.0, 30.0  # in seconds; each pause is twice the one before


@contextmanager
def reporting(activity: Callable[[], str]) -> Iterator[None]:
    """Log `activity()` now and then while the block runs. Another thread calls it, so it must only read."""
    finished, start = threading.Event(), time.monotonic()

    def report() -> None:
        pause = FIRST_PAUSE
        while not finished.wait(pause):
            logging.getLogger("tq_hf").warning(f"tq-hf: {activity()} ({time.monotonic() - start:.0f} s so far)")
            pause = min(2 * pause, LONGEST_PAUSE)

    reporter = threading.Thread(target=report, name="tq-hf progress", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()
