"""Puts the speed gates into words, and adds the caveats of a timing."""

import math
from collections.abc import Iterator

from quantgate.config.throughput import MAX_RATE, SPEED
from quantgate.core.payloads import (
    GpuCondition,
    HistoryBasis,
    PairBasis,
    SavedTimingBasis,
    SpeedPayload,
)
from quantgate.core.results import Check
from quantgate.core.rule import GREEN, GateResult
from quantgate.report.figures import Wording, count, rate
from quantgate.speed.gates import MOST_DISTURBED_RUNS
from quantgate.speed.metrics import SLO_RATES, is_rate

_NAMES = {
    SPEED: "speed",
    "peak_memory_bytes": "peak memory",
    MAX_RATE: "the highest rate that meets the SLO",
    "slo_attainment": "the share of requests that meet the SLO",
}
# Python runs one thread at a time, so a client that is busy for this share of a round delays it.
_BUSY_CLIENT = 0.5
# A client is late enough to mention at this share of the median time to first token, or 20 ms.
_LATE_CLIENT, _LEAST_LAG = 0.2, 0.02
# An open loop that reaches under this share of its rate is worth a mention.
_SHORT_ROUND = 0.8
_GPU_CONDITIONS: dict[GpuCondition, str] = {
    "hot": "throttled by heat",
    "slowed": "slowed by its hardware's protection",
    "clocks_set": "set to lower clocks",
    "power_limited": "set to a power limit below its default",
    "shared": "shared with another process",
}


def around(wordings: list[Wording], check: Check) -> list[Wording]:
    """The wordings of a timing's gates, with what concerns the timing as a whole."""
    findings = [gpu_state(check)] if check.verdict != "pass" and check.gates else []
    history = (check.payload_as(SpeedPayload) or SpeedPayload()).history
    in_a_row, advice = history.disturbed_runs if history else 0, ""
    if check.update == "stored":
        findings.append("accepted as the new baseline")
    elif check.verdict == "measured" and not check.gates:
        findings.append("not gated, since it has no limit and no history")
    elif check.verdict == "measured" and in_a_row:
        findings.append("not gated, since the machine was not at its usual speed")
        advice = (
            f"{MOST_DISTURBED_RUNS + 1} such runs in a row are red, and this is number {in_a_row}."
        )
    elif check.verdict == "measured" and all(gate.value is not None for gate in check.gates):
        findings.append("not gated, since timings as noisy as these need a longer history")
    elif check.verdict == "inconclusive" and in_a_row:
        advice = (
            f"The machine has not been at its usual speed for {in_a_row} runs in a row. Stop other "
            "work on it, or if it will stay so, use --accept-speed."
        )
    elif check.verdict == "inconclusive" and history and _has_noisy_history(check):
        advice = (
            "The history's timings vary too much for this limit. Use a quieter machine or more "
            "`rounds`, or raise `min_change` under [speed]."
        )
    first = [Wording(_headline(check))] if check.verdict in GREEN else []
    return [*first, *wordings, *map(Wording, findings), Wording("", advice=advice)]


def gpu_state(check: Check) -> str:
    """What slowed the GPU during a timing. Empty if nothing did."""
    states = [_GPU_CONDITIONS[name] for name in (check.timing.gpu if check.timing else ())]
    return f"the GPU was {' and '.join(states)}" if states else ""


def _has_noisy_history(check: Check) -> bool:
    undecided = (gate for gate in check.gates if gate.verdict == "inconclusive")
    return any(isinstance(g.basis, HistoryBasis) and check.metrics.get(g.metric) for g in undecided)


def _headline(check: Check) -> str:
    get = check.metrics.get
    text = f"{rate(get(SPEED))} output tokens/s"
    if get(MAX_RATE):
        low, high = get(f"{MAX_RATE}_low"), get(f"{MAX_RATE}_high")
        most = f"{get(MAX_RATE):.3g} requests/s" + (f" [{low:.3g}, {high:.3g}]" if low else "")
        return f"meets the SLO at up to {most}; {text} when saturated"
    if get("goodput") is not None:
        text += f", goodput {get('goodput'):.3g} requests/s"
    return f"{text}, median latency {get('latency_p50'):.3g} s" if get("request_rate") else text


def notes(check: Check, payload: SpeedPayload) -> Iterator[str]:
    """The caveats of a timing."""
    gpu = (
        [f"{gpu_state(check)}, so the build may be faster than shown."] if gpu_state(check) else []
    )
    for note in (
        *gpu,
        *_cache_notes(check),
        *_client_notes(check),
        *_slo_notes(check, payload),
        *_pair_notes(payload),
    ):
        yield f"{check.variant}, {check.workload}: {note}"
    yield from payload.history.problems if payload.history else ()


def _cache_notes(check: Check) -> Iterator[str]:
    repeated, hits = check.metrics.get("repeated_tokens"), check.metrics.get("cache_hit_rate")
    if repeated is None:
        return
    text = f"{repeated:.0%} of the prompt tokens repeat a prefix"
    if hits or repeated < 0.01:
        yield f"{text}, and {hits or 0:.0%} came from the prefix cache."
    else:
        yield (
            f"{text}, but no cache hit was reported. Either the prefix cache is off, or the "
            "server does not report hits: vLLM's needs --enable-prompt-tokens-details."
        )


def _client_notes(check: Check) -> Iterator[str]:
    get = check.metrics.get
    busy, lag = get("client_cpu") or 0, get("client_lag_seconds") or 0
    if busy > _BUSY_CLIENT:
        yield (
            f"the client was busy for {busy:.0%} of the time, so it may be the bottleneck and the "
            "server faster than shown."
        )
    if lag > max(_LATE_CLIENT * (get("ttft_p50") or 0), _LEAST_LAG):
        yield f"the client sent a request {1000 * lag:,.0f} ms late. That counts as latency."
    requests, in_flight = get("requests") or 0, get("requests_in_flight")
    if in_flight and in_flight < requests:
        yield (
            f"only {in_flight} of the {requests} requests were in flight at once, so the server "
            "may be faster than shown. To send more, raise the argument `workers`, or set "
            "`concurrency`."
        )


def _slo_notes(check: Check, payload: SpeedPayload) -> Iterator[str]:
    if payload.slo_share is None:
        return
    get = check.metrics.get
    met, answered, sent = get("slo_attainment"), get("requests_per_second"), get("request_rate")
    is_gated = payload.sweep or any(gate.metric == "slo_attainment" for gate in check.gates)
    if met is not None and met < payload.slo_share and not is_gated:
        yield f"{met:.0%} of requests met the SLO. To fail on that, set its `attainment`."
    if answered and sent and answered < _SHORT_ROUND * sent:
        yield (
            f"{answered:.3g} of {sent:g} requests a second were answered, which caps goodput. "
            "Either the server is saturated, or the wait for the last answers is a large part of "
            "the round: then raise `requests`."
        )
    if payload.sweep and payload.level and payload.level.concurrency:
        most = payload.level.concurrency
        yield f"the sweep had at most {most} requests in flight, as `concurrency` says."
    if get(MAX_RATE) and math.isclose(get(MAX_RATE) or 0, answered or 0):
        yield (
            f"the SLO is met even at the rate that saturates the server with {get('requests')} "
            "requests. With more `requests` it may sustain a higher one."
        )


def _pair_notes(payload: SpeedPayload) -> Iterator[str]:
    for build, pairs in payload.interleaved.items():
        way = "in sleep mode" if pairs.mode == "asleep" else "by reloading both"
        if pairs.fell_back:
            yield f"it was timed against {build} again {way}, because: {pairs.fell_back}"
        elif pairs.mode == "reloaded" and pairs.keep_loaded:
            yield f"{build} did not fit in memory beside it, so the two were timed {way}."


def wording(gate: GateResult, check: Check) -> Wording:
    """Why a speed gate got its verdict, and what it could have detected."""
    if isinstance(gate.basis, SavedTimingBasis):
        if gate.verdict == "pass":
            return Wording("within the limits against the saved timing")
        return Wording(f"slower than the saved timing: {gate.basis.failure}")
    is_zero = gate.value is not None and check.metrics.get(gate.metric) == 0
    if is_zero and gate.verdict not in ("pass", "fail"):
        advice = "Lower the load, or relax the `slo`."
        return Wording(f"{_metric(gate)} is 0, so it cannot get worse", advice=advice)
    if isinstance(gate.basis, PairBasis):
        return (_speedup if gate.name == "speedup" else _slowdown)(gate, gate.basis)
    if isinstance(gate.basis, HistoryBasis):
        return (_speed_creep if gate.name == "speed_creep" else _speed_step)(gate, gate.basis)
    return _speed_limit(gate, check) if gate.name == "speed_limit" else _too_few_runs(gate, check)


def _speed_limit(gate: GateResult, check: Check) -> Wording:
    metric, best_of = gate.metric, _best_of(gate.sample_size or 1)
    if metric == MAX_RATE and not gate.value:
        lowest = (check.payload_as(SpeedPayload) or SpeedPayload()).sweep[0]
        return Wording(
            f"no rate meets the SLO: even at {lowest['request_rate']:.3g} requests/s, only "
            f"{lowest['slo_attainment']:.0%} of the requests do, with a median ttft of "
            f"{lowest['ttft_p50']:.3g} s and latency of {lowest['latency_p50']:.3g} s{best_of}"
        )
    if gate.limit_source != "user":  # A sweep's own limit, that some rate meets the SLO.
        return Wording("")
    value, limit = _amount(metric, gate.value or 0.0), _amount(metric, gate.limit or 0.0)
    if not is_rate(metric) and metric != "slo_attainment":
        text = f"{_metric(gate)} is {value} (the limit is {limit}){best_of}"
        return Wording(text, f"{_metric(gate)} over {limit}")
    text = f"{_metric(gate)} is {value} (at least {limit} is required)"
    if metric == "goodput":
        text += f", with {check.metrics['slo_attainment']:.0%} of the requests within the SLO"
    return Wording(text + best_of, f"{_metric(gate)} under {limit}")


def _amount(metric: str, value: float) -> str:
    if metric == "slo_attainment":
        return f"{value:.1%}"
    if metric.endswith("_bytes"):
        return f"{value / 2**30:.3g} GiB"
    if not is_rate(metric):
        return f"{value:.3g} s"
    return f"{rate(value)} tokens/s" if "tokens" in metric else f"{value:.3g} requests/s"


def _too_few_runs(gate: GateResult, check: Check) -> Wording:
    parts = [f"the history needs {count(gate.more_needed or 0, 'more run')}"]
    history = (check.payload_as(SpeedPayload) or SpeedPayload()).history
    if history and history.other_work:
        parts.append(f"{history.other_work} earlier runs had another workload")
    if history and history.other_hardware:
        parts.append(f"{history.other_hardware} earlier runs ran on other hardware")
    if gate.metric in SLO_RATES:
        parts.append("only runs with the same `slo` count")
    return Wording(f"{_metric(gate)} is not gated yet: {'; '.join(parts)}")


def _speed_step(gate: GateResult, basis: HistoryBasis) -> Wording:
    """The figure as measured, what was allowed for the machine, and the limits on what is left."""
    text = f"{_metric(gate)} is {_ratio(gate, basis.measured)} that of the last "
    text += count(gate.sample_size or 0, "run")
    text += f", when timed {basis.runs} times" if basis.runs > 1 else ""
    if _ratio(gate, basis.measured) != _ratio(gate, gate.value):
        text += (
            f"; a machine at {1 / (1 + basis.machine):.2f}x its usual speed explains "
            f"{_ratio(gate, basis.allowed_for)}, which leaves {_ratio(gate, gate.value)}"
        )
    worse = "under" if is_rate(gate.metric) else "over"
    limits = []
    if basis.fails_above is not None:
        limits.append(f"fails {worse} {_ratio(gate, basis.fails_above)}")
    if basis.passes_up_to is not None and gate.verdict not in ("pass", "fail"):
        limits.append(f"needs {_ratio(gate, basis.passes_up_to)} to pass")
    detectable = f"{_metric(gate)} at {_ratio(gate, gate.min_detectable)} that of earlier runs"
    text += f" (it {' and '.join(limits)})" if limits else ""
    return Wording(text, "" if basis.fails_above is None else detectable)


def limit_as_ratio(gate: GateResult) -> str:
    """For a table: a failed gate's figure as a multiple of its baseline, and where it fails."""
    if isinstance(gate.basis, PairBasis):
        return f"{_ratio(gate, gate.value)} that of {gate.basis.against}"
    text = f"{_ratio(gate, gate.value)} its history"
    if isinstance(gate.basis, HistoryBasis) and gate.name == "speed_step":
        text += f", limit {_ratio(gate, gate.basis.fails_above)}"
    return text


def _speed_creep(gate: GateResult, basis: HistoryBasis) -> Wording:
    if gate.verdict == "pass":
        return Wording("")
    verb = "has" if gate.verdict == "fail" else "may have"
    return Wording(
        f"{_metric(gate)} {verb} worsened gradually: in the last {gate.sample_size} runs it is "
        f"{_ratio(gate, gate.value)} that of the first runs {_interval(gate)}, after allowing for "
        "the machine"
    )


def _slowdown(gate: GateResult, basis: PairBasis) -> Wording:
    other, metric = basis.against, _metric(gate)
    if gate.value is None:
        return Wording(f"against {other}, {metric}: too few pairs were timed")
    return Wording(
        f"{metric} is {_ratio(gate, gate.value)} that of {other} {_interval(gate)}, in "
        f"{gate.sample_size} pairs of alternating timings",
        f"{metric} at {_ratio(gate, gate.min_detectable)} that of {other}",
        _if_undecided(gate, basis),
    )


def _speedup(gate: GateResult, basis: PairBasis) -> Wording:
    if gate.value is None:
        return Wording("too few pairs were timed against the reference")
    pairs = f" in {gate.sample_size} pairs of timings" if gate.sample_size else ""
    return Wording(
        f"it runs at {gate.value:.2f}x the reference's speed{pairs} ({gate.limit:g}x is required)",
        f"a speed-up under {gate.min_detectable:.2f}x",
        _if_undecided(gate, basis),
    )


def _if_undecided(gate: GateResult, basis: PairBasis) -> str:
    if gate.verdict in ("pass", "fail"):
        return ""
    if basis.by_loads:
        changes = ", ".join(f"{one:+.0%}" for one in basis.by_loads)
        return (
            f"On separate loads of the two builds, its time differed by {changes}. If those agree, "
            "raise `max_pairs`, and if not, set keep_loaded = false."
        )
    return f"About {gate.more_needed} more pairs would decide it." if gate.more_needed else ""


def _metric(gate: GateResult) -> str:
    return _NAMES.get(gate.metric, gate.metric)


def _ratio(gate: GateResult, worsening: float | None) -> str:
    """The metric as a multiple of its baseline. A gate's figure is a rise in time or size."""
    cost = max(1 + (worsening or 0.0), 1e-6)
    ratio = 1 / cost if is_rate(gate.metric) else cost
    if ratio < 0.01:
        return "under 0.01x"
    return "over 100x" if ratio > 100 else f"{ratio:.2f}x"


def _interval(gate: GateResult) -> str:
    bounds = [_ratio(gate, bound) for bound in gate.interval or () if bound is not None]
    return f"(interval: {' to '.join(reversed(bounds) if is_rate(gate.metric) else bounds)})"


def _best_of(runs: int) -> str:
    return f", in the best of {runs} runs" if runs > 1 else ""
