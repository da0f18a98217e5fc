"""The steps of an accuracy check: which snapshots apply, what is measured and what is stored.

# Accuracy

- `score`, `reference_score`, `items`: the two scores, and the items that they are over.
- `drop`, `p_value`: the reference's score less the build's, and its significance.
- `right_to_wrong`, `wrong_to_right`: the items whose scores changed.
- `recovery`: the score over the reference's, as on model cards. For `all tasks`, its mean over the
  `tasks`.
- `length_ratio`: the tokens in the build's answers over the reference's.
- `relative_loss`: the loss in a metric that is not a share, such as perplexity.

`drop`, `recovery`, `length_ratio` and `relative_loss` each have a 95% interval, with the endings
`_low` and `_high`. A task adds its own figures, such as `lm_eval:acc`.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from msgspec import structs

from quantgate.accuracy.drop import MetricComparison
from quantgate.accuracy.gates import (
    TaskComparison,
    TaskMeasurement,
    compare_tables,
    compare_task,
    deciding,
    length_gate,
    length_metrics,
)
from quantgate.accuracy.measure import AccuracyProbe
from quantgate.accuracy.pooled import drop_metrics, recovery
from quantgate.accuracy.power import power_gates
from quantgate.accuracy.scores import (
    ACCEPTED,
    REFERENCE,
    ItemScores,
    ScoreTable,
    TaskScores,
    mostly_empty,
    run_scores,
)
from quantgate.core.payloads import AccuracyPayload
from quantgate.core.results import Check, Problem
from quantgate.core.rule import Gate, worst
from quantgate.data.stored import compact
from quantgate.errors import EngineError, InputError, ReferenceUnusable, Unsupported
from quantgate.files import shown, write_atomic
from quantgate.steps import Comparison, Context, Steps, failing, not_passing, snapshot_remedy
from quantgate.store.snapshots import NotComparable, Snapshots, changes

TaskSnapshots = Snapshots[TaskScores, TaskScores]
# The answers to a private task quote its questions.
_PRIVATE_COLUMNS = ("question", "output")
_FALLEN_KEPT = 50


class _AccuracySteps(Steps[TaskSnapshots, TaskMeasurement]):
    """What recording a task's reference and comparing with it share."""

    def __init__(self, context: Context, probe: AccuracyProbe) -> None:
        thresholds = context.thresholds.with_max_drop(probe.task.spec.max_drop)
        super().__init__(replace(context, thresholds=thresholds))
        self._probe = probe
        try:
            probe.answerer.require_engine()
        except Unsupported as error:
            if context.reference_file.existing:  # It could once, so this must not be a skip.
                raise EngineError(f"{error}, though its reference was recorded") from None
            raise

    def observe(self, check: Check) -> Check:
        """The task's own figures, which need no snapshot."""
        self._probe.scores({}, keep_outputs=False)
        return self._with_figures(check)

    def _with_figures(self, check: Check) -> Check:
        probe = self._probe
        tally = probe.tally(*probe.graded)
        metrics = {**tally.figures(), "runs": len(probe.graded), "items": len(probe.hashes)}
        metrics["score"] = metrics.get("mean_score", metrics.get("accuracy"))
        is_graded = metrics.get("chrf") is not None or not probe.lacks_references
        runs = probe.graded if len(probe.graded) > 1 else []
        payload = AccuracyPayload(
            outputs_in=self._write_outputs(),
            task_notes=[*tally.notes(), *probe.answerer.notes()] if is_graded else [],
            max_drop=probe.task.spec.max_drop,
            runs=[dict(probe.tally(rows).figures()) for rows in runs],
        )
        return structs.replace(check, metrics=metrics, payload=payload)

    def _to_keep_up_with(self, replaced: TaskScores | None) -> TaskScores | None:
        """The scores that an update may not fall below: those of the same questions.

        Another grader or a lower `max_tokens` can hide a loss, so neither excuses a fall.
        """
        if replaced is None or self.context.options.accept_regression:
            return None
        items = [item for item in replaced.items if self._probe.hashes.get(item.id) == item.hash]
        return structs.replace(replaced, items=items)

    def _unpaired(self, before: TaskScores | None) -> Problem | None:
        return self.context.nothing_in_common("items") if before and not before.items else None

    def _refuse_to_shrink(self, stored: TaskScores) -> None:
        if len(stored.items) > len(self._probe.hashes):
            raise InputError(
                f"{shown(self.context.file.own)} holds {len(stored.items)} items, and this run "
                f"would cut it down to {len(self._probe.hashes)}. Run them all, or delete the "
                "file and add --accept-regression."
            )

    def _write_outputs(self) -> str:
        store = self.context.store
        folder = store.out / "outputs" / self.variant.id
        hidden = _PRIVATE_COLUMNS if self._probe.task.private else ()
        for run, rows in enumerate(self._probe.graded):
            kept = ({k: v for k, v in row.items() if k not in hidden} for row in rows)
            path = folder / f"{self.context.workload}_run{run}.jsonl"
            write_atomic(path, (compact(row) + "\n" for row in kept))
            store.publish(path)
        return shown(folder)


class RecordScores(_AccuracySteps):
    """Records the reference variant's scores."""

    def load(self) -> TaskSnapshots:
        """The snapshot that is to be replaced."""
        stored = self.context.file.read_before_update(partial(TaskScores.read, name=REFERENCE))
        if stored is None:
            return Snapshots(None)
        # A corrected grader is no reason to lose items.
        regraded = structs.replace(self._probe.fingerprint, scorer=stored.fingerprint.scorer)
        if not stored.differences(regraded, self._probe.hashes):
            self._refuse_to_shrink(stored)
        return Snapshots(stored)

    def measure(self, baseline: TaskSnapshots) -> TaskMeasurement:
        probe, answers = self._probe, self._probe.own_answers()
        two_runs = probe.two_runs(answers) if probe.sampled_runs else None
        return TaskMeasurement(probe.scores(answers, keep_outputs=True), two_runs=two_runs)

    def compare(self, measurement: TaskMeasurement, baseline: TaskSnapshots) -> Comparison:
        """Only whether the scores are enough for a build to be judged against."""
        if problem := mostly_empty(run_scores(measurement.scores)):
            message = f"{problem}. Check the prompt, the chat template and `stop`."
            return Comparison([], Problem("input", message))
        main, stored = self._against_itself(measurement.scores), baseline.reference
        if not main.has_weak_baseline:
            power = self._power(measurement)
            before = None if self._probe.lacks_references else self._to_keep_up_with(stored)
            worse = self._regressions(measurement, before)
            if before and stored and len(before.items) == len(stored.items):
                # Adding items is how a small task is mended, so its few need only show no fall.
                worse = [gate for gate in worse if (gate.estimate.value or 0.0) > 0]
            gates = not_passing(power) or worse or power
            return Comparison(gates, self._unpaired(before))
        if stored is None or self._against_itself(stored.items).has_weak_baseline:
            return Comparison([main.gate])
        message = (
            f"the reference scores only {main.statistics.score:.1%}, so this task cannot show a "
            f"loss. It would replace {shown(self.context.file.own)}, which can. Find out what "
            "broke, or delete the file and add --accept-regression."
        )
        return Comparison([], Problem("input", message))

    def describe(
        self, check: Check, measurement: TaskMeasurement, baseline: TaskSnapshots
    ) -> Check:
        remedy = "record_all" if check.has_regressed else None
        check = structs.replace(self._with_figures(check), remedy=remedy)
        falls = self._against_itself(measurement.scores).falls
        if falls and check.metrics["score"] is None:
            return structs.replace(check, metrics=check.metrics | {"score": falls.score})
        return check

    def snapshot(self, measurement: TaskMeasurement, baseline: TaskSnapshots) -> Iterable[str]:
        fingerprint, provenance = self._probe.fingerprint, self.engine.provenance
        return TaskScores(fingerprint, None, provenance, measurement.scores).text(REFERENCE)

    def _regressions(self, measurement: TaskMeasurement, before: TaskScores | None) -> list[Gate]:
        """The gates on which the reference may be worse than the snapshot to be replaced."""
        if before is None or not before.items:
            return []
        measurement = replace(measurement, lower_is_better=self._probe.lower_is_better)
        compared = compare_task(measurement, before, None, self.context.thresholds, True)
        return not_passing(one.gate for one in compared.deciding)

    def _power(self, measurement: TaskMeasurement) -> list[Gate]:
        """The gate on whether the reference's own later runs can pass."""
        runs, lower_is_better = self._probe.sampled_runs, self._probe.lower_is_better
        sides = measurement.two_runs or (measurement.scores, measurement.scores)
        first, second = (ScoreTable.of(side, lower_is_better) for side in sides)
        compared = compare_tables(first, second, self.context.thresholds, is_own=True)
        return power_gates(deciding(compared), runs, noise_scale=(runs or 1) ** -0.5)

    def _against_itself(self, items: Sequence[ItemScores]) -> MetricComparison:
        table = ScoreTable.of(items, self._probe.lower_is_better)
        return compare_tables(table, table, self.context.thresholds, "accuracy_regression", True)[0]


class CompareScores(_AccuracySteps):
    """Compares a variant's scores with the reference's, and with its own accepted ones."""

    _last: tuple[TaskMeasurement, TaskComparison] | None = None

    def load(self) -> TaskSnapshots:
        context, read = self.context, partial(TaskScores.read, name=REFERENCE)
        path, reference = context.reference_file.read_reference(read)
        differences = reference.differences(self._probe.fingerprint, self._probe.hashes)
        differences = differences or self._lost_items_or_runs(reference)
        if differences:
            raise NotComparable(path, differences)
        if problem := mostly_empty(run_scores(reference.items)):
            raise ReferenceUnusable(f"{problem} in {shown(path)}, so it cannot show a loss.")
        if self.variant.is_reference:
            return Snapshots(reference, provenance=reference.provenance)
        if context.options.is_standalone:
            return Snapshots(reference)
        context.require_weights_of(reference)
        read = partial(TaskScores.read, name=ACCEPTED)
        found = context.file.read_accepted(reference, read, context.update)
        if context.update:
            if found.accepted:
                self._refuse_to_shrink(found.accepted)
            # Likeness to another reference's outputs is another figure.
            is_void = self._probe.lacks_references and not found.accepted
            before = None if is_void else self._to_keep_up_with(found.replaced)
            if unpaired := self._unpaired(before):
                return Snapshots(reference, problem=unpaired)
            return Snapshots(reference, before, problem=found.problem)
        if not found.accepted:
            return found
        if lost := found.accepted.lost_runs(self._probe.task.spec.runs):
            message = f"{shown(context.file.own)} was accepted on more runs ({lost})."
            return Snapshots(reference, problem=Problem("not_accepted", message))
        return found

    def measure(self, baseline: TaskSnapshots) -> TaskMeasurement:
        probe = self._probe
        scores = self._score(probe, baseline)
        return TaskMeasurement(
            scores, is_likeness=probe.lacks_references, lower_is_better=probe.lower_is_better
        )

    def compare(self, measurement: TaskMeasurement, baseline: TaskSnapshots) -> Comparison:
        compared, thresholds = self._compared(measurement, baseline), self.context.thresholds
        gates = [one.gate for one in compared.deciding]
        if self.context.update and not failing(gates):
            power = power_gates(compared.deciding, self._probe.sampled_runs)
            gates += not_passing(power)
        if compared.length and thresholds.budget.length_ratio:
            gates.append(length_gate(compared.length, thresholds.budget.length_ratio, thresholds))
        return Comparison(gates, baseline.problem)

    def measure_more(
        self, check: Check, measurement: TaskMeasurement, baseline: TaskSnapshots
    ) -> TaskMeasurement | None:
        """A result that is in doubt gets one more look, on more items or more runs."""
        assert baseline.reference
        is_borderline = any(c.is_borderline for c in self._compared(measurement, baseline).deciding)
        # A user who allows it may have set `limit` to save time. A recording stores its first look.
        must_decide = "inconclusive" in self.context.options.failing_verdicts
        is_undecided = check.verdict == "inconclusive" and must_decide and not self.context.update
        if measurement.confirmation or not (is_borderline or is_undecided):
            return None
        wider = self._probe.widened(baseline.reference.items)
        if wider is None:
            return None
        with closing(wider.task):
            return replace(measurement, confirmation=self._score(wider, baseline))

    def describe(
        self, check: Check, measurement: TaskMeasurement, baseline: TaskSnapshots
    ) -> Check:
        assert baseline.reference
        counted, to_reference, to_accepted, length = self._compared(measurement, baseline)
        shown_one, accepted = _to_show(counted), baseline.accepted
        fallen = {id_ for one in (to_reference, to_accepted) if one for id_ in one.flips.fallen}
        check = self._with_figures(check).with_payload(
            reference_items=len(baseline.reference.items),
            accepted_items=accepted and sum(i.id in self._probe.hashes for i in accepted.items),
            group=shown_one.gate.group,
            flips=structs.replace(shown_one.flips, fallen=shown_one.flips.fallen[:_FALLEN_KEPT]),
            against_reference=to_reference and to_reference.falls,
            against_accepted=to_accepted and to_accepted.falls,
            requests=self._probe.sample_of_requests(fallen),
        )
        is_share = shown_one.falls is not None or measurement.is_likeness
        metrics = check.metrics | drop_metrics(shown_one.statistics, is_share)
        if to_reference and to_reference.falls:
            metrics |= recovery([to_reference.falls])
        if length:
            metrics |= length_metrics(length)
        then = baseline.provenance
        return structs.replace(
            check,
            metrics=metrics,
            changes=changes(then, self.engine.provenance) if then else None,
            remedy=snapshot_remedy(check, check.failed_gates - {"accuracy_regression"}),
        )

    def snapshot(self, measurement: TaskMeasurement, baseline: TaskSnapshots) -> Iterable[str]:
        assert baseline.reference
        reference, provenance = baseline.reference.hash, self.engine.provenance
        scores = TaskScores(self._probe.fingerprint, reference, provenance, measurement.scores)
        return scores.text(ACCEPTED)

    def _compared(self, measurement: TaskMeasurement, baseline: TaskSnapshots) -> TaskComparison:
        """The comparisons, made once for each measurement: a group may have hundreds."""
        assert baseline.reference
        if self._last is None or self._last[0] is not measurement:
            thresholds, is_reference = self.context.thresholds, self.variant.is_reference
            sides = baseline.reference, baseline.accepted
            self._last = measurement, compare_task(measurement, *sides, thresholds, is_reference)
        return self._last[1]

    def _lost_items_or_runs(self, reference: TaskScores) -> list[str]:
        """What the reference has and this run lacks. Only `limit` may leave items out."""
        task = self._probe.task
        lost_runs = reference.lost_runs(task.spec.runs)
        lost = [lost_runs] if lost_runs else []
        missing = len(reference.items) - len(self._probe.hashes)
        if missing and not task.holds_subset():
            lost.append(f"{missing} of its items are no longer in the data (`limit` runs a subset)")
        return lost

    def _score(self, probe: AccuracyProbe, baseline: TaskSnapshots) -> list[ItemScores]:
        assert baseline.reference
        gold = {one.id: one.output for one in baseline.reference.items if one.output is not None}
        return probe.scores(gold, keep_outputs=False)


def _to_show(counted: Sequence[MetricComparison]) -> MetricComparison:
    """The comparison that a check's metrics are from: the first that failed, or the main one."""
    failed = [one for one in counted if one.verdict == "fail"]
    alike = [one for one in counted if one.gate.group == counted[0].gate.group]
    verdict = worst(one.verdict for one in alike)
    return failed[0] if failed else [one for one in alike if one.verdict == verdict][-1]
