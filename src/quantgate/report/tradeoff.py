"""Ranks each model's sound builds by speed and by cost, and weighs the winner against its drift.

A winner is named only if its 95% interval is clear of every other build's.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from quantgate.config.throughput import COST, MAX_RATE, SPEED
from quantgate.core.results import Check, build_verdicts
from quantgate.core.rule import GREEN, RED, Verdict
from quantgate.core.speeds import Bounded, on_machine_of
from quantgate.errors import some
from quantgate.report.figures import count, equivalent_bits, nats, price, rate, size
from quantgate.report.tables import caveat
from quantgate.store.history import Night

# With fewer runs of a build than this, its interval comes from the rounds of the last one.
_FEWEST_RUNS, _MOST_RUNS = 3, 20


class Candidate(NamedTuple):
    """One build. `figure` is its output tokens a second, or the price of a million of them."""

    variant: str
    figure: Bounded
    runs: int
    drift: Check
    # The peak where every variant reports one, and otherwise the weights.
    memory: float | None
    # The build's, and the checks that keep it from a pass.
    verdict: Verdict
    caveat: str

    @property
    def kl(self) -> float:
        return self.drift.metrics["kl"] or 0.0

    @property
    def is_sound(self) -> bool:
        """A build with an inconclusive or a skipped check has not been shown to be sound."""
        return self.verdict in GREEN


@dataclass(frozen=True)
class Tradeoff:
    """One model's builds, by speed or by cost."""

    model: str
    candidates: list[Candidate]
    is_cost: bool = False
    # For a cost, the load at which it was measured.
    load: str = ""
    memory_label: str = ""
    # The model's builds that lack a timing or a KL in this run.
    unmeasured: Sequence[str] = ()
    on_same_hardware: bool = True

    @property
    def front(self) -> list[Candidate]:
        """The sound builds that no other such build beats on both axes."""
        front: list[Candidate] = []
        for one in sorted(self._sound, key=lambda candidate: candidate.kl):
            if not front or self._merit(one).value > self._merit(front[-1]).value:
                front.append(one)
        return front

    @property
    def contenders(self) -> list[Candidate]:
        """The leader of the sound builds, and those whose intervals overlap with its."""
        least = self._merit(self._sound[0]).low if self._sound else 0.0
        return [one for one in self._sound if self._merit(one).high >= least]

    @property
    def has_winner(self) -> bool:
        return len(self._sound) > 1 and len(self.contenders) == 1

    @property
    def advice(self) -> str:
        red = [f"{c.variant} ({c.caveat})" for c in self.candidates if not c.is_sound]
        groups = {"not passing": red, "not measured": self.unmeasured}
        parts = [self._ranking]
        parts += [f"Left out as {why}: {some(names)}." for why, names in groups.items() if names]
        if not self.on_same_hardware:
            parts.append("These builds were not all timed on the same hardware.")
        return " ".join(parts)

    def figures(self, one: Candidate) -> str:
        parts = [f"{self._amount(one)} over {count(one.runs, 'run')}", f"KL {nats(one.kl)}"]
        return ", ".join(parts + ([size(one.memory)] if one.memory else []))

    @cached_property
    def _sound(self) -> list[Candidate]:
        sound = (candidate for candidate in self.candidates if candidate.is_sound)
        return sorted(sound, key=lambda candidate: -self._merit(candidate).value)

    def _merit(self, one: Candidate) -> Bounded:
        return one.figure.inverse if self.is_cost else one.figure

    def _amount(self, one: Candidate) -> str:
        value, low, high = one.figure
        shown = price if self.is_cost else rate
        bounds = f" [{shown(low)}, {shown(high)}]" if one.figure.is_bounded else ""
        return f"{shown(value)}{bounds} {'for 1M output tokens' if self.is_cost else 'tokens/s'}"

    @property
    def _ranking(self) -> str:
        """Names the best build, with what it gains and costs, or says why none can be named."""
        best = "cheapest" if self.is_cost else "fastest"
        if not self._sound:
            return f"No build can be named the {best}."
        leader, close = self._sound[0], self.contenders
        if len(self._sound) == 1:
            return f"Only {leader.variant} can be ranked, at {self.figures(leader)}."
        if not self.has_winner:
            listed = some([f"{one.variant} at {self._amount(one)}" for one in close], "; ", 4)
            more = "a longer history" if leader.runs >= _FEWEST_RUNS else "more `rounds`"
            return f"The {best} sound build is too close to call: {listed}. To decide, use {more}."
        text = f"The {best} sound build is {leader.variant}, at {self._amount(leader)}{self.load}."
        reference = next((one for one in self.candidates if one.drift.is_reference), None)
        if leader is reference:
            return text
        return f"{text}{self._gain(leader, reference) if reference else ''} {_quality(leader)}"

    def _gain(self, leader: Candidate, reference: Candidate) -> str:
        ours, theirs = self._merit(leader), self._merit(reference)
        if not (ours.is_bounded and theirs.is_bounded):
            return ""
        low, high, name = ours.low / theirs.high, ours.high / theirs.low, reference.drift.build
        if self.is_cost:
            return f" That saves {1 - 1 / low:.0%} to {1 - 1 / high:.0%} against {name}."
        return f" That is {low:.2f} to {high:.2f} times as fast as {name}."


def _quality(one: Candidate) -> str:
    get = one.drift.metrics.get
    text = f"In quality it costs a KL of {nats(one.kl)}"
    if get("equivalent_bits") is not None:
        text += f" ({equivalent_bits(get('equivalent_bits'))} equivalent bits)"
    if (agreement := get("top1_agreement")) is not None:
        text += f", and its likeliest token differs {1 - agreement:.1%} of the time"
    return f"{text}."


def tradeoffs(checks: Sequence[Check], nights: Sequence[Night] = ()) -> Iterator[Tradeoff]:
    """For each model: its speed on the first workload, and its cost on the first sweep, if any."""
    for model in dict.fromkeys(check.model for check in checks):
        own = [check for check in checks if check.model == model]
        sweeps = [check for check in own if MAX_RATE in check.metrics]
        load = " at the highest load within the SLO" if sweeps else ""
        found = (
            _tradeoff(own, _first(own, SPEED), nights),
            _tradeoff(own, _first(sweeps or own, COST), nights, load),
        )
        yield from (one for one in found if one.candidates)


def _tradeoff(
    checks: Sequence[Check],
    timed: Mapping[str, Check],
    nights: Sequence[Night],
    load: str | None = None,
) -> Tradeoff:
    """With a `load`, it is of cost."""
    is_cost, verdicts, drifts = load is not None, build_verdicts(checks), _first(checks, "kl")
    both = [check for check in timed.values() if check.variant in drifts and check.metrics[SPEED]]
    metric = MAX_RATE if load else SPEED
    timings = [_timings(check, nights, metric) for check in both]
    has_peak = all(check.metrics.get("peak_memory_bytes") for check in both)
    candidates = []
    for check, runs, mean in zip(both, timings, over_runs(timings), strict=True):
        figure = mean or on_machine_of(both[0], check, metric)
        if is_cost:  # At today's price.
            figure = figure.inverse.times((check.metrics[COST] or 0) * (check.metrics[metric] or 0))
        memory = check.metrics.get("peak_memory_bytes" if has_peak else "weight_bytes")
        name, used = check.variant, len(runs) if mean else 1
        candidates.append(
            Candidate(
                name, figure, used, drifts[name], memory, verdicts[name], caveat(name, checks)
            )
        )
    # A server's hardware is not known.
    local = (c for c in both if not c.ran or c.ran.device_type != "server")
    return Tradeoff(
        checks[0].model,
        candidates,
        is_cost,
        load or "",
        "peak memory" if has_peak else "weights",
        sorted(verdicts.keys() - {check.variant for check in both}),
        len({check.timing.hardware for check in local if check.timing}) < 2,
    )


def over_runs(timings: Sequence[Mapping[int, float]]) -> list[Bounded | None]:
    """Each build's geometric mean with its interval, or None if it has too few runs.

    `timings` has each build's logarithms, by run. What the builds have in common in a run is the
    machine's doing. That is taken out, so that all are shown as on the last run's machine.
    """
    known = [(runs, fmean(runs.values())) for runs in timings if len(runs) >= _FEWEST_RUNS]
    if len(known) < 2:  # One build's history cannot tell the machine from the build.
        return [None] * len(timings)
    shifts: dict[int, list[float]] = {}
    for runs, mean in known:
        for at, value in runs.items():
            shifts.setdefault(at, []).append(value - mean)
    machine = {at: fmean(each) if len(each) > 1 else 0.0 for at, each in shifts.items()}
    # A build's own noise is a part of what has been taken out.
    inflation = math.sqrt(len(known) / (len(known) - 1))

    def mean_of(runs: Mapping[int, float]) -> Bounded:
        values = [value - machine[at] + machine[max(machine)] for at, value in runs.items()]
        error = inflation * stdev(values) / math.sqrt(len(values))
        margin = float(stdtrit(len(values) - 1, 0.975)) * error
        return Bounded(*(math.exp(fmean(values) + end) for end in (0, -margin, margin)))

    return [mean_of(runs) if len(runs) >= _FEWEST_RUNS else None for runs in timings]


def _first(checks: Sequence[Check], metric: str) -> dict[str, Check]:
    # At a fixed request rate, every variant has the same throughput.
    unpaced = [check for check in checks if "request_rate" not in check.metrics]
    measured = [check for check in unpaced if check.metrics.get(metric) is not None]
    return {c.variant: c for c in measured if c.workload == measured[0].workload}


def _timings(check: Check, nights: Sequence[Night], metric: str) -> dict[int, float]:
    """The metric in the last runs of the same work and hardware, since the speed was last accepted.

    A build that has just become slower is shown as it is now.
    """
    now, last = check.timing, len(nights) - 1
    found, ids = {last: math.log(check.metrics[metric] or 1.0)}, {now and now.id}
    if check.verdict == "fail" or (now and now.accepted):
        return found
    weights = check.provenance.get("weights")
    for at in reversed(range(last)):
        past = next((one for one in nights[at].checks if one.key == check.key), None)
        speed = past.metrics.get(metric) if past else None
        if not past or not speed or past.verdict in RED:
            continue
        if len(found) == _MOST_RUNS or past.provenance.get("weights") != weights:
            break
        then = past.timing
        if not (now and then) or (
            (then.work, then.hardware, then.slo) == (now.work, now.hardware, now.slo)
            and then.id not in ids
        ):
            found[at] = math.log(speed)
            ids.add(then and then.id)
        if then and then.accepted:
            break
    return found
