"""Compares the timings of one run with each other, allowing for what the machine did meanwhile."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec import structs
from scipy.special import ndtri, stdtrit

from quantgate.config.throughput import SPEED
from quantgate.core.payloads import HistoryBasis, Metrics
from quantgate.core.results import Check, Suspect, Timing
from quantgate.core.rule import GREEN, finite

# The standard deviation of the ratio of speeds between two loads of one build, as a logarithm.
LOAD_NOISE = 0.03
YARDSTICK_METRICS = ("yardstick_waiting", "yardstick_memory", "yardstick_arithmetic")
# How much a typical engine on a CPU slows down with each. Some feel it twice as much.
TYPICAL_SLOPES, _SENSITIVE = (1.0, 0.6, 0.4), 2
# The standard error of a median, in multiples of that of a mean.
_MEDIAN = 1.25
# These settings of a GPU are steady, so they cancel out between two builds that both have them.
_STEADY = {"clocks_set", "power_limited"}
# A timing that is this much slower than its history has slowed down.
_SLOWER = 0.1
MACHINE = "the machine"


class Timed(Protocol):
    @property
    def metrics(self) -> Metrics: ...

    @property
    def timing(self) -> Timing | None: ...


class Bounded(NamedTuple):
    """A positive figure with its 95% interval. A bound that is not known is 0 or infinite."""

    value: float
    low: float = 0.0
    high: float = math.inf

    @property
    def is_bounded(self) -> bool:
        return self.low > 0 and math.isfinite(self.high)

    @property
    def inverse(self) -> "Bounded":
        return Bounded(1 / self.value, 1 / self.high, 1 / self.low if self.low else math.inf)

    def times(self, factor: float) -> "Bounded":
        return Bounded(*(factor * one for one in self))

    def as_metrics(self, name: str) -> Metrics:
        return {
            name: self.value,
            f"{name}_low": self.low or None,
            f"{name}_high": finite(self.high),
        }


def margin_of(error: float, freedom: float, loads: int = 1) -> float:
    """Half the width of a 95% interval with this standard error, and with the luck of the loads."""
    luck = float(ndtri(0.975)) * LOAD_NOISE * math.sqrt(loads / 2)
    return math.hypot(float(stdtrit(freedom, 0.975)) * error, luck)


def yardstick_costs(metrics: Metrics) -> list[float]:
    """The logarithm of each part of the yardstick beside a timing. 0 if there was none."""
    return [math.log(metrics.get(name) or 1.0) for name in YARDSTICK_METRICS]


def speed_ratio(own: Timed, other: Timed) -> Bounded:
    """The ratio of the speeds in two timings that were made one after the other."""
    value = (own.metrics[SPEED] or 0.0) / (other.metrics[SPEED] or math.inf)
    ours, theirs = _noise(own.metrics), _noise(other.metrics)
    if not (ours and theirs):
        return Bounded(value)
    margin = margin_of(math.hypot(ours[0], theirs[0]), ours[1] + theirs[1], loads=2)
    return _widened(Bounded(1, math.exp(-margin), math.exp(margin)).times(value), own, other)


def on_machine_of(other: Timed, own: Timed, metric: str) -> Bounded:
    """One timing's speed or highest rate, with an interval that holds beside another timing."""
    get, noise = own.metrics.get, _noise(own.metrics)
    found = Bounded(
        get(metric) or 0.0, get(f"{metric}_low") or 0.0, get(f"{metric}_high") or math.inf
    )
    if metric == SPEED and noise:
        found = Bounded(1, math.exp(-margin_of(*noise)), math.exp(margin_of(*noise))).times(
            found.value
        )
    return _widened(found, own, other)


def _noise(metrics: Metrics) -> tuple[float, float] | None:
    """The standard error of a timing and its degrees of freedom. None if it had a single round."""
    spread, rounds = metrics.get("round_spread"), metrics.get("rounds") or 1
    if spread is None:
        return None
    return math.hypot(
        _MEDIAN * spread / math.sqrt(rounds), metrics.get("yardstick_error") or 0
    ), rounds - 1


def _widened(figure: Bounded, own: Timed, other: Timed) -> Bounded:
    """Extend the interval to where the figure may lie on the machine as it was for `other`."""
    costs = zip(yardstick_costs(own.metrics), yardstick_costs(other.metrics), strict=True)
    parts = zip(TYPICAL_SLOPES, costs, strict=True)
    factor = math.exp(_SENSITIVE * sum(slope * (now - then) for slope, (now, then) in parts))
    ours, theirs = ({*one.timing.gpu} if one.timing else set() for one in (own, other))
    # Nothing says by how much a GPU was slowed.
    steady = ours & theirs & _STEADY
    low = 0.0 if theirs - steady else figure.low * min(factor, 1)
    return Bounded(figure.value, low, math.inf if ours - steady else figure.high * max(factor, 1))


def with_relative_speeds(checks: Sequence[Check]) -> list[Check]:
    """Adds each timing's speed over its reference's on the same hardware, whoever timed that."""

    def key(check: Check, build: str) -> tuple[str, ...]:
        hardware = check.timing.hardware if check.timing else ""
        return check.kind, check.engine, check.model, build, check.workload, hardware

    # At a fixed request rate, every build has the same throughput.
    timed = [c for c in checks if c.metrics.get(SPEED) and "request_rate" not in c.metrics]
    by_build, found = {key(check, check.build): check for check in timed}, []
    for check in checks:
        reference = by_build.get(key(check, check.reference))
        if reference and check.metrics.get(SPEED) and check.build != check.reference:
            metrics = check.metrics | speed_ratio(check, reference).as_metrics("relative_speed")
            check = structs.replace(check, metrics=metrics)
        found.append(check)
    return found


def with_machine_as_suspect(checks: Sequence[Check]) -> list[Check]:
    """For a whole run: blames the machine if all builds have slowed down, and none has changed."""
    groups: dict[tuple[str, str], list[Check]] = {}
    for check in checks:
        if _slowdown(check) is not None:
            groups.setdefault((check.model, check.workload), []).append(check)
    found = []
    for check in checks:
        group = groups.get((check.model, check.workload), [])
        if check.kind == "speed" and check.verdict not in GREEN and _slowed_together(group):
            evidence = (
                f"on {check.workload}, every build of {check.model} has slowed down, the reference "
                "too, and no change to any of them was found"
            )
            note = f"The machine is the suspect: {evidence}."
            suspects = [*dict.fromkeys([Suspect("device", MACHINE, evidence), *check.suspects])]
            notes = [*dict.fromkeys([*check.notes, note])]
            check = structs.replace(check, suspects=suspects, notes=notes)
        found.append(check)
    return found


def _slowed_together(checks: Sequence[Check]) -> bool:
    has_reference = any(check.is_reference for check in checks)
    have_slowed = all((_slowdown(c) or 0.0) >= _SLOWER and not c.changes for c in checks)
    return len(checks) > 1 and has_reference and have_slowed


def _slowdown(check: Check) -> float | None:
    """How much longer than in its history the work took, with nothing allowed for the machine."""
    steps = (gate for gate in check.gates if gate.name == "speed_step")
    bases = (gate.basis for gate in steps if not gate.metric.endswith("_bytes"))
    return max((one.measured for one in bases if isinstance(one, HistoryBasis)), default=None)
