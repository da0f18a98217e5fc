"""Saying what is going on during slow work."""

import threading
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
