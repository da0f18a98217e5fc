"""The speed gates against earlier runs: a step and a slow creep. The unit of evidence is the run.

They compare costs: the logarithm of a time or a size, so that more is worse.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs
from scipy.special import stdtrit

from quantgate.engines.logprobs import Floats
from quantgate.verdicts.check import GateResult
from quantgate.verdicts.thresholds import Thresholds

# The costs of the runs since one accepted change, oldest first.
Epoch = Sequence[float]
_OUTLIER_DEVIATIONS = 5
_MAD_TO_DEVIATION = 1.4826
_CREEP_RUNS = 10
_LAXEST_LEVEL = 0.025
_POWER = 0.8
# How closely an engine follows each part of the yardstick is assumed at first, with the weight of
# one night on which that was 15% slower. A quiet history shows only noise, and cannot outweigh it.
_ASSUMED_WEIGHT = 0.02
# Those slopes, and how far off each may be: on a CPU, and where the host only drives a GPU.
_ON_CPU, _ELSEWHERE = ((1.0, 0.6, 0.4), 0.3), ((0.0, 0.0, 0.0), 1.0)


class Run(NamedTuple):
    """The costs in one run: of a metric, and of each part of the yardstick."""

    own: float
    yardstick: Sequence[float]


def runs_known(epochs: Sequence[Sequence[object]]) -> int:
    """How much history there is. Each accepted change takes up one run."""
    return 1 + sum(len(epoch) - 1 for epoch in epochs if epoch) if epochs[-1] else 0


def yardstick_gates(
    epochs: Sequence[Sequence[Run]], runs: Sequence[Run], on_cpu: bool, thresholds: Thresholds
) -> list[GateResult]:
    """`history_gates`, on costs from which the machine's own speed has been taken out.

    A verdict that depends on how far the engine follows the yardstick, on a night unlike any
    before, is `inconclusive`. That night then joins the history, and settles the question.
    """
    fit = _Fit(epochs, on_cpu, thresholds)
    past = [[*map(fit.adjusted, epoch)] for epoch in epochs]
    at_best, gates, at_worst = (
        history_gates(past, [pick(run) for run in runs], thresholds, fit)
        for pick in (fit.at_best, fit.adjusted, fit.at_worst)
    )
    run = min(runs, key=fit.adjusted)
    details = {
        "machine": math.expm1(fit.slower(run) @ _ON_CPU[0]),
        "allowed_for": math.expm1(run.own - fit.adjusted(run)),
    }
    return [
        structs.replace(
            gate,
            verdict=best.verdict if best.verdict == worst.verdict else "inconclusive",
            details=gate.details | details,
        )
        for best, gate, worst in zip(at_best, gates, at_worst, strict=True)
    ]


class _Fit:
    """A ridge regression of a metric's cost on the yardstick's. A plain ratio has slopes of 1."""

    def __init__(
        self, epochs: Sequence[Sequence[Run]], on_cpu: bool, thresholds: Thresholds
    ) -> None:
        recent = [
            np.array([(run.own, *run.yardstick) for run in epoch[-2 * thresholds.window :]])
            for epoch in epochs
            if epoch
        ]
        while sum(map(len, recent[1:])) >= thresholds.window:
            del recent[0]
        self._usual = recent[-1][:, 1:].mean(0)
        seen = np.concatenate(recent)[:, 1:] - self._usual
        self._fastest, self._slowest = seen.min(0), seen.max(0)
        centred = np.concatenate([runs - runs.mean(0) for runs in recent])
        y, x = centred[:, 0], centred[:, 1:]
        assumed, doubt = _ON_CPU if on_cpu else _ELSEWHERE
        prior = _ASSUMED_WEIGHT * np.eye(len(assumed))
        inverse = np.linalg.inv(x.T @ x + prior)
        self._slopes = (inverse @ (x.T @ y + prior @ assumed)).clip(0)
        left = float(np.mean((y - x @ self._slopes) ** 2))
        self._covariance = inverse @ ((doubt * prior) ** 2 + left * x.T @ x) @ inverse
        # Over the speeds that have been seen, a yardstick that only adds noise is left out.
        helps = left <= np.mean(y**2)
        self.explains_noise = left <= np.mean(y**2) / 2
        self._seen_slopes = self._slopes * helps
        # A fit is closer to its own runs than to the next, by about this factor.
        used, freedom = np.trace(inverse @ x.T @ x) * helps, len(y) - len(recent)
        self.optimism = math.sqrt((freedom + used) / max(freedom - used, 1))

    def slower(self, run: Run) -> Floats:
        return np.asarray(run.yardstick - self._usual)

    def adjusted(self, run: Run) -> float:
        """Its cost on a usual night."""
        beyond = self._beyond(run)
        within = self.slower(run) - beyond
        return float(run.own - self._seen_slopes @ within - self._slopes @ beyond)

    def at_best(self, run: Run) -> float:
        """A machine that is faster than ever need not have sped the engine up at all."""
        beyond = self._beyond(run)
        faster = float(self._slopes @ beyond.clip(max=0))
        return self.adjusted(run) + faster - self._doubt(beyond.clip(min=0))

    def at_worst(self, run: Run) -> float:
        """One that is slower than ever need not have slowed it, but has not sped it up."""
        beyond = self._beyond(run)
        slower = beyond.clip(min=0)
        unfelt = min(self._doubt(slower), float(self._slopes @ slower))
        return self.adjusted(run) + unfelt + self._doubt(beyond.clip(max=0))

    def _beyond(self, run: Run) -> Floats:
        """How far the machine was outside all the nights so far."""
        slower = self.slower(run)
        return np.asarray(slower - slower.clip(self._fastest, self._slowest))

    def _doubt(self, beyond: Floats) -> float:
        return math.sqrt(beyond @ self._covariance @ beyond)


def history_gates(
    epochs: Sequence[Epoch],
    runs: Sequence[float],
    thresholds: Thresholds,
    fit: "_Fit | None" = None,
) -> list[GateResult]:
    """A step, and a slow creep. `runs` are this check's costs, in their order.

    `fit` is the one by which the costs have been adjusted, if any.
    """
    blocks, known = _recent(epochs, thresholds), runs_known(epochs)
    if known < thresholds.min_runs:
        more = thresholds.min_runs - known
        return [
            GateResult(
                name="speed_step", verdict="inconclusive", sample_size=known, more_needed=more
            )
        ]
    freedom = sum(len(block) - 1 for block in blocks)
    spread = _pooled_deviation(blocks) * math.sqrt(1 + 1 / len(blocks[-1]))
    spread *= fit.optimism if fit else 1
    now, level, agreeing = _confirmed(runs, bool(fit and fit.explains_noise), thresholds)
    by_noise = float(stdtrit(freedom, 1 - level)) * spread
    limit = max(by_noise, math.log1p(thresholds.min_change))
    change = now - statistics.fmean(blocks[-1])
    step = GateResult(
        name="speed_step",
        verdict="fail" if change > limit else "pass",
        value=math.expm1(change),
        limit=math.expm1(limit),
        limit_source="calibrated" if limit == by_noise else thresholds.source("min_change"),
        min_detectable=math.expm1(limit + float(stdtrit(freedom, _POWER)) * spread),
        sample_size=len(blocks[-1]),
        details={"runs": len(runs), "agreeing": min(agreeing, len(runs))},
    )
    return [step, *_creep_gate(epochs[-1], now, thresholds)]


def _confirmed(
    runs: Sequence[float], are_independent: bool, thresholds: Thresholds
) -> tuple[float, float, int]:
    """The cost that enough runs reach, the significance level for one run, and how many that is.

    Runs on one night share its speed, so all must agree, and each confirmation counts as half a
    run. Once a yardstick has taken that out, the first and half of the others are enough.
    """
    level, planned = thresholds.levels["speed"], thresholds.confirmations
    if not are_independent or not planned:
        return min(runs), min(level ** (1 / (1 + planned / 2)), _LAXEST_LEVEL), 1 + planned
    first, *others = runs
    needed = math.ceil(planned / 2)
    # Those still to be made may yet agree.
    others += [math.inf] * (planned - len(others))
    level = (level / math.comb(planned, needed)) ** (1 / (1 + needed))
    return min(first, sorted(others)[-needed]), level, 1 + needed


def _recent(epochs: Sequence[Epoch], thresholds: Thresholds) -> list[list[float]]:
    """The last `window` runs. Those before an accepted change still show how noisy runs are."""
    blocks: list[list[float]] = []
    room = thresholds.window
    for epoch in (epoch for epoch in reversed(epochs) if epoch):
        if room > 0:
            blocks.insert(0, _without_outliers(epoch[-room:], thresholds))
            room -= len(epoch) - 1 if len(epoch) < room else room
    return blocks


def _creep_gate(epoch: Epoch, now: float, thresholds: Thresholds) -> Iterator[GateResult]:
    """The window follows a slow decline, so the last runs are also compared with the first."""
    size = min(_CREEP_RUNS, (len(epoch) + 1) // 2)
    if size < thresholds.min_runs:
        return
    first = _without_outliers(epoch[:size], thresholds)
    last = _without_outliers(epoch[1 - size :], thresholds)
    # Capped, or a slower run would widen the interval and could pass. That is a step, not a creep.
    last.append(min(now, statistics.fmean(last)))
    start = statistics.fmean(first)
    change = statistics.fmean(last) - start
    error = _pooled_deviation([first, last]) * math.sqrt(1 / len(first) + 1 / len(last))
    least = math.log1p(thresholds.min_change)
    by_noise = float(stdtrit(len(first) + len(last) - 2, 1 - thresholds.levels["speed"])) * error
    yield GateResult(
        name="speed_creep",
        # This run must be slow too, or a fix could never turn the gate green.
        verdict="fail" if change > max(by_noise, least) and now - start > least else "pass",
        value=math.expm1(change),
        limit=math.expm1(max(by_noise, least)),
        limit_source="calibrated" if by_noise > least else thresholds.source("min_change"),
        sample_size=len(last),
    )


def _without_outliers(costs: Sequence[float], thresholds: Thresholds) -> list[float]:
    """One freak run would otherwise widen the interval until nothing could fail."""
    middle = statistics.median(costs)
    deviation = _MAD_TO_DEVIATION * statistics.median(abs(cost - middle) for cost in costs)
    reach = max(_OUTLIER_DEVIATIONS * deviation, 2 * math.log1p(thresholds.min_change))
    return [cost for cost in costs if abs(cost - middle) <= reach]


def _pooled_deviation(blocks: Sequence[Sequence[float]]) -> float:
    squares = sum(len(block) * statistics.pvariance(block) for block in blocks)
    return math.sqrt(squares / sum(len(block) - 1 for block in blocks))
