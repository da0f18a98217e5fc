"""The accuracy gates, which `quantgate compare` uses too. The unit of evidence is the item."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs
from scipy.special import ndtri

from quantgate.accuracy.snapshot import ItemScores, TaskScores
from quantgate.verdicts.check import GateResult, Verdict
from quantgate.verdicts.statistics import Paired, paired
from quantgate.verdicts.thresholds import Thresholds


class Score(NamedTuple):
    """One item's score. Several runs of it count as their mean."""

    value: float
    # The outcome of its worst run.
    outcome: str


def mean_score(runs: Sequence[Score]) -> Score:
    return Score(math.fsum(run.value for run in runs) / len(runs), min(runs).outcome)


def run_scores(items: Sequence[ItemScores]) -> list[Score]:
    """The score of every answer, over all items and runs."""
    return [score for item in items for score in map(Score, item.scores, item.outcomes)]


def mostly_empty(answers: Iterable[Score]) -> str | None:
    """Why these answers cannot be a reference, if over half are empty and wrong for it."""
    empty = [answer == (0, "empty") for answer in answers]
    if 2 * sum(empty) <= len(empty):
        return None
    return f"{sum(empty)} of the reference's {len(empty)} answers are empty"


def mean_scores(items: Sequence[ItemScores]) -> dict[str, Score]:
    return {item.id: mean_score([*map(Score, item.scores, item.outcomes)]) for item in items}


@dataclass(frozen=True)
class Comparison:
    """A gate's result, with the flips behind it."""

    gate: GateResult
    statistics: Paired
    # For each direction of flip, a count of the outcomes on its worse side.
    causes: dict[str, dict[str, int]]
    # The ids of the items whose score fell, the furthest first.
    fallen: list[str]
    # Whether more data is worth its cost: it would fail alone, but is borderline in this matrix.
    is_borderline: bool


@dataclass(frozen=True)
class Measurement:
    scores: list[ItemScores]
    # More items or more runs, measured to confirm a borderline result.
    confirmation: list[ItemScores] | None = None
    # Whether the task has no gold answers, so that scores are likeness to the reference's outputs.
    is_likeness: bool = False


@dataclass(frozen=True)
class Baseline:
    reference: TaskScores
    accepted: TaskScores | None = None
    # Whether this run is being accepted.
    is_update: bool = False


def judge(measurement: Measurement, baseline: Baseline, thresholds: Thresholds) -> list[Comparison]:
    """Against the reference, and then against the accepted scores where those add anything."""
    reference, accepted = baseline.reference, baseline.accepted
    own = None
    if accepted and {item.id for item in accepted.items} & {s.id for s in measurement.scores}:
        own = _confirmed("accuracy_regression", accepted, measurement, DropTest(thresholds))
    if measurement.is_likeness:
        likeness = _likeness(measurement, reference, thresholds, bool(own) or baseline.is_update)
        return [likeness, own] if own else [likeness]
    test = DropTest(thresholds, thresholds.accuracy_drop)
    found = _confirmed("accuracy_drop", reference, measurement, test)
    is_alarming = own and (
        own.gate.verdict == "fail" or (own.is_borderline and own.gate.verdict != "pass")
    )
    return [found, own] if own and is_alarming else [found]


def _confirmed(
    name: str, stored: TaskScores, measurement: Measurement, test: "DropTest"
) -> Comparison:
    """A borderline result is judged again on the confirmation, if there is one."""
    before, hashes = mean_scores(stored.items), {item.id: item.hash for item in stored.items}

    def compared(items: Sequence[ItemScores]) -> Comparison:
        shared = [item for item in items if hashes.get(item.id) == item.hash]
        return compare_scores(before, mean_scores(shared), test, name)

    first = compared(measurement.scores)
    if not (first.is_borderline and measurement.confirmation):
        return first
    second = compared(measurement.confirmation)
    details = second.gate.details | {
        "first_p_value": first.statistics.p_value,
        "runs": len(measurement.confirmation[0].scores),
    }
    return replace(second, gate=structs.replace(second.gate, details=details))


def _likeness(
    measurement: Measurement, reference: TaskScores, thresholds: Thresholds, is_accepted: bool
) -> Comparison:
    """The reference scores 100 against itself, and harmless noise is enough to lower that.

    So only a collapse fails here. Anything else is left to the accepted scores.
    """
    before, now = mean_scores(reference.items), mean_scores(measurement.scores)
    found = compare_scores(before, now, DropTest(thresholds, thresholds.accuracy_drop))
    if not (found.fallen or is_accepted) or not found.statistics.reference:
        return found
    value, limit = found.statistics.new, thresholds.min_likeness * found.statistics.reference
    verdict: Verdict = "fail" if value < limit else "pass" if is_accepted else "inconclusive"
    gate = GateResult(
        name="likeness", verdict=verdict, value=value, limit=limit, sample_size=len(now)
    )
    return replace(found, gate=gate, is_borderline=False)


@dataclass(frozen=True)
class DropTest:
    """The paired test for a drop beyond the tolerated one."""

    thresholds: Thresholds
    tolerated: float = 0.0

    @property
    def alpha(self) -> float:
        """The significance level, within the test's share of the matrix's false alarms."""
        return min(self.thresholds.alpha, self.thresholds.levels["accuracy"])

    def rejects(self, found: Paired, alpha: float) -> bool:
        # The 1e-12 allows for rounding: 5 items of 500 are a whole point.
        is_large = found.drop - self.tolerated >= self.thresholds.min_drop - 1e-12
        return found.p_value < alpha and is_large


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
    fallen = sorted((id_ for id_ in ids if fall[id_] > 0), key=lambda id_: -fall[id_])
    causes = {
        "right_to_wrong": dict(Counter(new[id_].outcome for id_ in fallen)),
        "wrong_to_right": dict(Counter(reference[id_].outcome for id_ in ids if fall[id_] < 0)),
    }
    alone = test.thresholds.alpha
    is_borderline = (
        test.rejects(found, alone) and test.alpha < alone and found.p_value >= test.alpha / 10
    )
    gate = _drop_gate(name, found, test)
    if gate.verdict != "fail":
        gate = weak_baseline_gate([reference[id_] for id_ in ids], test) or gate
    return Comparison(gate, found, causes, fallen, is_borderline)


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


def _drop_gate(name: str, found: Paired, test: DropTest) -> GateResult:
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
