"""Searches for the highest request rate at which a server meets its SLO.

# Load

- `concurrency = N` is a closed loop: N requests are in flight, and each answer brings the next
  request. It is gated by default on `output_tokens_per_second`, as is a workload with no load.
- `request_rate = R` is an open loop: requests arrive at seeded Poisson times, whether or not the
  server keeps up. The times are the same in every round, and their mean rate is exactly R. It is
  gated on `latency_p50`, and has no prefill or decode rate. Waiting for a `concurrency`, if both
  are set, counts as latency.
- `request_rate = "logged"` is the same, at the times of a log, and shares prefixes as the log does.
- `request_rate = "sweep"` is gated on `max_request_rate`.

A sweep first sends all the requests at once, to find the rate that saturates the server. It halves
that rate up to four times until the SLO is met, and then bisects to within 5%. It fails if no rate
meets the SLO. The search is made `rounds` times with other arrival times, and `max_request_rate` is
the mean. Each rate takes one round, so the lowest can take 16 times as long as the first. The
latency figures are those at the rate that was found.

A note says when the client was busy for over half of the time, or sent a request late.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from quantgate.config.throughput import MAX_RATE
from quantgate.core.payloads import Metrics
from quantgate.core.speeds import margin_of

# A search narrows its answer to within this factor.
_RESOLUTION = 1.05
# The lowest rate that is tried, as a share of the saturated rate.
_LOWEST = 1 / 16
# The first step from the answer of an earlier search. Each further step is the square of the last.
_NEAR = 1.1


class Search(NamedTuple):
    # 0 if no rate meets the SLO.
    rate: float
    # The metrics at each rate that was tried.
    tried: dict[float, Metrics]


def search(
    run: Callable[[float], Metrics], share: float, saturated: float, near: float | None = None
) -> Search:
    """Find the highest rate at which `share` of the requests meet the SLO.

    `run` times one round at a rate. Above `saturated` the queue grows without end, though a short
    round may not show it. `near` is the answer of an earlier search.
    """
    tried: dict[float, Metrics] = {}
    lowest, rate, step = _LOWEST * saturated, near or saturated, _NEAR if near else 2.0
    good, bad = 0.0, math.inf
    while good < saturated and bad > max(lowest, good * _RESOLUTION):
        tried[rate] = run(rate)
        good, bad = (rate, bad) if (tried[rate]["slo_attainment"] or 0) >= share else (good, rate)
        if good and math.isfinite(bad):
            rate = math.sqrt(good * bad)
        else:
            rate = min(rate * step, saturated) if good else max(rate / step, lowest)
            step = min(step**2, 2.0)
    return Search(good, tried)


def sweep_metrics(searches: Sequence[Search], round_spread: float | None) -> Metrics:
    """The mean of the searches with its 95% interval, and the latencies of the middle one."""
    middle = sorted(searches, key=lambda one: one.rate)[len(searches) // 2]
    rates = [one.rate for one in searches]
    mean = statistics.fmean(rates)
    metrics = middle.tried[middle.rate or min(middle.tried)] | {MAX_RATE: mean}
    if len(rates) < 2 or not mean:
        return metrics
    # Searches that all end at the saturated rate are only as sure as that is.
    spread = max(statistics.stdev(rates) / mean, round_spread or 0.0)
    margin = margin_of(spread / math.sqrt(len(rates)), len(rates) - 1)
    return metrics | {
        f"{MAX_RATE}_low": mean / math.exp(margin),
        f"{MAX_RATE}_high": mean * math.exp(margin) * _RESOLUTION,
    }
