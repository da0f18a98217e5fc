"""Speed against drift for each model, and which build is the fastest within its budget.

A run's rounds share whatever the machine did in that minute, so the unit of evidence is the run.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from quantgate.config.throughput import COST, MAX_RATE, SPEED
from quantgate.core.payloads import Metrics
from quantgate.core.results import Check, build_verdicts
from quantgate.core.rule import RED, Verdict
from quantgate.errors import some
from quantgate.report.figures import count, nats, price, rate, size
from quantgate.report.tables import Cell, caveat, evidence
from quantgate.store.history import Night

# The leader is picked after the fact, and must be clear of every other build.
CONFIDENCE = 0.99
_FEWEST_RUNS, _MOST_RUNS = 3, 20


class RunMean(NamedTuple):
    """A geometric mean over runs, with its confidence interval."""

    value: float
    # None if the runs are too few.
    interval: tuple[float, float] | None
    runs: int

    @classmethod
    def of(cls, logarithms: Sequence[float]) -> "RunMean":
        runs, mean = len(logarithms), fmean(logarithms or [0.0])
        if runs < _FEWEST_RUNS:
            return cls(math.exp(mean), None, runs)
        margin = float(stdtrit(runs - 1, (1 + CONFIDENCE) / 2)) * stdev(logarithms) / runs**0.5
        return cls(math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin)), runs)


@dataclass(frozen=True)
class Candidate:
    variant: str
    # By run, the logarithm of its output tokens a second.
    timings: Mapping[int, float]
    hardware: str
    drift: Check
    # The peak where every variant reports one, and otherwise the weights.
    memory: float | None
    # The build's, and the checks that keep it from a pass.
    verdict: Verdict
    caveat: str

    @property
    def speed(self) -> RunMean:
        return RunMean.of([*self.timings.values()])

    @property
    def kl(self) -> float:
        return self.drift.metrics["kl"] or 0.0

    def over(self, other: "Candidate") -> RunMean:
        """Its speed as a multiple of the other's, paired by run."""
        shared = self.timings.keys() & other.timings.keys()
        return RunMean.of([self.timings[run] - other.timings[run] for run in shared])

    @property
    def figures(self) -> str:
        speed = self.speed
        bounds = f" [{', '.join(map(rate, speed.interval))}]" if speed.interval else ""
        parts = [
            f"{rate(speed.value)} tokens/s{bounds} over {count(speed.runs, 'run')}",
            f"KL {Cell(nats(self.kl), evidence('kl', [self.drift]))}",
        ]
        return ", ".join(parts + ([size(self.memory)] if self.memory else []))


@dataclass(frozen=True)
class Tradeoff:
    model: str
    candidates: list[Candidate]
    memory_label: str
    # The model's builds that lack a timing or a KL in this run.
    unmeasured: Sequence[str] = ()
    # Which build is the cheapest, if they have prices.
    on_cost: str = ""

    @property
    def front(self) -> list[Candidate]:
        """Those that no other beats in both speed and drift, by rising drift."""
        front: list[Candidate] = []
        for one in sorted(self.candidates, key=lambda c: (c.kl, -c.speed.value)):
            if not front or one.speed.value > front[-1].speed.value:
                front.append(one)
        return front

    @property
    def contenders(self) -> list[Candidate]:
        """The leader of those within budget, and those that it is not surely faster than."""
        if not self._sound:
            return []
        leader, *others = self._sound
        leads = ((other, leader.over(other).interval) for other in others)
        return [leader, *(other for other, bounds in leads if not bounds or bounds[0] <= 1)]

    @cached_property
    def _sound(self) -> list[Candidate]:
        sound = (candidate for candidate in self.candidates if candidate.verdict not in RED)
        return sorted(sound, key=lambda candidate: -candidate.speed.value)

    @property
    def advice(self) -> str:
        red = [f"{c.variant} ({c.caveat})" for c in self.candidates if c.verdict in RED]
        groups = {"red": red, "not measured": self.unmeasured}
        ends = (f" Left out as {why}: {some(names)}." for why, names in groups.items() if names)
        return self._ranking + "".join(ends) + (f" {self.on_cost}" if self.on_cost else "")

    @property
    def _ranking(self) -> str:
        if not self._sound:
            return "No build can be named the fastest."
        (leader, *others), close = self._sound, self.contenders
        doubts = [f" {c.variant} is {c.verdict} on {c.caveat}." for c in close[:3] if c.caveat]
        if not others:
            return f"Only {leader.variant} can be ranked, at {leader.figures}.{''.join(doubts)}"
        if len({one.hardware for one in self._sound}) > 1:
            doubts.append(" These builds were not all timed on the same hardware.")
        rival = close[1] if len(close) > 1 else others[0]
        lead = leader.over(rival)
        if not lead.interval:
            return (
                "Too few runs to name the fastest within budget: it takes "
                f"{_FEWEST_RUNS} of each build, since timings vary from run to run. Report on a "
                "history."
            )
        margin = (
            f"{lead.value:.2f}x as fast as {rival.variant} [{lead.interval[0]:.2f}, "
            f"{lead.interval[1]:.2f}] over {lead.runs} runs"
        )
        text = f"Fastest within budget: {leader.variant}, at {leader.figures}. It is {margin}."
        if len(close) > 1:
            names = some([one.variant for one in close], most=5)
            text = f"The fastest within budget is too close to call among {names}. The first is "
            text += f"{margin}."
        return text + "".join(doubts)


def tradeoffs(checks: Sequence[Check], nights: Sequence[Night]) -> Iterator[Tradeoff]:
    """Each model's speed against its drift, on the first workload of each kind."""
    verdicts = build_verdicts(checks)
    for model in dict.fromkeys(check.model for check in checks):
        own = [check for check in checks if check.model == model]
        drifts, speeds = _first(own, "kl"), _first(own, SPEED)
        both = [c for c in speeds.values() if c.variant in drifts and c.metrics[SPEED]]
        has_peak = all(check.metrics.get("peak_memory_bytes") for check in both)
        candidates = [
            Candidate(
                variant=check.variant,
                timings=_timings(check, nights, lambda metrics: metrics.get(SPEED)),
                hardware=check.timing.hardware if check.timing else "",
                drift=drifts[check.variant],
                memory=check.metrics.get("peak_memory_bytes" if has_peak else "weight_bytes"),
                verdict=verdicts[check.variant],
                caveat=caveat(check.variant, own),
            )
            for check in both
        ]
        if candidates:
            rest = sorted({check.variant for check in own} - {check.variant for check in both})
            label = "peak memory" if has_peak else "weights"
            yield Tradeoff(model, candidates, label, rest, _cheapest(candidates, own, nights))


def _cheapest(builds: Sequence[Candidate], checks: Sequence[Check], nights: Sequence[Night]) -> str:
    """The sound build whose tokens cost least: on the first sweep, or else the first workload."""
    sweeps = [check for check in checks if MAX_RATE in check.metrics]
    priced = _first(sweeps or checks, COST)
    candidates = []
    for build in (one for one in builds if one.variant in priced):
        check = priced[build.variant]
        tokens = partial(_tokens_for_money, check.metrics["price_per_hour"] or 0.0)
        candidates.append(replace(build, timings=_timings(check, nights, tokens)))
    close = Tradeoff("", candidates, "").contenders
    if sum(one.verdict not in RED for one in candidates) < 2:
        return ""
    if len(close) > 1:
        names = some([one.variant for one in close], most=5)
        return f"These runs cannot tell which is the cheapest of {names}."
    [best], load = close, "at the highest load within the SLO" if sweeps else "at this load"
    text = f"Cheapest within budget: {best.variant}, at {price(1 / best.speed.value)} for a million"
    text += f" output tokens {load}, and a KL of {nats(best.kl)}."
    for other in (one for one in candidates if one.drift.is_reference and one is not best):
        if bounds := best.over(other).interval:
            least, most = (f"{1 - 1 / bound:.0%}" for bound in bounds)
            text += f" That saves {least} to {most} against {other.drift.build}."
    return text


def _tokens_for_money(price_now: float, metrics: Metrics) -> float | None:
    """The millions of tokens that a run would give for one unit of money, at today's price."""
    cost, price_then = metrics.get(COST), metrics.get("price_per_hour")
    return price_then / (cost * price_now) if cost and price_then else None


def _first(checks: Sequence[Check], metric: str) -> dict[str, Check]:
    # At a fixed request rate, every variant has the same throughput.
    unpaced = [check for check in checks if "request_rate" not in check.metrics]
    measured = [check for check in unpaced if check.metrics.get(metric) is not None]
    return {c.variant: c for c in measured if c.workload == measured[0].workload}


def _timings(
    check: Check, nights: Sequence[Night], figure: Callable[[Metrics], float | None]
) -> dict[int, float]:
    """`figure` in the last runs of the same work and hardware, since its speed was last accepted.

    A build that has just become slower is shown as it is now.
    """
    now, last = check.timing, len(nights) - 1
    found, ids = {last: math.log(figure(check.metrics) or 1.0)}, {now and now.id}
    if check.verdict == "fail" or (now and now.accepted):
        return found
    weights = check.provenance.get("weights")
    for at in reversed(range(last)):
        past = next((one for one in nights[at].checks if one.key == check.key), None)
        speed = figure(past.metrics) if past else None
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
