"""Turns timed rounds into figures of speed.

# Speed

Every round does the same work: fresh seeded prompts, the end token ignored, no prefix cache unless
you ask for one, and token counts checked. Your own prompts get two random tokens in front. Lengths
are drawn once, so every round and build gets the same. Time is taken in the engine's process, in
seconds. Rates are over the median round, and percentiles over all rounds. A round that does less
work, or has a failed request, is `invalid`.

- `output_tokens_per_second`: output tokens over the round's time, prefill included. It is
  `output_throughput` in `vllm bench serve`, and has the same name in GuideLLM.
- `total_tokens_per_second`: the same with the prompts' tokens, as `total_token_throughput`,
  GuideLLM's `tokens_per_second` or `llama-bench`'s `pp+tg`.
- `requests_per_second`: as `request_throughput`.
- `prefill_tokens_per_second`: prompt tokens over the time of prefill alone, as `llama-bench`'s
  `pp`. If requests were decoding meanwhile, it comes from a further round that stops at the first
  token.
- `decode_tokens_per_second`: the rate in steps that prefill nothing and decode at least nine tenths
  of the largest batch, as `tg` for one request. Where steps are not timed, it is what decoding adds
  to a round of prefill, which is noisy for long prompts and short answers.
- `ttft_p50`, `ttft_p95` or any other percentile: the time to the first token. It counts from when
  the request was due, where other tools count from when it was sent.
- `tpot_p50` and so on: a request's time from its first token to its last, over the tokens after the
  first. GuideLLM calls it `inter_token_latency_ms`.
- `itl_p50` and so on: each gap between two streamed chunks.
- `latency_p50` and so on: from when the request was due to its last token, as `e2el`.
- `goodput`, `slo_attainment`: the requests per second that meet every limit of the `slo`, and their
  share. As in `vllm bench`, the time includes the wait for the last answers, so a short round
  understates goodput.
- `max_request_rate`: the highest rate that meets the SLO, with `_low` and `_high`.
- `cost_per_million_tokens`: the price of a million output tokens, with the work on their prompts.
  For a sweep it is at `max_request_rate`, and has an interval. A load that misses the SLO has none.
- `joules_per_token`: the GPUs' energy over the output tokens. It needs a round of a second or more,
  on GPUs that are not shared.
- `relative_speed`: the output rate over the reference's in the same run. Its 95% interval, `_low`
  and `_high`, includes the spread of the rounds, 3% for the luck of a load, and up to twice any
  change in the machine's speed between the two timings. One round gives no interval, and a remote
  server can slow down unseen.
- `repeated_tokens`, `cache_hit_rate`: the share of prompt tokens that a perfect prefix cache would
  hold, and the share that the engine reports. Each round starts with a cold cache.
- `peak_memory_bytes`: torch's allocated bytes on CUDA, with any KV cache that vLLM keeps outside
  them, or the resident size on a CPU.
- `load_seconds`, `round_seconds`, `mean_round_seconds`, `round_spread`: the time to load, the
  median and the mean round, and the standard deviation of the rounds' log times.
- `requests`, `requests_in_flight`, `errors`, `request_rate`: the load that was sent. `input_tokens`
  and `output_tokens` are those of a round.
- `harness_overhead`: the share of the timed time that was spent outside the engine's own call.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quantgate.config.schema import ThroughputWorkload
from quantgate.config.throughput import COST, ENERGY, MAX_RATE, percentiles
from quantgate.core.payloads import Metrics
from quantgate.engines.logprobs import Floats
from quantgate.engines.protocol import Completion, Served
from quantgate.speed.requests import repeated_share

# The steps that give the decode rate have at least this share of the largest batch.
_NEARLY_FULL = 0.9
# The phases count as apart if they share no more than this part of the prefill time.
_APART = 0.01
# These are 0 when no request meets the SLO. That has no logarithm, and is worse than any figure.
SLO_RATES = ("goodput", MAX_RATE)
_NEXT_TO_NONE = 1e-6


class Phases:
    """A round's time in prefill and in decoding. With no timestamps, it has none in either."""

    def __init__(self, completions: Sequence[Completion]) -> None:
        # Each answer's timestamps, and its tokens after the first of them.
        timed = [(np.array(c.times), c.n_tokens - c.first_tokens) for c in completions if c.times]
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
            (times[1:-1], times[2:], np.full(len(times) - 2, tokens / (len(times) - 2)))
            for times, tokens in self._timed
            if tokens > 0 and len(times) > 2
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


@dataclass(frozen=True)
class Round:
    # Taken in the engine's process.
    seconds: float
    # Taken in the caller's process, so it includes sending and validating.
    wall_seconds: float
    prompts: Sequence[Sequence[int]]
    served: Served
    # Of another round, with prompts of the same lengths and a single token for each answer.
    prefill_only_seconds: float | None = None
    # The energy that the engine's GPUs used.
    joules: float | None = None

    @cached_property
    def phases(self) -> Phases:
        return Phases(self.served.completions)

    @property
    def input_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def output_tokens(self) -> int:
        return sum(completion.n_tokens for completion in self.served.completions)

    @property
    def prefill_rate(self) -> float | None:
        seconds = self.phases.prefill_seconds or self.prefill_only_seconds
        return self.input_tokens / seconds if seconds else None

    @property
    def decode_rate(self) -> float | None:
        """Tokens a second: from its steps, or else from the time that decoding adds to prefill."""
        if rate := self.phases.decode_rate:
            return rate
        seconds = self.phases.decode_only_seconds
        if self.prefill_only_seconds is not None:
            seconds = max(seconds, self.seconds - self.prefill_only_seconds)
        # Each request's first token comes out of prefill.
        tokens = self.output_tokens - len(self.prompts)
        return tokens / seconds if tokens and seconds else None


def speed_metrics(rounds: Sequence[Round]) -> Metrics:
    """The throughput of the median round. Every round has done the same work."""
    requests, given, made = len(rounds[0].prompts), rounds[0].input_tokens, rounds[0].output_tokens
    seconds = statistics.median(r.seconds for r in rounds)
    wall_seconds = sum(r.wall_seconds for r in rounds)
    log_seconds, joules = (
        [math.log(r.seconds) for r in rounds],
        median_rate(r.joules for r in rounds),
    )
    return {
        "output_tokens_per_second": made / seconds,
        "total_tokens_per_second": (given + made) / seconds,
        "requests_per_second": requests / seconds,
        "round_seconds": seconds,
        "mean_round_seconds": statistics.geometric_mean(r.seconds for r in rounds),
        "rounds": len(rounds),
        "round_spread": statistics.stdev(log_seconds) if len(rounds) > 1 else None,
        ENERGY: joules and joules / made,
        "requests": requests,
        "input_tokens": given,
        "output_tokens": made,
        "harness_overhead": wall_seconds / sum(r.seconds for r in rounds) - 1,
    }


def cache_metrics(rounds: Sequence[Round]) -> Metrics:
    """The share of prompt tokens that repeat, and the share that the engine found in its cache."""
    hits = sum(answer.cached_tokens for r in rounds for answer in r.served.completions)
    return {
        "repeated_tokens": repeated_share(rounds[0].prompts),
        "cache_hit_rate": hits / sum(r.input_tokens for r in rounds),
    }


def serving_metrics(rounds: Sequence[Round], workload: ThroughputWorkload) -> Metrics:
    """Percentiles of latency in seconds, and goodput, over the requests of all rounds."""
    answers = [answer for r in rounds for answer in r.served.completions]
    each, seconds = [*map(_latencies, answers)], sum(r.seconds for r in rounds)
    samples = {n: [one[n] for one in each if n in one] for n in ("ttft", "tpot", "latency")}
    samples["itl"] = [gap for answer in answers for gap in np.diff((answer.times or ())[1:])]
    metrics: Metrics = {
        f"{name}_p{level:g}": float(np.percentile(values, level)) if values else None
        for name, values in samples.items()
        for level in percentiles(workload)
    }
    if slo := workload.slo:
        good = sum(all(one.get(n, 0) <= limit for n, limit in slo.limits.items()) for one in each)
        metrics |= {"goodput": good / seconds, "slo_attainment": good / len(each)}
    return metrics | {
        "errors": 0,
        "client_cpu": sum(r.served.cpu_seconds for r in rounds) / seconds,
        "client_lag_seconds": max(r.served.lag_seconds for r in rounds),
    }


def token_cost(metrics: Metrics, price_per_hour: float, workload: ThroughputWorkload) -> Metrics:
    """The price of a million output tokens, at a load that the build can keep up within its SLO."""
    rate = metrics["requests_per_second"] or 0.0
    if workload.is_sweep:
        rate = metrics[MAX_RATE] or 0.0
    elif workload.slo and (metrics["slo_attainment"] or 0.0) < workload.slo.share:
        rate = 0.0
    each_hour = 3600 * rate * (metrics["output_tokens"] or 0) / workload.requests
    cost = 1e6 * price_per_hour / each_hour if each_hour else None
    found = {"price_per_hour": price_per_hour, COST: cost}
    for end, other_end in (("low", "high"), ("high", "low")):
        if cost and (bound := metrics.get(f"{MAX_RATE}_{other_end}")):
            found[f"{COST}_{end}"] = cost * rate / bound
    return found


def is_rate(name: str) -> bool:
    """Whether more of this metric is better."""
    return name in SLO_RATES or name.endswith("_per_second")


def cost(metrics: Metrics, name: str) -> float | None:
    """A metric on a log scale where more is worse. None if the engine does not report it."""
    value = metrics.get(name)
    if value is not None and name in SLO_RATES:
        return -math.log(max(value, _NEXT_TO_NONE))
    if value is None or value <= 0:
        return None
    return -math.log(value) if is_rate(name) else math.log(value)


def _latencies(answer: Completion) -> dict[str, float]:
    start, first, *later = answer.times or (math.nan, math.nan)
    last = later[-1] if later else first
    found = {"ttft": first - start, "latency": last - start}
    later_tokens = answer.n_tokens - answer.first_tokens
    return found | ({"tpot": (last - first) / later_tokens} if later_tokens > 0 else {})


def median_rate(rates: Iterable[float | None]) -> float | None:
    known = [rate for rate in rates if rate]
    return statistics.median(known) if known else None
