"""The speed gates against earlier runs: a step and a slow creep. The unit of evidence is the run.

They compare costs: the logarithm of a time or a size, so that more is worse. An epoch is the runs
since one accepted change, oldest first.
"""

import math
import statistics
from collections.abc import Iterable, Sequence

from scipy.special import stdtrit

from quantgate.core.payloads import HistoryBasis
from quantgate.core.rule import POWER, Estimate, Gate, GateName, GateResult, Limits
from quantgate.core.thresholds import Thresholds
from quantgate.speed.machine import Adjusted, MachineFit, RunCosts

_OUTLIER_DEVIATIONS = 5
_MAD_TO_DEVIATION = 1.4826
_CREEP_RUNS = 10
_LAXEST_LEVEL = 0.025
# The level of the upper bound, which has to rule out the largest acceptable loss.
_PASS_LEVEL = 0.05
# Sound runs on a shared machine have differed by a factor of 2.
_GROSS_FACTOR = 3


def runs_known(epochs: Sequence[Sequence[object]]) -> int:
    """How much history there is. Each accepted change takes up one run."""
    return 1 + sum(len(epoch) - 1 for epoch in epochs if epoch) if epochs[-1] else 0


def history_gates(
    epochs: Sequence[Sequence[RunCosts]],
    runs: Sequence[RunCosts],
    thresholds: Thresholds,
    fit: MachineFit | None = None,
) -> list[Gate]:
    """A step, and a slow creep. `runs` are this check's, in their order.

    With `fit`, the machine's own speed is taken out of every cost.
    """

    def adjusted(run: RunCosts) -> Adjusted:
        return fit.adjusted(run) if fit else Adjusted(run.own, run.own, run.own)

    max_loss = thresholds.max_loss_factor * thresholds.min_change
    limits, known = Limits(0.0, max_loss, thresholds.source("min_change")), runs_known(epochs)
    if known < thresholds.repeats.min_runs:
        return [_on_few_runs(epochs[-1], runs, known, limits, thresholds)]
    past = [[adjusted(run).cost for run in epoch] for epoch in epochs]
    are_independent = bool(fit and fit.explains_noise and thresholds.repeats.confirmations)
    level = _level_of_one_run(are_independent, thresholds)
    agreeing = 1 + len(runs) // 2 if are_independent else len(runs)
    by_bound = zip(*map(adjusted, runs), strict=True)
    now = Adjusted._make(_confirmed(costs, are_independent, thresholds) for costs in by_bound)
    best = min(runs, key=adjusted)
    machine = fit.machine_slowdown(best) if fit else 0.0
    allowed_for = math.expm1(best.own - adjusted(best).cost)
    spread = math.expm1(max(runs).own - min(runs).own)
    disturbance = max(abs(fit.machine_slowdown(run)) for run in runs) if fit else 0.0
    basis = HistoryBasis(len(runs), agreeing, machine, allowed_for, spread, disturbance)
    step = _step(past, now, level, fit.optimism if fit else 1.0, thresholds)
    # A noisy machine needs a longer history. It has until the window is full.
    is_short = known < thresholds.repeats.window and step.standard_error > thresholds.min_change / 4
    estimates: dict[GateName, Estimate | None] = {
        "speed_step": step,
        "speed_creep": _creep(past[-1], now, thresholds),
    }
    return [
        Gate(name, estimate.converted(math.expm1), limits, basis=basis, must_decide=not is_short)
        for name, estimate in estimates.items()
        if estimate
    ]


def _on_few_runs(
    past: Sequence[RunCosts],
    runs: Sequence[RunCosts],
    known: int,
    limits: Limits,
    thresholds: Thresholds,
) -> Gate:
    """Too few runs show no noise, so only a gross slowdown fails, and nothing passes."""
    if past and min(runs).own - max(past).own > math.log(_GROSS_FACTOR):
        change = math.expm1(min(runs).own - statistics.fmean(run.own for run in past))
        basis = HistoryBasis(len(runs), len(runs))
        return Gate("speed_step", Estimate.exact(change, len(past)), limits, basis=basis)
    estimate = Estimate(None, sample_size=known, min_sample_size=thresholds.repeats.min_runs)
    return Gate("speed_step", estimate, limits, must_decide=False)


def wants_another_run(gates: Iterable[GateResult], runs: int, thresholds: Thresholds) -> bool:
    """Whether to load and time the build again, after `runs` runs that gave these gates.

    A run that looks slow is confirmed. If that leaves it inconclusive, or failing on runs that
    disagree, it gets as many confirmations again.
    """
    slow = [g for g in gates if g.verdict == "fail" or (g.verdict != "pass" and (g.value or 0) > 0)]
    failed = [gate for gate in slow if gate.verdict == "fail"]
    is_in_doubt = any(gate.verdict == "inconclusive" for gate in slow)
    if failed:
        spreads = (g.basis.spread if isinstance(g.basis, HistoryBasis) else 0.0 for g in failed)
        is_in_doubt = min(spreads) >= thresholds.min_change
    planned = thresholds.repeats.confirmations
    return bool(slow) and runs <= (2 * planned if is_in_doubt else planned)


def _level_of_one_run(are_independent: bool, thresholds: Thresholds) -> float:
    """The significance level for one run, given how many must be slow for a failure.

    Runs on one night share its speed, so all must agree, and each confirmation counts as half a
    run. Once a yardstick has taken that out, the first and half of the others are enough.
    """
    level, planned = thresholds.levels["speed"], thresholds.repeats.confirmations
    if not are_independent:
        return min(math.pow(level, 1 / (1 + planned / 2)), _LAXEST_LEVEL)
    needed = math.ceil(planned / 2)
    return math.pow(level / math.comb(planned, needed), 1 / (1 + needed))


def _confirmed(costs: Sequence[float], are_independent: bool, thresholds: Thresholds) -> float:
    """The highest cost that enough of the runs reach."""
    if not are_independent:
        return min(costs)
    (first, *others), planned = costs, thresholds.repeats.confirmations
    # Those still to be made may yet agree.
    others += [math.inf] * ((planned if len(others) <= planned else 2 * planned) - len(others))
    return min(first, sorted(others)[-math.ceil(len(others) / 2)])


def _step(
    epochs: Sequence[Sequence[float]],
    now: Adjusted,
    level: float,
    optimism: float,
    thresholds: Thresholds,
) -> Estimate:
    """The change from the mean of the last runs, within their prediction interval."""
    blocks = _recent(epochs, thresholds)
    freedom, usual = sum(len(block) - 1 for block in blocks), statistics.fmean(blocks[-1])
    spread = optimism * _pooled_deviation(blocks) * math.sqrt(1 + 1 / len(blocks[-1]))
    below = max(float(stdtrit(freedom, 1 - level)) * spread, math.log1p(thresholds.min_change))
    return Estimate(
        now.cost - usual,
        low=now.at_best - usual - below,
        high=now.at_worst - usual + float(stdtrit(freedom, 1 - _PASS_LEVEL)) * spread,
        sample_size=len(blocks[-1]),
        standard_error=spread,
        min_detectable=below + float(stdtrit(freedom, POWER)) * spread,
    )


def _creep(epoch: Sequence[float], now: Adjusted, thresholds: Thresholds) -> Estimate | None:
    """The window follows a slow decline, so the last runs are also compared with the first."""
    size = min(_CREEP_RUNS, (len(epoch) + 1) // 2)
    if size < thresholds.repeats.min_runs:
        return None
    first = _without_outliers(epoch[:size], thresholds)
    last = _without_outliers(epoch[1 - size :], thresholds)
    # Capped, or a slower run would widen the interval and could pass. That is a step, not a creep.
    last.append(min(now.cost, statistics.fmean(last)))
    start, freedom = statistics.fmean(first), len(first) + len(last) - 2
    change = statistics.fmean(last) - start
    error = _pooled_deviation([first, last]) * math.sqrt(1 / len(first) + 1 / len(last))
    # This run must be slow too, or a fix could never turn the gate green.
    by_noise = change - float(stdtrit(freedom, 1 - thresholds.levels["speed"])) * error
    by_size = min(change, now.at_best - start) - math.log1p(thresholds.min_change)
    return Estimate(
        min(change, now.cost - start),
        low=min(by_noise, by_size),
        high=min(change, now.at_worst - start) + float(stdtrit(freedom, 1 - _PASS_LEVEL)) * error,
        sample_size=len(last),
    )


def _recent(epochs: Sequence[Sequence[float]], thresholds: Thresholds) -> list[list[float]]:
    """The last `window` runs. Those before an accepted change still show how noisy runs are."""
    blocks: list[list[float]] = []
    room = thresholds.repeats.window
    for epoch in reversed(epochs):
        if epoch and room > 0:
            blocks.insert(0, _without_outliers(epoch[-room:], thresholds))
            room -= len(epoch) - 1 if len(epoch) < room else room
    return blocks


def _without_outliers(costs: Sequence[float], thresholds: Thresholds) -> list[float]:
    """One freak run would otherwise widen the interval until nothing could fail."""
    middle = statistics.median(costs)
    deviation = _MAD_TO_DEVIATION * statistics.median(abs(cost - middle) for cost in costs)
    reach = max(_OUTLIER_DEVIATIONS * deviation, 2 * math.log1p(thresholds.min_change))
    return [cost for cost in costs if abs(cost - middle) <= reach]


def _pooled_deviation(blocks: Sequence[Sequence[float]]) -> float:
    squares = sum(len(block) * statistics.pvariance(block) for block in blocks)
    return math.sqrt(squares / sum(len(block) - 1 for block in blocks))
