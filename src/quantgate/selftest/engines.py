"""Real engines, each with one thing wrong."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from quantgate.engines.engine import AnyPrompt, Engine
from quantgate.engines.protocol import Completion, Load, Tokens
from quantgate.matrix.sampling import Sampling

SLOWDOWN = 0.2
_RUNNING_SECONDS = 0.05


class DroppedFirstToken(Engine):
    """As a server that strips BOS would. quantgate still believes that it sent every token."""

    def _encode(self, prompts: Sequence[AnyPrompt], added: Sequence[int]) -> list[Tokens]:
        return [tokens[1:] or tokens for tokens in super()._encode(prompts, added)]


class CutLongPrompts(Engine):
    """As with too short an attention window: only the longest fifth of the prompts suffer."""

    _longest_whole: int | None = None

    def _encode(self, prompts: Sequence[AnyPrompt], added: Sequence[int]) -> list[Tokens]:
        encoded = super()._encode(prompts, added)
        if self._longest_whole is None and encoded:
            self._longest_whole = sorted(map(len, encoded))[len(encoded) * 4 // 5 - 1]
        limit = self._longest_whole or 0
        return [t if len(t) <= limit else t[-max(len(t) // 4, 1) :] for t in encoded]


class LeakedPenalty(Engine):
    """As when a model's own generation settings override the request's."""

    def generate_timed(
        self, prompts: Sequence[AnyPrompt], sampling: Sampling, doing: str = "generating"
    ) -> tuple[list[Completion], float]:
        return super().generate_timed(prompts, replace(sampling, repetition_penalty=1.1), doing)


class CoarseKeys(Engine):
    adapter = "quantgate.engines.transformers.faulty:CoarseKeysAdapter"


class Slowed(Engine):
    """Its processes are stopped for part of every 60 ms, so timed work takes a fifth longer."""

    @contextmanager
    def timing(self, load: Load) -> Iterator[None]:
        done = threading.Event()
        with super().timing(load):
            thread = threading.Thread(target=self._throttle, args=(done,), daemon=True)
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()

    def _throttle(self, done: threading.Event) -> None:
        pause = self._loaded.remote.group.pauser()
        start, stopped = time.perf_counter(), 0.0
        while not done.wait(_RUNNING_SECONDS):
            # From the totals, so that a sleep that overshoots is made up for.
            began = time.perf_counter()
            pause(max(0.0, SLOWDOWN * (began - start - stopped) - stopped))
            stopped += time.perf_counter() - began
