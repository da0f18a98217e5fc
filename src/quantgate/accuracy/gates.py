"""The accuracy gates of one task: on each metric, on each subtask of a group, and on length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from quantgate.accuracy.drop import (
    Comparison,
    DropTest,
    compare_classes,
    compare_relative,
    compare_scores,
)
from quantgate.accuracy.scores import Column, ScoreTable
from quantgate.accuracy.snapshot import ItemScores, TaskScores
from quantgate.accuracy.tasks.metrics import (
    AGREEMENTS,
    GOLD_PROBABILITY,
    RIGHT_CALL,
    SAME_CALL,
    SAME_RESTRAINT,
    is_of_classes,
)
from quantgate.errors import InputError
from quantgate.verdicts.check import GateResult, Verdict
from quantgate.verdicts.statistics import Ratio
from quantgate.verdicts.thresholds import Thresholds

# The name of a group's score, where its subtasks lead with different metrics.
_MIXED = "each task's main metric"
# Without these, a build that never calls a tool would pass on the replies that need none.
_OF_CALLS = (RIGHT_CALL, SAME_CALL)


@dataclass(frozen=True)
class Measurement:
    scores: list[ItemScores]
    # More items or more runs, measured to confirm a borderline result.
    confirmation: list[ItemScores] | None = None
    # Whether the task has no gold answers, so that scores are likeness to the reference's outputs.
    is_likeness: bool = False
    lower_is_better: frozenset[str] = field(default_factory=frozenset)


@dataclass(frozen=True)
class Baseline:
    reference: TaskScores
    accepted: TaskScores | None = None
    # Whether this run is being accepted.
    is_update: bool = False
    # Whether the build is the reference, so that no loss is put down to quantization.
    is_own: bool = False


class Judgement(NamedTuple):
    # Those that make the verdict. The first is the task's main one, against the reference.
    comparisons: list[Comparison]
    # The main ones before any second look, for the verdict across tasks.
    against_reference: Comparison | None
    against_accepted: Comparison | None


def judge(measurement: Measurement, baseline: Baseline, thresholds: Thresholds) -> Judgement:
    """Against the reference, and then against the accepted scores where those add anything."""
    reference, accepted = baseline.reference, baseline.accepted
    own: list[Comparison] = []
    first_own = None
    if accepted and {item.id for item in accepted.items} & {s.id for s in measurement.scores}:
        first_own, own = _confirmed(accepted, measurement, thresholds, is_accepted=True)
    if measurement.is_likeness:
        likeness = _likeness(measurement, reference, thresholds, bool(own) or baseline.is_update)
        return Judgement([likeness, *own], None, first_own)
    if baseline.is_own and thresholds.source("relative_loss") != "user":
        thresholds = replace(thresholds, relative_loss=thresholds.min_drop)
    first, found = _confirmed(reference, measurement, thresholds, False, baseline.is_own)
    found += [
        one
        for one in own
        if one.gate.verdict == "fail" or (one.is_borderline and one.gate.verdict != "pass")
    ]
    return Judgement(found, first, first_own)


def _confirmed(
    stored: TaskScores,
    measurement: Measurement,
    thresholds: Thresholds,
    is_accepted: bool,
    is_own: bool = False,
) -> tuple[Comparison, list[Comparison]]:
    """The main comparison, and those that count. A borderline one is redone on the confirmation."""
    hashes = {item.id: item.hash for item in stored.items}

    def compared(items: Sequence[ItemScores]) -> list[Comparison]:
        shared = {item.id: item for item in items if hashes.get(item.id) == item.hash}
        sides = [item for item in stored.items if item.id in shared], shared.values()
        before, now = (ScoreTable.of(side, measurement.lower_is_better) for side in sides)
        return compare_tables(before, now, thresholds, is_accepted, is_own)

    found = first = compared(measurement.scores)
    if measurement.confirmation and any(one.is_borderline for one in first):
        runs = len(measurement.confirmation[0].outcomes)
        again = {one.gate.group: one for one in compared(measurement.confirmation)}
        found = [_second_look(one, again.get(one.gate.group), runs) for one in first]
    return first[0], deciding(found)


def _second_look(first: Comparison, second: Comparison | None, runs: int) -> Comparison:
    if not (first.is_borderline and second):
        return first
    details = second.gate.details | {"first_p_value": first.statistics.p_value, "runs": runs}
    return replace(second, gate=structs.replace(second.gate, details=details))


def compare_tables(
    baseline: ScoreTable,
    new: ScoreTable,
    thresholds: Thresholds,
    is_accepted: bool = False,
    is_own: bool = False,
) -> list[Comparison]:
    """Every metric on all the items and on each subtask. The main comparison comes first.

    That one has half of the significance level, and the others share the rest.
    """
    for metric, column in baseline.metrics.items():
        if lost := column.keys() - new.metrics.get(metric, {}).keys():
            raise InputError(f"{len(lost)} items no longer have {metric}, such as {min(lost)!r}")
    shares = [name for name in baseline.metrics if baseline.is_share(name) and new.is_share(name)]
    columns = [
        c
        for c in _columns(baseline, new, shares)
        if is_accepted or is_own or c[0] != GOLD_PROBABILITY
    ]
    found = []
    for number, (metric, part, before, now) in enumerate(columns):
        share = 1.0 if len(columns) == 1 else 0.5 / (len(columns) - 1) if number else 0.5
        if metric in shares or metric == _MIXED:
            tolerated = thresholds.accuracy_drop + thresholds.disagreement * (metric in AGREEMENTS)
            test = DropTest(thresholds, 0.0 if is_accepted else min(tolerated, 0.99), share)
            name = "accuracy_regression" if is_accepted else "accuracy_drop"
            scores = (*before.values(), *now.values())
            if is_of_classes(metric) and all(len(score.labels) == 2 for score in scores):
                one = compare_classes(before, now, test, name, metric)
            else:
                one = compare_scores(before, now, test, name)
        else:
            limit = thresholds.min_drop if is_accepted else thresholds.relative_loss
            name, test = (
                "metric_regression" if is_accepted else "metric_loss",
                DropTest(thresholds, limit, share),
            )
            one = compare_relative(before, now, test, name, metric, metric in new.lower_is_better)
        gate = structs.replace(one.gate, group=", ".join(filter(None, (part, metric))))
        found.append(replace(one, gate=gate, metric=metric, part=part))
    if SAME_RESTRAINT in baseline.metrics and baseline.metrics.keys().isdisjoint(_OF_CALLS):
        gate = GateResult(
            name="baseline_score",
            verdict="inconclusive",
            group=SAME_CALL,
            value=0.0,
            sample_size=len(baseline.metrics[SAME_RESTRAINT]),
        )
        found.append(replace(found[0], gate=gate, metric=SAME_CALL))
    return found


def _columns(
    baseline: ScoreTable, new: ScoreTable, shares: Sequence[str]
) -> Iterator[tuple[str, str, Column, Column]]:
    """The metric, the subtask and both sides' scores, for each comparison to make."""
    leading = baseline.leading_metrics(shares)
    names = {*leading.values()}
    if len(names) > 1:
        cells = [(m, i) for part, m in leading.items() for i in baseline.ids_by_part(m)[part]]
        before, now = ({i: side.metrics[m][i] for m, i in cells} for side in (baseline, new))
        yield _MIXED, "", before, now
    metrics = sorted(baseline.metrics, key=lambda name: name not in names)
    for metric in metrics:
        yield metric, "", baseline.metrics[metric], _cut(new, metric, [*baseline.metrics[metric]])
    for metric in metrics if len({*baseline.parts.values()}) > 1 else ():
        for part, ids in baseline.ids_by_part(metric).items():
            yield metric, part, _cut(baseline, metric, ids), _cut(new, metric, ids)


def _cut(table: ScoreTable, metric: str, ids: Sequence[str]) -> Column:
    return {id_: table.metrics[metric][id_] for id_ in ids}


def deciding(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Those that make the verdict.

    A subtask is too small to pass alone, so it counts only if it fails or has collapsed. A further
    metric on which the baseline scores next to nothing does not count, unless it is of tool calls.
    """
    main, *others = comparisons
    return [main, *filter(_counts, others)]


def _counts(one: Comparison) -> bool:
    gate, found = one.gate, one.statistics
    if one.part and gate.verdict != "fail":
        # Among many subtasks, some would fail alone by chance, but none would lose half its score.
        return bool(gate.details.get("fails_alone")) and found.new <= found.reference / 2
    if one.metric == SAME_RESTRAINT and gate.verdict == "inconclusive":
        return bool(gate.details.get("fails_alone"))  # A log may have few such replies.
    return gate.name != "baseline_score" or one.metric in _OF_CALLS


def _likeness(
    measurement: Measurement, reference: TaskScores, thresholds: Thresholds, is_accepted: bool
) -> Comparison:
    """The reference scores 100 against itself, and harmless noise is enough to lower that.

    So only a collapse fails here. Anything else is left to the accepted scores.
    """
    before, now = (
        ScoreTable.of(side).metrics[""] for side in (reference.items, measurement.scores)
    )
    found = compare_scores(before, now, DropTest(thresholds, thresholds.accuracy_drop))
    if not (found.fallen or is_accepted) or not found.statistics.reference:
        return found
    value, limit = found.statistics.new, thresholds.min_likeness * found.statistics.reference
    verdict: Verdict = "fail" if value < limit else "pass" if is_accepted else "inconclusive"
    gate = GateResult(
        name="likeness", verdict=verdict, value=value, limit=limit, sample_size=len(now)
    )
    return replace(found, gate=gate, is_borderline=False)


def length_gate(
    reference: ScoreTable, new: ScoreTable, thresholds: Thresholds
) -> GateResult | None:
    """The tokens in the answers, over those in the reference's. It passes if there is no budget."""
    ids = sorted(new.lengths.keys() & reference.lengths.keys())
    if not ids:
        return None
    # An answer is at least its end token.
    ratio = Ratio.of(*([max(side.lengths[id_], 1) for id_ in ids] for side in (new, reference)))
    limit, test = thresholds.length_ratio, DropTest(thresholds)
    verdict: Verdict = "pass"
    needed = None
    if limit and ratio.lower_bound(1 - test.alpha) > limit:
        verdict = "fail"
    elif limit and ratio.value > limit:
        verdict, needed = "inconclusive", ratio.units_to_exceed(limit, 1 - test.alpha) - len(ids)
    return GateResult(
        name="length_ratio",
        verdict=verdict,
        value=ratio.value,
        interval=(ratio.lower_bound(0.975), ratio.upper_bound(0.975)) if len(ids) > 1 else None,
        limit=limit,
        limit_source="user",
        sample_size=len(ids),
        more_needed=None if needed is None else max(needed, 1),
    )
