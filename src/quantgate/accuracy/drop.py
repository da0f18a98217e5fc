"""The paired tests on one metric. The unit of evidence is the item."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np
from scipy.special import ndtr, ndtri, stdtr

from quantgate.accuracy.scores import Score
from quantgate.accuracy.tasks.metrics import class_figure, figure, is_perplexity
from quantgate.verdicts.check import GateResult, Verdict
from quantgate.verdicts.statistics import Paired, Ratio, monotone_t, paired
from quantgate.verdicts.thresholds import Thresholds


@dataclass(frozen=True)
class Comparison:
    """A gate's result, with the flips behind it."""

    gate: GateResult
    statistics: Paired
    # For each direction of flip, a count of the outcomes on its worse side.
    causes: dict[str, dict[str, int]]
    # The ids of the items that got worse, the furthest first.
    fallen: list[str]
    # Whether more data is worth its cost: it would fail alone, but is borderline in this matrix.
    is_borderline: bool
    # How many items fell by each number of points. Empty if the metric is not a share.
    falls: dict[int, int]
    # Empty for a task's only score, and for the whole of a group.
    metric: str = ""
    part: str = ""

    @property
    def is_share(self) -> bool:
        return bool(self.falls)


@dataclass(frozen=True)
class DropTest:
    """The paired test for a drop beyond the tolerated one."""

    thresholds: Thresholds
    tolerated: float = 0.0
    # Its share of the check's significance level, where the check makes several tests.
    share: float = 1.0

    @property
    def alpha(self) -> float:
        """The significance level, within the test's share of the matrix's false alarms."""
        return min(self.thresholds.alpha, self.share * self.thresholds.levels["accuracy"])

    def rejects(self, found: Paired, alpha: float) -> bool:
        # The 1e-12 allows for rounding: 5 items of 500 are a whole point.
        is_large = found.drop - self.tolerated >= self.thresholds.min_drop - 1e-12
        return found.p_value < alpha and is_large

    def is_borderline(self, found: Paired) -> bool:
        alone = self.thresholds.alpha
        return (
            self.rejects(found, alone) and self.alpha < alone and found.p_value >= self.alpha / 10
        )


def compare_scores(
    reference: Mapping[str, Score],
    new: Mapping[str, Score],
    test: DropTest,
    name: str = "accuracy_drop",
) -> Comparison:
    """Over the items of `new`, all of which `reference` must have."""
    ids = sorted(new)
    before = [reference[id_].value for id_ in ids]
    found = paired(before, [new[id_].value for id_ in ids], test.tolerated)
    fall = {id_: reference[id_].value - new[id_].value for id_ in ids}
    fallen, causes = _flips(fall, reference, new)
    gate = drop_gate(name, found, test)
    if gate.verdict != "fail" and not gate.details["fails_alone"]:
        gate = weak_baseline_gate([reference[id_] for id_ in ids], test) or gate
    falls = Counter(round(100 * one) for one in fall.values())
    return Comparison(gate, found, causes, fallen, test.is_borderline(found), falls)


def compare_classes(
    reference: Mapping[str, Score], new: Mapping[str, Score], test: DropTest, name: str, metric: str
) -> Comparison:
    """For F1 and MCC. The drop's standard error is the jackknife's, over the items."""
    items = Counter((reference[id_].labels, new[id_].labels) for id_ in new)
    is_binary = all({*before, *now} <= {0, 1} for before, now in items)
    sides = [Counter(side[id_].labels for id_ in new) for side in (reference, new)]

    def figures(*left_out: tuple[int, ...]) -> list[float]:
        cells = (side - Counter(left_out[at : at + 1]) for at, side in enumerate(sides))
        return [class_figure(metric, one, is_binary) for one in cells]

    (before, now), n = figures(), len(new)
    drops = np.repeat([a - b for a, b in starmap(figures, items)], [*items.values()])
    error, drop = float(drops.std()) * math.sqrt(n - 1), before - now
    # No result is rarer than every changed item falling.
    floor = 0.5 ** sum(count for (one, other), count in items.items() if one != other)
    p_value = max(float(ndtr((test.tolerated - drop) / max(error, 1e-12))), floor)
    by_item = compare_scores(reference, new, test, name)
    low, high = by_item.statistics.interval
    margin = max(float(ndtri(0.975)) * error, (high - low) / 2)
    found = replace(
        by_item.statistics,
        reference=before,
        new=now,
        drop=drop,
        interval=(drop - margin, drop + margin),
        p_value=p_value,
        test="jackknife",
        standard_error=error,
    )
    gate = drop_gate(name, found, test)
    return replace(by_item, gate=gate, statistics=found, is_borderline=test.is_borderline(found))


def _flips(
    fall: Mapping[str, float], reference: Mapping[str, Score], new: Mapping[str, Score]
) -> tuple[list[str], dict[str, dict[str, int]]]:
    fallen = sorted((id_ for id_ in fall if fall[id_] > 0), key=lambda id_: -fall[id_])
    return fallen, {
        "right_to_wrong": dict(Counter(new[id_].outcome for id_ in fallen)),
        "wrong_to_right": dict(Counter(reference[id_].outcome for id_ in fall if fall[id_] < 0)),
    }


def compare_relative(
    reference: Mapping[str, Score],
    new: Mapping[str, Score],
    test: DropTest,
    name: str,
    metric: str,
    is_lower_better: bool,
) -> Comparison:
    """For a metric that is not a share, such as perplexity. Its loss is relative to the baseline.

    It fails if the loss is significantly over `test.tolerated`.
    """
    ids, thresholds = sorted(new), test.thresholds
    weights = np.array([max(reference[id_].weight, 1e-9) for id_ in ids])
    before, now = (weights * [side[id_].value for id_ in ids] for side in (reference, new))
    worse = now - before if is_lower_better else before - now
    # A perplexity's values are logarithms, so their difference is already relative.
    is_log = is_perplexity(metric)
    units = weights * (1.0 if is_log else max(np.abs(before).sum() / weights.sum(), 1e-3))
    ratio, n = Ratio.of(worse, units), len(ids)
    bounds = ratio.value, ratio.lower_bound(0.975), ratio.upper_bound(0.975)
    loss, low, high = (float(np.expm1(min(x, 700)) if is_log else x) for x in bounds)
    excess = worse - (math.log1p(test.tolerated) if is_log else test.tolerated) * units
    p_value = max(float(stdtr(n - 1, -monotone_t(excess))), 0.5**n) if n > 1 else 1.0
    most = test.tolerated + thresholds.max_drop
    verdict: Verdict = "pass" if loss <= test.tolerated and high < most else "inconclusive"
    # A few long texts are many tokens: no noise multiplies their perplexity.
    if p_value < test.alpha or (is_log and 1 + loss > thresholds.gross_factor * (1 + most)):
        verdict = "fail"
    scores = [figure(metric, float(side.sum()), float(weights.sum())) for side in (before, now)]
    error = ratio.standard_error if n > 1 else 1.0
    gate = GateResult(
        name=name,
        verdict=verdict,
        value=loss,
        interval=(low, high) if n > 1 else None,
        limit=test.tolerated,
        limit_source=thresholds.source("relative_loss" if name == "metric_loss" else "min_drop"),
        min_detectable=test.tolerated + float(ndtri(1 - test.alpha) + ndtri(0.8)) * error,
        sample_size=n,
        details={"score": scores[1], "baseline_score": scores[0], "p_value": p_value},
    )
    down, up, interval = int((worse > 0).sum()), int((worse < 0).sum()), (low, high)
    found = Paired(
        n, scores[0], scores[1], loss, interval, p_value, down, up, False, "paired t", error
    )
    fallen, causes = _flips(dict(zip(ids, worse.tolist(), strict=True)), reference, new)
    return Comparison(gate, found, causes, fallen, False, {})


def weak_baseline_gate(scores: Sequence[Score], test: DropTest) -> GateResult | None:
    """Inconclusive if a model that gets nothing right would not fail against these scores."""
    dead = paired([score.value for score in scores], [0.0] * len(scores), test.tolerated)
    if test.rejects(dead, test.alpha):
        return None
    more_needed = None
    if dead.reference > test.tolerated + test.thresholds.min_drop:
        needed = _flips_to_fail(test.alpha) / (dead.reference - test.tolerated)
        more_needed = max(1, math.ceil(needed) - dead.n)
    return GateResult(
        name="baseline_score",
        verdict="inconclusive",
        value=dead.reference,
        sample_size=dead.n,
        more_needed=more_needed,
        details={"zero_outcomes": dict(Counter(s.outcome for s in scores if not s.value))},
    )


def drop_gate(name: str, found: Paired, test: DropTest) -> GateResult:
    thresholds = test.thresholds
    most = test.tolerated + thresholds.max_drop
    fails_alone = test.rejects(found, thresholds.alpha)
    verdict: Verdict = "inconclusive"
    needed = None
    if test.rejects(found, test.alpha):
        verdict = "fail"
    elif fails_alone:
        needed = _items_to_fail(found, test)
    elif found.interval[1] >= most:
        needed = min(_items_to_fail(found, test), _items_to_pass(found, most))
    else:
        verdict = "pass"
    is_users = thresholds.source("min_drop") == "user" or test.tolerated
    return GateResult(
        name=name,
        verdict=verdict,
        value=found.drop,
        interval=found.interval,
        limit=test.tolerated + thresholds.min_drop,
        limit_source="user" if is_users else "default",
        min_detectable=_min_detectable_drop(found, test),
        sample_size=found.n,
        more_needed=None if needed is None else max(1, math.ceil(needed) - found.n),
        details={
            "score": found.new,
            "baseline_score": found.reference,
            "p_value": found.p_value,
            "alpha": test.alpha,
            "fails_alone": fails_alone,
            "tolerated": test.tolerated,
            "max_drop": most,
        },
    )


def _min_detectable_drop(found: Paired, test: DropTest) -> float:
    by_noise = float(ndtri(1 - test.alpha) + ndtri(0.8)) * found.standard_error
    by_count = _flips_to_fail(test.alpha) / found.n
    return min(test.tolerated + max(test.thresholds.min_drop, by_noise, by_count), 1.0)


def _flips_to_fail(alpha: float) -> int:
    """The fewest right-to-wrong flips that are significant, with none the other way."""
    return math.floor(-math.log2(alpha)) + 1


def _items_to_fail(found: Paired, test: DropTest) -> float:
    """How many items it would take to fail, if the flips keep their rates."""
    over = found.drop - test.tolerated
    if over <= 0 or over < test.thresholds.min_drop - 1e-12:
        return math.inf
    by_noise = found.n * (float(ndtri(1 - test.alpha)) * found.standard_error / over) ** 2
    return max(by_noise, _flips_to_fail(test.alpha) / over)


def _items_to_pass(found: Paired, most: float) -> float:
    high = found.interval[1]
    if found.right_to_wrong + found.wrong_to_right == 0:
        # With no flips the width falls as 1/n, not as its root.
        return found.n * high / max(1 - high, 1e-9) * (1 / most - 1)
    return found.n * ((high - found.drop) / max(most - found.drop, 1e-4)) ** 2
