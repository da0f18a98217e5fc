"""Compares one task's scores with its baselines: on each metric and subtask, and on length.

# Accuracy

A build's scores are paired item by item with the reference's (**`accuracy_drop`**) and with its own
accepted scores (**`accuracy_regression`**). Several answers to one item count as their mean. The
second gate counts only if it fails or would fail alone, or if the task has no gold answers.

With the defaults, a task fails at p < 0.01 with a drop of 1 point or more. Otherwise it passes if a
drop of 5 points is ruled out. Right-or-wrong scores get the exact one-sided McNemar test and
Tango's interval, and with a tolerated drop Tango's score test too. Other scores get a paired t
test.

- The interval runs from the one-sided bound at `alpha`, and from at least `min_drop` below the
  drop, to the end of the 95% interval.
- The tolerance is 0, or against the reference the budget's `accuracy_drop`. The largest acceptable
  loss is `max_drop` more, or halfway from the tolerance to the baseline's whole score if that is
  less.
- For a metric such as perplexity, the figure is the relative loss. The tolerance is
  `relative_loss`, or against the build's own scores `min_drop`. A perplexity of over twice what a
  pass allows fails on any number of items.
- **`length_ratio`** judges the answers' tokens over the reference's, if you set that budget. A pass
  rules out twice the growth that it allows.
- **`likeness`**, with no gold answers, is chrF++ against the reference's outputs. It fails under a
  tenth of the full score. For the reference, or with no accepted scores for these items, a pass
  must rule out `max_drop` under the full score.

With several metrics or subtasks, the main metric on all the items gets half of the significance
level, and the others share the rest. The main metric is the first, unless it scores under half of
the best. A subtask counts only if it fails, or if it would fail alone and has lost half its score.
F1 and MCC are tested over all the items, with the jackknife's standard error. F1 is that of class
1, or the mean over more than two classes.

Multiple choice by log-likelihood also has `gold_probability`, the right choice's share of the
probability. It shows a change on fewer items. A build may be less sure than bf16 and no less right,
so it is gated only against its own accepted scores.

A check is `invalid` if the build has no accepted scores, if recorded items are missing from the
data, if a sampled task has fewer `runs` than its snapshot, if the grader has been corrected since,
or if over half of the reference's answers are empty. With `limit`, a run is compared on the
recorded items that it has. A reference that scores too little to show the loss of half its score is
`inconclusive`, and never replaces a better one.

The gate **`power`** refuses to record a task that is too small for its limits. It passes if
`drop + (z + 1.96) * standard_error` is within the largest acceptable loss. `z` is that of the
test's level, and `drop` is the measured one, kept between 0 and the tolerance. The error comes from
the items that differ from the reference's, or from two runs of a sampled reference.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from quantgate.accuracy.drop import (
    DropTest,
    MetricComparison,
    compare_classes,
    compare_relative,
    compare_scores,
)
from quantgate.accuracy.scores import ItemScores, ScoreTable, TaskScores
from quantgate.accuracy.tasks.metrics import (
    AGREEMENTS,
    GOLD_PROBABILITY,
    RIGHT_CALL,
    SAME_CALL,
    SAME_RESTRAINT,
    is_of_classes,
)
from quantgate.core.payloads import Metrics
from quantgate.core.rule import Estimate, Gate, GateName, Limits, finite
from quantgate.core.statistics import TWO_SIDED, Ratio, fewest_units
from quantgate.core.thresholds import Thresholds
from quantgate.errors import InputError

# The name of a group's score, where its subtasks lead with different metrics.
_MIXED = "each task's main metric"
# Without these, a build that never calls a tool would pass on the replies that need none.
_OF_CALLS = (RIGHT_CALL, SAME_CALL)


@dataclass(frozen=True)
class TaskMeasurement:
    """A build's scores on one task."""

    scores: list[ItemScores]
    # More items or more runs, measured to settle a result that is in doubt.
    confirmation: list[ItemScores] | None = None
    # While a sampled reference is recorded: two of its runs, which show its noise.
    two_runs: tuple[list[ItemScores], list[ItemScores]] | None = None
    # Whether the task has no gold answers, so that scores are likeness to the reference's outputs.
    is_likeness: bool = False
    lower_is_better: frozenset[str] = frozenset()

    @property
    def most_scores(self) -> list[ItemScores]:
        return self.confirmation or self.scores


class TaskComparison(NamedTuple):
    """A task's scores against the reference's and the accepted ones."""

    # Those that make the verdict. The first is the task's main one, against the reference.
    deciding: list[MetricComparison]
    # The main ones, for the verdict across tasks.
    against_reference: MetricComparison | None
    against_accepted: MetricComparison | None
    # The tokens in its answers over the reference's, if they were counted.
    length: Ratio | None


def compare_task(
    measurement: TaskMeasurement,
    reference: TaskScores,
    accepted: TaskScores | None,
    thresholds: Thresholds,
    is_reference: bool = False,
) -> TaskComparison:
    """Compare a task with the reference, and with the accepted scores where those add anything."""
    length = length_ratio(ScoreTable.of(reference.items), ScoreTable.of(measurement.most_scores))
    main_accepted = None
    regressions: list[MetricComparison] = []
    if accepted and {item.id for item in accepted.items} & {s.id for s in measurement.scores}:
        test = DropTest(thresholds, "accuracy_regression")
        main_accepted, regressions = _with_second_look(accepted, measurement, test, is_own=True)
    if measurement.is_likeness:
        is_only_gate = is_reference or bool(accepted and not regressions)
        likeness = _likeness(measurement, reference, thresholds, is_only_gate)
        return TaskComparison([likeness, *regressions], None, main_accepted, length)
    main, drops = _with_second_look(reference, measurement, DropTest(thresholds), is_reference)
    # A build that passes against the reference need not rule out a fall from its own scores too.
    suspected = [one for one in regressions if one.verdict == "fail" or one.is_borderline]
    return TaskComparison([*drops, *suspected], main, main_accepted, length)


def _with_second_look(
    stored: TaskScores, measurement: TaskMeasurement, test: DropTest, is_own: bool
) -> tuple[MetricComparison, list[MetricComparison]]:
    """The main comparison, and those that count. One in doubt is redone on the confirmation."""
    hashes = {item.id: item.hash for item in stored.items}

    def compared(items: Sequence[ItemScores]) -> list[MetricComparison]:
        shared = {item.id: item for item in items if hashes.get(item.id) == item.hash}
        lower_is_better = measurement.lower_is_better
        before = ScoreTable.of([i for i in stored.items if i.id in shared], lower_is_better)
        now = ScoreTable.of(shared.values(), lower_is_better)
        return compare_tables(before, now, test.thresholds, test.name, is_own)

    first = compared(measurement.scores)
    if not (measurement.confirmation and any(one.is_in_doubt for one in first)):
        return first[0], deciding(first)
    runs = len(measurement.confirmation[0].outcomes)
    again = {one.gate.group: one for one in compared(measurement.confirmation)}
    final = []
    for one in first:
        if one.is_in_doubt and one.gate.group in again:
            one = again[one.gate.group].with_basis(first_p_value=one.statistics.p_value, runs=runs)
        final.append(one)
    return final[0], deciding(final)


def compare_tables(
    baseline: ScoreTable,
    new: ScoreTable,
    thresholds: Thresholds,
    name: GateName = "accuracy_drop",
    is_own: bool = False,
) -> list[MetricComparison]:
    """Compare every metric, on all the items and on each subtask.

    The main comparison comes first. It has half of the significance level, and the others share
    the rest. `is_own` says that the baseline is the same build's, so that none of the loss is put
    down to quantization.
    """
    for metric, column in baseline.metrics.items():
        if lost := column.keys() - new.metrics.get(metric, {}).keys():
            raise InputError(f"{len(lost)} items no longer have {metric}, such as {min(lost)!r}")
    shares = [one for one in baseline.metrics if baseline.is_share(one) and new.is_share(one)]
    columns = [
        (metric, part, cells)
        for metric, part, cells in _cells(baseline, shares)
        if is_own or metric != GOLD_PROBABILITY
    ]
    found = []
    for number, (metric, part, cells) in enumerate(columns):
        before = {id_: baseline.metrics[source][id_] for id_, source in cells.items()}
        now = {id_: new.metrics[source][id_] for id_, source in cells.items()}
        share = 0.5 / (len(columns) - 1) if number else 0.5
        is_share = metric in shares or metric == _MIXED
        tolerated = _tolerated(metric, is_share, thresholds, name, is_own)
        test = DropTest(thresholds, name, tolerated, share if len(columns) > 1 else 1.0)
        has_labels = all(len(score.labels) == 2 for score in (*before.values(), *now.values()))
        if not is_share:
            one = compare_relative(before, now, test, metric, metric in new.lower_is_better)
        elif is_of_classes(metric) and has_labels:
            one = compare_classes(before, now, test, metric)
        else:
            one = compare_scores(before, now, test)
        gate = replace(one.gate, group=", ".join(filter(None, (part, metric))))
        found.append(replace(one, gate=gate, metric=metric, part=part))
    if SAME_RESTRAINT in baseline.metrics and baseline.metrics.keys().isdisjoint(_OF_CALLS):
        # The baseline made no call, so there is none to compare.
        gate = Gate(name, Estimate(None), found[0].gate.limits, group=SAME_CALL)
        found.append(replace(found[0], gate=gate, metric=SAME_CALL))
    return found


def _tolerated(
    metric: str, is_share: bool, thresholds: Thresholds, name: GateName, is_own: bool
) -> float:
    if name == "accuracy_regression":
        return 0.0 if is_share else thresholds.min_drop
    if is_share:
        disagreement = thresholds.disagreement if metric in AGREEMENTS else 0.0
        return min(thresholds.budget.accuracy_drop + disagreement, 0.99)
    if is_own and thresholds.source("relative_loss") != "user":
        return thresholds.min_drop
    return thresholds.relative_loss


def _cells(
    baseline: ScoreTable, shares: Sequence[str]
) -> Iterator[tuple[str, str, dict[str, str]]]:
    """For each comparison: its metric, its subtask, and by item the metric to read."""
    leading = baseline.leading_metrics(shares)
    names = set(leading.values())
    if len(names) > 1:
        cells = {id_: m for part, m in leading.items() for id_ in baseline.ids_by_part(m)[part]}
        yield _MIXED, "", cells
    metrics = sorted(baseline.metrics, key=lambda name: name not in names)
    for metric in metrics:
        yield metric, "", dict.fromkeys(baseline.metrics[metric], metric)
    if len(set(baseline.parts.values())) > 1:
        for metric in metrics:
            for part, ids in baseline.ids_by_part(metric).items():
                yield metric, part, dict.fromkeys(ids, metric)


def deciding(comparisons: Sequence[MetricComparison]) -> list[MetricComparison]:
    """The comparisons that make the verdict: the main one, and the others that say something."""
    main, *others = comparisons
    return [main, *filter(_counts, others)]


def _counts(one: MetricComparison) -> bool:
    if one.verdict == "fail":
        return True
    if one.part:
        # A subtask is too small to pass alone. Among many, some would fail alone by chance, but
        # none would lose half its score.
        return one.fails_alone and one.statistics.score <= one.statistics.baseline / 2
    if one.metric == SAME_RESTRAINT and one.verdict == "inconclusive":
        return one.fails_alone  # A log may have few such replies.
    # A further metric may score next to nothing, as a strict match often does.
    could_lose = min(one.statistics.interval[1], one.statistics.baseline)
    is_negligible = one.has_weak_baseline and could_lose <= one.test.usual_max_loss
    return one.metric in _OF_CALLS or not is_negligible


def _likeness(
    measurement: TaskMeasurement, reference: TaskScores, thresholds: Thresholds, is_only_gate: bool
) -> MetricComparison:
    """The gate on chrF++ against the reference's outputs, which harmless noise lowers too.

    So only a collapse fails here, and lesser losses are left to the accepted scores. With none of
    those for these items, a pass has to rule out `max_drop`.
    """
    before = ScoreTable.of(reference.items).metrics[""]
    now = ScoreTable.of(measurement.most_scores).metrics[""]
    found = compare_scores(before, now, DropTest(thresholds))
    full = found.statistics.baseline
    if not full:
        return found
    least = required = thresholds.min_likeness * full
    estimate = Estimate.exact(found.statistics.score, len(now))
    if is_only_gate:
        required = max(least, full - thresholds.max_drop)
        estimate = replace(estimate, low=full - found.statistics.interval[1])
    gate = Gate("likeness", estimate, Limits(least, required, higher_is_better=True))
    return replace(found, gate=gate, falls=None)


def length_ratio(reference: ScoreTable, new: ScoreTable) -> Ratio | None:
    """The tokens in the answers, over those in the reference's. An answer has at least one."""
    ids = sorted(new.lengths.keys() & reference.lengths.keys())
    now, before = ([max(side.lengths[id_], 1) for id_ in ids] for side in (new, reference))
    return Ratio.of(now, before) if ids else None


def length_metrics(ratio: Ratio) -> Metrics:
    """The ratio of lengths and its 95% interval, by their names in `results.json`."""
    return {
        "length_ratio": ratio.value,
        "length_ratio_low": finite(ratio.lower_bound(TWO_SIDED)),
        "length_ratio_high": finite(ratio.upper_bound(TWO_SIDED)),
    }


def length_gate(ratio: Ratio, limit: float, thresholds: Thresholds) -> Gate:
    """The gate on the `length_ratio` budget. A pass rules out twice the growth that it allows."""
    estimate = Estimate(
        ratio.value,
        low=ratio.lower_bound(DropTest(thresholds).alpha),
        high=ratio.upper_bound(TWO_SIDED),
        sample_size=ratio.units,
        min_sample_size=fewest_units(TWO_SIDED),
        standard_error=ratio.standard_error,
    )
    most = 1 + thresholds.max_loss_factor * (limit - 1)
    return Gate("length_ratio", estimate, Limits(limit, most, "user"))
