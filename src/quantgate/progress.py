"""Progress reports for slow work, and estimates of the time left."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Called often with a line of status. It decides for itself how often to show one.
Progress = Callable[[str], None]
# Called with how much of a job is done, and its total. Whole numbers count prompts.
StepProgress = Callable[[float, int], None]


def silent(status: str) -> None:
    pass


def ignore_steps(done: float, total: int) -> None:
    pass


def duration(seconds: float) -> str:
    """A length of time, as in "45 s", "3 min" or "1.5 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Countdown:
    """Words a job's progress, with the time left at the rate that it has shown so far."""

    def __init__(self) -> None:
        self._first = (time.monotonic(), 0.0)
        self._last = (0.0, 0)

    def describe(self, done: float, total: int) -> str:
        now, (last_done, last_total) = time.monotonic(), self._last
        if done < last_done or (last_total and total != last_total):  # Another job has begun.
            self._first = (now, done)
        self._last = (done, total)
        text = f"{done}/{total}" if isinstance(done, int) else f"{done / (total or 1):.1%}"
        began, done_then = self._first
        if not done_then < done < total:
            return text
        left = (now - began) * (total - done) / (done - done_then)
        return f"{text}, about {duration(left)} left" if left >= 1 else text


@contextmanager
def ticking(progress: Progress, status: str) -> Iterator[None]:
    """Repeat `status` while the body blocks in a call that reports nothing."""
    done = threading.Event()

    def tick() -> None:
        while not done.wait(1.0):
            progress(status)

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def wait(progress: Progress, seconds: float, status: str) -> None:
    """Sleep, and show `status` with the time left."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        progress(f"{status}, {duration(left)} left")
        time.sleep(min(left, 1.0))
