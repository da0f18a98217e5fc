"""Expands and checks the `[[throughput]]` tables, and says which metrics each can be gated on."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import get_args

from msgspec import structs

from quantgate.config.schema import Range, Rate, ThroughputWorkload
from quantgate.errors import InputError, located, nearest

SPEED = "output_tokens_per_second"
PHASE_RATES = ("prefill_tokens_per_second", "decode_tokens_per_second")
THROUGHPUTS = (SPEED, "total_tokens_per_second", "requests_per_second")
MAX_RATE = "max_request_rate"
COST = "cost_per_million_tokens"
ENERGY = "joules_per_token"
# Other tools take an SLO in milliseconds. From these figures up, it was surely meant so.
_SURELY_MILLISECONDS = {"ttft": 200, "tpot": 10, "itl": 10, "latency": 2000}
_SPANS = ("ttft", "tpot", "itl", "latency")
_USUAL_PERCENTILES = (50, 90, 95, 99)
_PERCENTILE = re.compile(rf"(?:{'|'.join(_SPANS)})_p(100|[1-9]?\d(?:\.\d{{0,3}}[1-9])?)")


def percentile_of(metric: str) -> float | None:
    """99.9 for `ttft_p99.9`. None for a metric that is no latency."""
    found = _PERCENTILE.fullmatch(metric)
    return float(found[1]) if found else None


def percentiles(workload: ThroughputWorkload) -> list[float]:
    """Those at which its latencies are reported."""
    return sorted({*_USUAL_PERCENTILES, *workload.percentiles})


def expand(
    workloads: Iterable[ThroughputWorkload], gated: Sequence[str] = ()
) -> dict[str, ThroughputWorkload]:
    """Check the workloads, and expand each into one level for each rate and concurrency.

    `gated` are the metrics that the user listed under [speed].
    """
    _check_names(gated, [*get_args(Rate), "peak_memory_bytes"], "speed, metrics")
    named: dict[str, ThroughputWorkload] = {}
    for level in (level for workload in workloads for level in _levels(workload)):
        asked = (percentile_of(metric) for metric in (*gated, *level.max_seconds))
        more = [one for one in asked if one is not None]
        level = structs.replace(level, percentiles=[*level.percentiles, *more])
        if named.setdefault(level.name.casefold(), level) != level:
            raise InputError(f"two throughput workloads are named {level.name!r}: set `name`")
        with located(f"throughput {level.name!r}"):
            _check(level)
    return {level.name: level for level in named.values()}


def table_name(level: ThroughputWorkload) -> str:
    """The name of the `[[throughput]]` table that a load level was expanded from."""
    return level.name.removesuffix(_suffix(level))


def gated_metrics(workload: ThroughputWorkload, listed: Sequence[str]) -> list[str]:
    """The metrics to gate: those of `[speed] metrics` that apply, or the workload's main one."""
    if chosen := [metric for metric in listed if metric in _gateable(workload)]:
        return chosen
    if workload.is_sweep:
        return [MAX_RATE]
    return ["latency_p50" if workload.is_paced else SPEED]


def idle_metrics(workloads: Sequence[ThroughputWorkload], listed: Sequence[str]) -> Iterator[str]:
    """A sentence for each metric that the user listed, and that can never fail."""
    for metric in listed:
        if workloads and all(metric not in _gateable(workload) for workload in workloads):
            yield f"`metrics` under [speed] lists {metric}, on which no workload can be gated."


def likely_milliseconds(workloads: Sequence[ThroughputWorkload]) -> Iterator[str]:
    """A warning for each limit in seconds that is so long that milliseconds were likely meant."""
    limits = {item for workload in workloads for item in workload.max_seconds.items()}
    for metric, limit in sorted(limits):
        if limit >= _SURELY_MILLISECONDS[metric.partition("_")[0]]:
            yield f"`max_seconds` allows {metric} {limit:g} s. For ms, write {limit / 1000:g}."


def _gateable(workload: ThroughputWorkload) -> set[str]:
    """At a fixed rate, throughput is that rate. A sweep's latency is at a rate of its own."""
    if workload.is_sweep:
        return {"peak_memory_bytes", *THROUGHPUTS, MAX_RATE}
    return {
        "peak_memory_bytes",
        *(() if workload.is_paced else (*THROUGHPUTS, *PHASE_RATES)),
        *(_latencies(percentiles(workload)) if workload.is_served else ()),
        *(["goodput"] if workload.slo else ()),
    }


def _latencies(levels: Iterable[float]) -> list[str]:
    return [f"{span}_p{level:g}" for level in levels for span in _SPANS]


def _check_names(metrics: Iterable[str], others: Sequence[str], place: str) -> None:
    for metric in metrics:
        if metric not in others and percentile_of(metric) is None:
            advice = nearest(metric, [*others, *_latencies(_USUAL_PERCENTILES)])
            raise InputError(f"{place}: unknown metric {metric!r}. {advice}")


def _levels(workload: ThroughputWorkload) -> Iterator[ThroughputWorkload]:
    given = workload.request_rate, workload.concurrency
    for rate, streams in product(*(one if isinstance(one, list) else [one] for one in given)):
        level = structs.replace(workload, request_rate=rate, concurrency=streams)
        yield structs.replace(level, name=workload.name + _suffix(level))


def _suffix(level: ThroughputWorkload) -> str:
    rate = f"-r{level.rate:g}" if level.rate else ""
    return f"{rate}-c{level.streams}" if level.streams else rate


def _check(workload: ThroughputWorkload) -> None:
    _ = workload.sampling  # Building it checks the sampling keys.
    _check_lengths(workload)
    _check_log(workload)
    _check_names(workload.max_seconds, (), "max_seconds")
    if not workload.is_served and (workload.slo or workload.max_seconds):
        key = "slo" if workload.slo else "max_seconds"
        raise InputError(f"`{key}` is for latency, which needs `concurrency` or `request_rate`")
    if workload.streams and workload.streams > workload.requests:
        raise InputError(
            f"a concurrency of {workload.streams} needs at least that many `requests`, "
            f"not {workload.requests}"
        )
    if workload.slo and not workload.slo.limits:
        raise InputError("`slo` needs a limit on `ttft`, `tpot` or `latency`")
    for name, limit in (workload.slo.limits if workload.slo else {}).items():
        if limit >= _SURELY_MILLISECONDS[name]:
            raise InputError(f"`slo` is in seconds: for {limit:g} ms, write {limit / 1000:g}")
    if workload.is_sweep and not workload.slo:
        raise InputError("a sweep finds the highest rate that meets an `slo`, so it needs one")
    if workload.is_sweep and workload.max_seconds:
        raise InputError("a sweep's limits on latency go in `slo`, not in `max_seconds`")
    needs = {"goodput": "an `slo`, and no sweep", MAX_RATE: 'request_rate = "sweep"'}
    for metric in workload.at_least:
        if metric not in _gateable(workload):
            need = needs.get(metric, "a workload with no `request_rate`")
            raise InputError(f"`at_least` names {metric}, which needs {need}")
    if workload.rate and workload.at_least.get("goodput", 0) >= workload.rate:
        raise InputError(
            "goodput is always below the `request_rate`, so `at_least` cannot be met. To ask that "
            "nearly all requests meet the `slo`, set its `attainment`."
        )


def _check_log(workload: ThroughputWorkload) -> None:
    for key in ("request_rate", "shared_prefix"):
        if getattr(workload, key) == "logged" and not (workload.prompts or workload.lengths):
            raise InputError(f'{key} = "logged" needs a log, in `prompts` or in `lengths`')
    if workload.is_replay and workload.random_seed is not None:
        raise InputError(
            "a random subset of a log has a lower rate than the log: leave out `subset`"
        )
    if workload.prefixes > 1 and workload.shared_prefix in (None, 0, "logged"):
        raise InputError("`prefixes` needs a number of tokens in `shared_prefix`")


def _check_lengths(workload: ThroughputWorkload) -> None:
    if workload.prompts and workload.input_len:
        raise InputError("input_len is for synthetic prompts; leave out either it or `prompts`")
    if workload.lengths and (workload.prompts or workload.input_len or workload.output_len):
        raise InputError("`lengths` takes the place of `prompts`, `input_len` and `output_len`")
    if workload.output_len == "logged" and not workload.prompts:
        raise InputError('output_len = "logged" needs `prompts`: a log with the answers in it')
    for length in (workload.input_len, workload.output_len):
        if isinstance(length, Range) and length.min > length.max:
            raise InputError(f"a length's `min` of {length.min} is above its `max` of {length.max}")
