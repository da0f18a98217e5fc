"""Tells a round's prefill from its decoding, on an engine that may run both in one step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from quantgate.engines.logprobs import Floats
from quantgate.engines.protocol import Completion

# The steps that give the decode rate have at least this share of the largest batch.
_NEARLY_FULL = 0.9
# The phases count as apart if they share no more than this part of the prefill time.
_APART = 0.01


class Phases:
    """A round's time in prefill and in decoding. With no timestamps, it has none in either."""

    def __init__(self, completions: Sequence[Completion]) -> None:
        timed = [(np.array(c.times), c.n_tokens) for c in completions if c.times]
        self._timed = timed if len(timed) == len(completions) else []
        starts, firsts, lasts = (np.sort([t[at] for t, _ in self._timed]) for at in (0, 1, -1))
        self._edges = np.unique([*starts, *firsts, *lasts])
        # How many requests are in each phase, from one edge to the next.
        begun, answered, ended = (
            np.searchsorted(times, self._edges[:-1], "right") for times in (starts, firsts, lasts)
        )
        self._prefilling, self._decoding = begun - answered, answered - ended

    @property
    def prefill_seconds(self) -> float | None:
        """The time in prefill. None if requests were decoding meanwhile."""
        whole = self._seconds(self._prefilling > 0)
        shared = self._seconds((self._prefilling > 0) & (self._decoding > 0))
        return whole if whole and shared <= _APART * whole else None

    @property
    def decode_only_seconds(self) -> float:
        return self._seconds((self._prefilling == 0) & (self._decoding > 0))

    @property
    def decode_rate(self) -> float | None:
        """Tokens a second in the steps that decode a full batch and prefill nothing.

        None if the timestamps are too coarse to single out such a step.
        """
        gaps = [
            (times[1:-1], times[2:], np.full(len(times) - 2, (tokens - 1) / (len(times) - 2)))
            for times, tokens in self._timed
            if tokens > 1 and len(times) > 2
        ]
        # Uneven answers that are timed only at their ends would give a figure only by chance.
        is_coarse = all(len(times) <= 3 for times, _ in self._timed)
        is_uneven = len({tokens for _, tokens in self._timed}) > 1
        if not gaps or not self._decoding.any() or (is_coarse and is_uneven):
            return None
        begins, ends, tokens = map(np.concatenate, zip(*gaps, strict=True))

        def within(counts: NDArray[np.int64]) -> Floats:
            """A count's integral over each gap between two tokens of a request."""
            total = np.append(0, np.cumsum(counts * np.diff(self._edges)))
            after, before = (np.interp(times, self._edges, total) for times in (ends, begins))
            return np.asarray(after - before)

        seconds = ends - begins
        batch = within(self._decoding) / np.maximum(seconds, 1e-12)
        is_pure = within(self._prefilling.clip(max=1)) <= _APART * seconds
        # Two tokens may arrive together. They count as long as the batch around them does.
        batch = np.where(seconds > 0, batch, np.interp(begins, self._edges[:-1], self._decoding))
        chosen = is_pure & (batch >= _NEARLY_FULL * self._decoding.max())
        time = seconds[chosen].sum()
        return float((batch * tokens)[chosen].sum() / time) if time else None

    def _seconds(self, where: NDArray[np.bool_]) -> float:
        return float(np.diff(self._edges)[where].sum())
