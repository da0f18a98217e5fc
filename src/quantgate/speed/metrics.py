"""From timed rounds to figures of speed."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy

from quantgate.engines.protocol import Completion
from quantgate.verdicts.check import Metrics

SPEED = "output_tokens_per_second"
PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Round:
    # Taken in the engine's process.
    seconds: float
    # Taken in the caller's process, so it includes sending and validating.
    wall_seconds: float
    prompts: Sequence[Sequence[int]]
    completions: Sequence[Completion]
    # The processor time of a streaming client.
    client_seconds: float = 0.0


def speed_metrics(rounds: Sequence[Round]) -> Metrics:
    """Rates are over the median round. Every round has done the same work."""
    requests = len(rounds[0].prompts)
    given = sum(map(len, rounds[0].prompts))
    made = sum(completion.n_tokens for completion in rounds[0].completions)
    seconds = statistics.median(r.seconds for r in rounds)
    return {
        "output_tokens_per_second": made / seconds,
        "total_tokens_per_second": (given + made) / seconds,
        "requests_per_second": requests / seconds,
        "prefill_tokens_per_second": _phase_rate(rounds, 0, given),
        # Each request's first token comes out of prefill.
        "decode_tokens_per_second": _phase_rate(rounds, 1, made - requests),
        "round_seconds": seconds,
        "rounds": len(rounds),
        "requests": requests,
        "input_tokens": given,
        "output_tokens": made,
        "harness_overhead": sum(r.wall_seconds for r in rounds) / sum(r.seconds for r in rounds)
        - 1,
    }


def latency_metrics(rounds: Sequence[Round]) -> Metrics:
    """Percentiles in seconds, over the streamed requests of all rounds."""
    timed = [(c.times, c.n_tokens) for r in rounds for c in r.completions if c.times]
    samples = {
        "ttft": [first - start for (start, first, _), _ in timed],
        "tpot": [(last - first) / (n - 1) for (_, first, last), n in timed if n > 1],
        "latency": [last - start for (start, _, last), _ in timed],
    }
    return {
        **{
            f"{name}_p{level}": float(numpy.percentile(values, level)) if values else None
            for name, values in samples.items()
            for level in PERCENTILES
        },
        "errors": 0,
        "client_cpu": sum(r.client_seconds for r in rounds) / sum(r.seconds for r in rounds),
    }


def cost(metrics: Metrics, name: str) -> float | None:
    """A metric on a log scale where more is worse. None if the engine does not report it."""
    value = metrics.get(name)
    if value is None or value <= 0:
        return None
    return -math.log(value) if name.endswith("_per_second") else math.log(value)


def _phase_rate(rounds: Sequence[Round], phase: int, tokens: int) -> float | None:
    """Tokens over the time in which at least one request was in that phase."""
    seconds = statistics.median(
        _covered((c.times[phase], c.times[phase + 1]) for c in r.completions if c.times)
        for r in rounds
    )
    return tokens / seconds if tokens and seconds else None


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
