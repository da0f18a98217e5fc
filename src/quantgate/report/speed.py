"""Puts the speed gates into words, and adds the caveats of a timing."""

from collections.abc import Callable, Iterator

from quantgate.config.throughput import MAX_RATE, SPEED
from quantgate.report.figures import rate
from quantgate.speed.metrics import is_rate
from quantgate.verdicts.check import Check, GateResult

# Why a gate got its verdict, and the smallest regression that it could have detected.
Sentences = tuple[str, str]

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
# The least change in the machine's own speed that is worth a mention.
_OTHER_NIGHT = 0.05


def headline(check: Check) -> str:
    """The figure that a timing which passed leads with."""
    get = check.metrics.get
    text = f"{rate(get(SPEED))} output tokens/s"
    if get(MAX_RATE):
        return f"meets the SLO at up to {get(MAX_RATE):.3g} requests/s; {text} when saturated"
    if get("goodput") is not None:
        text += f", goodput {get('goodput'):.3g} requests/s"
    return f"{text}, median latency {get('latency_p50'):.3g} s" if get("request_rate") else text


def notes(check: Check) -> Iterator[str]:
    get, details, lead = check.metrics.get, check.details, f"{check.variant}, {check.workload}:"
    if (busy := get("client_cpu") or 0) > _BUSY_CLIENT:
        yield (
            f"{lead} the client was busy for {busy:.0%} of the "
            "time, so it may be the bottleneck and the server faster than shown."
        )
    if (lag := get("client_lag_seconds") or 0) > max(
        _LATE_CLIENT * (get("ttft_p50") or 0), _LEAST_LAG
    ):
        yield f"{lead} the client sent a request {1000 * lag:,.0f} ms late. That counts as latency."
    requests, in_flight = details.get("requests", 0), get("requests_in_flight")
    if in_flight and in_flight < requests:
        yield (
            f"{lead} only {in_flight} of the {requests} requests were "
            "in flight at once, so the server may be faster than shown. To send more, raise the "
            "argument `workers`, or set `concurrency`."
        )
    is_gated = "sweep" in details or any(
        g.details.get("metric") == "slo_attainment" for g in check.gates
    )
    if (met := get("slo_attainment")) is not None and met < details["slo_share"] and not is_gated:
        yield f"{lead} {met:.0%} of requests met the SLO. To fail on that, set its `attainment`."
    rate_sent = get("request_rate") or 0
    if "slo_share" in details and (get("requests_per_second") or 0) < _SHORT_ROUND * rate_sent:
        yield (
            f"{lead} {get('requests_per_second'):.3g} of {rate_sent:g} requests a second were "
            "answered, which caps goodput. Either the server is saturated, or the wait for the "
            "last answers is a large part of the round: then raise `requests`."
        )
    if "sweep" in details and (cap := details["level"][1]):
        yield f"{lead} the sweep had at most {cap} requests in flight, as `concurrency` says."
    if get(MAX_RATE) and get(MAX_RATE) == get("requests_per_second"):
        yield (
            f"{lead} the SLO is met even at the rate that saturates the server with "
            f"{get('requests')} requests. With more `requests` it may sustain a higher one."
        )
    for build, how in details.get("interleaved", {}).items():
        way = "in sleep mode" if how["mode"] == "asleep" else "by reloading both"
        if why := how["fell_back"]:
            yield f"{lead} its pairs with {build} were timed again {way}, after this: {why}"
        elif how["mode"] == "reloaded" and how["keep_loaded"]:
            yield f"{lead} no room was found for {build} beside it, so it was timed {way}."
    yield from details.get("history", {}).get("problems", [])


def _reported(gate: GateResult, check: Check) -> Sentences:
    text = f"{gate.details['metric']} is gated, but {check.variant} does not report it"
    if gate.details["metric"].startswith(("decode", "tpot", "itl")):
        text += ", or its answers are too short to measure it: raise `output_len`"
    return text, ""


def _slo_unmet(gate: GateResult, check: Check) -> Sentences:
    return f"{_metric(gate)} is 0, so it cannot get worse: lower the load, or relax the `slo`", ""


def _speed_limit(gate: GateResult, check: Check) -> Sentences:
    unit, scale = ("GiB", 2**30) if gate.details["metric"].endswith("_bytes") else ("s", 1)
    allowed = f"{(gate.limit or 0) / scale:g} {unit}"
    text = f"{_metric(gate)} is {(gate.value or 0) / scale:.3g} {unit} (the limit is {allowed})"
    return text + _best_of(gate.sample_size or 1), f"{_metric(gate)} over {allowed}"


def _speed_floor(gate: GateResult, check: Check) -> Sentences:
    metric, best_of = gate.details["metric"], _best_of(gate.sample_size or 1)
    if metric == MAX_RATE and not gate.value:
        lowest = check.details["sweep"][0]
        return (
            f"no rate meets the SLO: even at {lowest['request_rate']:.3g} requests/s, only "
            f"{lowest['slo_attainment']:.0%} of the requests do, with a median ttft of "
            f"{lowest['ttft_p50']:.3g} s and latency of {lowest['latency_p50']:.3g} s{best_of}"
        ), ""
    if not gate.limit:
        return "", ""

    def shown(value: float | None) -> str:
        if metric == "slo_attainment":
            return f"{value:.1%}"
        return f"{rate(value)} tokens/s" if "tokens" in metric else f"{value:.3g} requests/s"

    text = f"{_metric(gate)} is {shown(gate.value)} (at least {shown(gate.limit)} is required)"
    if metric == "goodput":
        text += f", with {check.metrics['slo_attainment']:.0%} of the requests within the SLO"
    return text + best_of, f"{_metric(gate)} under {shown(gate.limit)}"


def _speed_step(gate: GateResult, check: Check) -> Sentences:
    if gate.value is None:
        history = check.details["history"]
        unused = {
            "did other work": history["other_work"],
            "ran on other hardware": history["other_hardware"],
            "defined it otherwise": history["redefined"][gate.details["metric"]],
        }
        runs = "run" if gate.more_needed == 1 else "runs"
        parts = [f"too little history: {gate.more_needed} more {runs} would decide it"]
        parts += [f"{count} earlier runs {why}" for why, count in unused.items() if count]
        return f"{_metric(gate)} has {'; '.join(parts)}", ""
    return (
        f"{_metric(gate)} is {_ratio(gate, gate.value)} that of the last {gate.sample_size} runs "
        f"(the limit is {_ratio(gate, gate.limit)}){_agreement(gate)}{_on_this_machine(gate)}",
        f"{_metric(gate)} at {_ratio(gate, gate.min_detectable)} its history's",
    )


def _speed_creep(gate: GateResult, check: Check) -> Sentences:
    text = (
        f"{_metric(gate)} shows a slow creep: in the last {gate.sample_size} runs it is "
        f"{_ratio(gate, gate.value)} that of the first ones (the limit is "
        f"{_ratio(gate, gate.limit)}){_on_this_machine(gate)}"
    )
    return "" if gate.verdict == "pass" else text, ""


def _on_this_machine(gate: GateResult) -> str:
    usual = 1 / (1 + gate.details.get("machine", 0.0))
    words = f", after allowing for a machine that ran at {usual:.2f}x its usual speed"
    if gate.verdict == "inconclusive":
        return (
            f"{words}; but the history does not yet show closely enough what that does to this "
            "build. If it will stay so, use --accept-speed"
        )
    return words if abs(gate.details.get("allowed_for", 0.0)) >= _OTHER_NIGHT else ""


def _slowdown(gate: GateResult, check: Check) -> Sentences:
    other, metric = gate.details["against"], _metric(gate)
    if gate.interval is None:
        return f"against {other}, {metric}: too few pairs were timed", ""
    bounds = gate.interval[:: -1 if is_rate(gate.details["metric"]) else 1]
    return (
        f"{metric} is {_ratio(gate, gate.value)} that of {other}, in {gate.sample_size} pairs "
        f"[{', '.join(_ratio(gate, bound) for bound in bounds)}]{_if_undecided(gate)}",
        f"{metric} at {_ratio(gate, gate.min_detectable)} that of {other}, in pairs",
    )


def _speedup(gate: GateResult, check: Check) -> Sentences:
    if gate.value is None:
        return "too few pairs were timed against the reference", ""
    pairs = f" in {gate.sample_size} pairs" if gate.sample_size else ""
    return (
        f"{gate.value:.2f}x the reference's speed{pairs}, where {gate.limit:g}x is required"
        + _if_undecided(gate),
        f"a speed-up under {gate.min_detectable:.2f}x",
    )


def _if_undecided(gate: GateResult) -> str:
    if not gate.more_needed:
        return ""
    if by_loads := gate.details.get("by_loads"):
        return (
            f"; its time differed by {', '.join(f'{one:+.0%}' for one in by_loads)} on the pairs "
            "of loads: if those agree, raise `max_pairs`, and if not, set keep_loaded = false"
        )
    return f"; about {gate.more_needed} more pairs would decide it"


def _metric(gate: GateResult) -> str:
    name: str = gate.details["metric"]
    return _NAMES.get(name, name)


def _ratio(gate: GateResult, worsening: float | None) -> str:
    """The metric as a multiple of its baseline. A gate's figure is a rise in time or size."""
    cost = max(1 + (worsening or 0.0), 1e-6)
    ratio = 1 / cost if is_rate(gate.details["metric"]) else cost
    return "under 0.01x" if ratio < 0.01 else "over 100x" if ratio > 100 else f"{ratio:.2f}x"


def _agreement(gate: GateResult) -> str:
    runs, agreeing = gate.details["runs"], gate.details["agreeing"]
    return _best_of(runs) if agreeing == runs else f", in {agreeing} of {runs} runs"


def _best_of(runs: int) -> str:
    return f", in the best of {runs} runs" if runs > 1 else ""


SENTENCES: dict[str, Callable[[GateResult, Check], Sentences]] = {
    "reported": _reported,
    "slo_unmet": _slo_unmet,
    "speed_limit": _speed_limit,
    "speed_floor": _speed_floor,
    "speed_step": _speed_step,
    "speed_creep": _speed_creep,
    "slowdown": _slowdown,
    "speedup": _speedup,
}
