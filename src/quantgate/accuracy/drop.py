"""Estimates the loss on one metric from paired scores. The unit of evidence is the item."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs
from scipy.special import ndtr, ndtri

from quantgate.accuracy.scores import Column
from quantgate.accuracy.tasks.metrics import class_figure, figure, is_perplexity
from quantgate.core.payloads import Falls, Flips, ScoreBasis
from quantgate.core.rule import POWER, Estimate, Gate, GateName, Limits, Verdict, finite
from quantgate.core.statistics import (
    TWO_SIDED,
    PairedTest,
    Ratio,
    fewest_steady_items,
    fewest_units,
    paired_test,
    t_p_value,
)
from quantgate.core.thresholds import Thresholds

# Allows for rounding: 5 items of 500 are a whole point.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class DropTest:
    """How to test one metric for a loss."""

    thresholds: Thresholds
    name: GateName = "accuracy_drop"
    tolerated: float = 0.0
    # Its share of the check's significance level, where the check makes several tests.
    share: float = 1.0

    @property
    def alpha(self) -> float:
        """The significance level, within the test's share of the matrix's false alarms."""
        return min(self.thresholds.alpha, self.share * self.thresholds.levels["accuracy"])

    @property
    def usual_max_loss(self) -> float:
        """The largest acceptable loss, unless the baseline scores too little for it."""
        return self.tolerated + self.thresholds.max_drop

    def most_on(self, baseline: float) -> float:
        """The cap on the largest acceptable loss. On a low baseline, a dead model must not pass."""
        baseline = max(baseline, 0.0)
        return (min(self.tolerated, baseline) + baseline) / 2

    def gate(self, found: PairedTest, tasks: int = 0) -> Gate:
        """The gate on a drop in points. `tasks` is their number, if several are pooled."""
        thresholds, tolerated = self.thresholds, self.tolerated
        max_loss = min(self.usual_max_loss, self.most_on(found.baseline))
        # The standard error is 0 if nothing flipped, but a failure still takes several flips.
        by_noise = float(ndtri(1 - self.alpha) + ndtri(POWER)) * found.standard_error
        by_count = fewest_units(self.alpha) / found.items
        is_steady = max_loss and not (found.right_to_wrong or found.wrong_to_right)
        estimate = Estimate(
            found.drop,
            low=found.lower_bound,
            high=found.interval[1],
            sample_size=found.items,
            min_sample_size=fewest_steady_items(max_loss) if is_steady else 0,
            noise_below=thresholds.min_drop - _ROUNDING,
            min_detectable=min(tolerated + max(thresholds.min_drop, by_noise, by_count), 1.0),
        )
        limits = Limits(tolerated, max_loss, "user" if tolerated else thresholds.source("min_drop"))
        return Gate(self.name, estimate, limits, basis=_basis(found, tasks=tasks))


@dataclass(frozen=True)
class MetricComparison:
    """One metric's gate, with the test and the flips behind it."""

    gate: Gate
    statistics: PairedTest
    flips: Flips
    test: DropTest
    # None if the metric is not a share, and so has no drop in points.
    falls: Falls | None
    # Empty for a task's only score, and for the whole of a group.
    metric: str = ""
    part: str = ""

    @property
    def verdict(self) -> Verdict:
        return self.gate.verdict

    @property
    def fails_alone(self) -> bool:
        """Whether the drop would fail if this were the matrix's only test."""
        found, test = self.statistics, self.test
        is_large = found.drop - test.tolerated >= test.thresholds.min_drop - _ROUNDING
        return self.falls is not None and is_large and found.p_value < test.thresholds.alpha

    @property
    def is_borderline(self) -> bool:
        """Whether more data is worth its cost: it would fail alone, but is in doubt here."""
        is_shared = self.test.alpha < self.test.thresholds.alpha
        return self.fails_alone and is_shared and self.statistics.p_value >= self.test.alpha / 10

    @property
    def is_in_doubt(self) -> bool:
        """Whether more data could change what the check says."""
        return self.is_borderline or self.verdict == "inconclusive"

    @property
    def has_weak_baseline(self) -> bool:
        """Whether it cannot pass because the baseline scores too little."""
        is_lowered = self.gate.limits.max_loss < self.test.usual_max_loss
        return is_lowered and self.verdict == "inconclusive"

    def with_basis(self, **fields: object) -> "MetricComparison":
        assert self.gate.basis
        basis = structs.replace(self.gate.basis, **fields)
        return replace(self, gate=replace(self.gate, basis=basis))


def compare_scores(baseline: Column, new: Column, test: DropTest) -> MetricComparison:
    """Compare a metric from 0 to 1 on the items of `new`, all of which `baseline` must have."""
    ids = sorted(new)
    before, now = [baseline[id_].value for id_ in ids], [new[id_].value for id_ in ids]
    found = paired_test(before, now, test.alpha, test.tolerated)
    return _in_points(found, baseline, new, test)


def compare_classes(baseline: Column, new: Column, test: DropTest, metric: str) -> MetricComparison:
    """Compare F1 or MCC. The drop's standard error is the jackknife's, over the items."""
    items = Counter((baseline[id_].labels, new[id_].labels) for id_ in new)
    is_binary = all({*old, *now} <= {0, 1} for old, now in items)
    old_cells = Counter(baseline[id_].labels for id_ in new)
    new_cells = Counter(score.labels for score in new.values())
    before, now = (class_figure(metric, cells, is_binary) for cells in (old_cells, new_cells))
    drops_without_one = [
        class_figure(metric, old_cells - Counter([old]), is_binary)
        - class_figure(metric, new_cells - Counter([now]), is_binary)
        for old, now in items
    ]
    spread = float(np.repeat(drops_without_one, [*items.values()]).std())
    error, drop = spread * math.sqrt(len(new) - 1), before - now
    # No result is rarer than every changed item falling.
    rarest = 0.5 ** sum(count for (old, now), count in items.items() if old != now)
    bound = drop - float(ndtri(1 - test.alpha)) * error
    by_item = compare_scores(baseline, new, test).statistics
    low, high = by_item.interval
    margin = max(float(ndtri(1 - TWO_SIDED)) * error, (high - low) / 2)
    found = replace(
        by_item,
        name="jackknife",
        baseline=before,
        score=now,
        drop=drop,
        interval=(drop - margin, drop + margin),
        standard_error=error,
        p_value=max(float(ndtr((test.tolerated - drop) / max(error, 1e-12))), rarest),
        lower_bound=bound if rarest < test.alpha else min(bound, by_item.lower_bound, 0.0),
    )
    return _in_points(found, baseline, new, test)


def compare_relative(
    baseline: Column, new: Column, test: DropTest, metric: str, is_lower_better: bool
) -> MetricComparison:
    """Compare a metric that is not a share, such as perplexity. Its loss is relative."""
    ids, thresholds = sorted(new), test.thresholds
    weights = np.array([max(baseline[id_].weight, 1e-9) for id_ in ids])
    before = weights * [baseline[id_].value for id_ in ids]
    now = weights * [new[id_].value for id_ in ids]
    worse = now - before if is_lower_better else before - now
    # A perplexity's values are logarithms, so their difference is already relative.
    is_log = is_perplexity(metric)
    units = weights if is_log else weights * max(np.abs(before).sum() / weights.sum(), 1e-3)

    def as_loss(value: float) -> float:
        return math.expm1(min(value, 700)) if is_log and value < math.inf else value

    ratio = Ratio.of(worse, units)
    tolerated = math.log1p(test.tolerated) if is_log else test.tolerated
    found = PairedTest(
        name="paired t",
        items=len(ids),
        baseline=figure(metric, float(before.sum()), float(weights.sum())),
        score=figure(metric, float(now.sum()), float(weights.sum())),
        drop=as_loss(ratio.value),
        interval=(as_loss(ratio.lower_bound(TWO_SIDED)), as_loss(ratio.upper_bound(TWO_SIDED))),
        standard_error=ratio.standard_error,
        p_value=t_p_value(worse - tolerated * units),
        lower_bound=as_loss(ratio.lower_bound(test.alpha)),
        right_to_wrong=int((worse > 0).sum()),
        wrong_to_right=int((worse < 0).sum()),
        is_binary=False,
    )
    key = "relative_loss" if test.name == "accuracy_drop" else "min_drop"
    limits = Limits(test.tolerated, test.usual_max_loss, thresholds.source(key))
    # A few long texts are too few for a test, but no noise multiplies their perplexity.
    is_ruined = is_log and 1 + found.drop > thresholds.max_loss_factor * (1 + limits.max_loss)
    estimate = Estimate(
        found.drop,
        low=found.lower_bound,
        high=found.interval[1],
        sample_size=found.items,
        min_sample_size=fewest_units(TWO_SIDED),
        standard_error=found.standard_error,
        ruined=found.right_to_wrong if is_ruined else 0,
    )
    gate = Gate(test.name, estimate, limits, basis=_basis(found, is_share=False))
    flips = _flips(dict(zip(ids, worse.tolist(), strict=True)), baseline, new, is_binary=False)
    return MetricComparison(gate, found, flips, test, falls=None)


def _in_points(
    found: PairedTest, baseline: Column, new: Column, test: DropTest
) -> MetricComparison:
    fall = {id_: baseline[id_].value - new[id_].value for id_ in sorted(new)}
    counts = sorted(Counter(round(100 * one) for one in fall.values()).items())
    falls = Falls(counts, found.baseline, found.score, found.interval)
    flips = _flips(fall, baseline, new, found.is_binary)
    compared = MetricComparison(test.gate(found), found, flips, test, falls)
    if not compared.has_weak_baseline:
        return compared
    outcomes = Counter(baseline[id_].outcome for id_ in new if not baseline[id_].value)
    return compared.with_basis(zero_outcomes=dict(outcomes))


def _basis(found: PairedTest, is_share: bool = True, tasks: int = 0) -> ScoreBasis:
    low, high = found.interval
    return ScoreBasis(
        score=found.score,
        baseline=found.baseline,
        p_value=found.p_value,
        interval=(finite(low), finite(high)),
        is_share=is_share,
        tasks=tasks,
    )


def _flips(fall: Mapping[str, float], baseline: Column, new: Column, is_binary: bool) -> Flips:
    fallen = sorted((id_ for id_ in fall if fall[id_] > 0), key=lambda id_: -fall[id_])
    went_down = Counter(new[id_].outcome for id_ in fallen)
    went_up = Counter(baseline[id_].outcome for id_ in fall if fall[id_] < 0)
    return Flips(dict(went_down), dict(went_up), fallen, is_binary)
