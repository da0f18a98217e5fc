"""The steps of an accuracy check: which snapshots apply, what is measured and what is stored."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from msgspec import structs, to_builtins

from quantgate.accuracy.drop import Comparison
from quantgate.accuracy.gates import (
    Baseline,
    Judgement,
    Measurement,
    compare_tables,
    judge,
    length_gate,
)
from quantgate.accuracy.measure import AccuracyProbe
from quantgate.accuracy.pooled import EVIDENCE, Evidence, Falls, recovery
from quantgate.accuracy.scores import ScoreTable, mostly_empty, run_scores
from quantgate.accuracy.snapshot import ACCEPTED, REFERENCE, ItemScores, TaskScores
from quantgate.accuracy.tasks.base import Task
from quantgate.data.stored import Damaged, compact
from quantgate.errors import EngineError, InputError, Unsupported
from quantgate.files import shown, write_atomic
from quantgate.store.snapshots import NotAccepted, NotComparable, ReferenceUnusable, changes
from quantgate.verdicts.check import WORST_FIRST, Check, GateResult, Remedy
from quantgate.verdicts.steps import Context, Steps

# The answers to a private task quote its questions.
_PRIVATE_COLUMNS = ("question", "output")
_FALLEN_KEPT = 50


class _AccuracySteps(Steps):
    """What recording a task's reference and comparing with it share."""

    _measurement: Measurement

    def __init__(self, context: Context, task: Task, task_count: int) -> None:
        """`task_count` is the number of tasks in the matrix."""
        super().__init__(context)
        store, name = context.store, context.workload
        self._file = store.snapshot(self.variant, name, self.variant.build)
        self._reference_file = store.snapshot(self.variant, name, self.variant.reference)
        self._task_count = task_count
        if task not in context.cache:
            probe = AccuracyProbe(self.engine, task)
            try:
                probe.answerer.require_engine()
            except Unsupported as error:
                if self._reference_file.existing:  # It could once, so this must not be a skip.
                    raise EngineError(f"{error}, though its reference was recorded") from None
                raise
            context.cache[task] = probe
        self._probe: AccuracyProbe = context.cache[task]

    def describe(self, check: Check) -> None:
        probe = self._probe
        tally = probe.tally(*probe.graded)
        check.metrics.update(tally.figures(), runs=len(probe.graded), items=len(probe.hashes))
        check.metrics["score"] = check.metrics.get("mean_score", check.metrics.get("accuracy"))
        check.details["outputs_in"] = self._write_outputs()
        if check.metrics.get("chrf") is not None or not probe.lacks_references:
            check.details["task_notes"] = [*tally.notes(), *probe.answerer.notes()]
        if len(probe.graded) > 1:
            check.details["runs"] = [probe.tally(rows).figures() for rows in probe.graded]

    def observe(self, check: Check) -> None:
        """Scores need no snapshot."""
        self._probe.scores({}, keep_outputs=False)
        _AccuracySteps.describe(self, check)

    def _differences(self, stored: TaskScores) -> list[str]:
        return stored.differences(self._probe.fingerprint, self._probe.hashes)

    def _refuse_to_shrink(self, stored: TaskScores) -> None:
        if len(stored.items) > len(self._probe.hashes):
            raise InputError(
                f"{shown(self._file.own)} holds {len(stored.items)} items, and this run would cut "
                f"it down to {len(self._probe.hashes)}. Run them all, or move the file away."
            )

    def _write_snapshot(self, format_name: str, reference: str | None) -> None:
        fingerprint, scores = self._probe.fingerprint, self._measurement.scores
        snapshot = TaskScores(fingerprint, reference, self.engine.provenance, scores)
        self.context.store.write_snapshot(self._file, snapshot.text(format_name))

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

    _stored: TaskScores | None = None

    def read_baseline(self) -> None:
        stored = self._file.read_before_update(partial(TaskScores.read, name=REFERENCE))
        if stored:  # A corrected grader is no reason to lose items.
            fingerprint = structs.replace(stored.fingerprint, scorer=self._probe.fingerprint.scorer)
            stored = structs.replace(stored, fingerprint=fingerprint)
        if stored and not self._differences(stored):
            self._refuse_to_shrink(stored)
            self._stored = stored

    def measure(self) -> None:
        probe = self._probe
        self._measurement = Measurement(probe.scores(probe.own_answers(), keep_outputs=True))

    def judge(self) -> list[GateResult]:
        if problem := mostly_empty(run_scores(self._measurement.scores)):
            message = f"{problem}. Check the prompt, the chat template and `stop`."
            return [GateResult.of_error(InputError(message))]
        weak = self._weakness(self._measurement.scores)
        if weak and self._stored and not self._weakness(self._stored.items):
            message = (
                f"the reference scores {weak.value:.1%}, too little to tell a dead model from it. "
                f"It would replace {shown(self._file.own)}, which can. Find out what broke, or "
                "move the file away."
            )
            return [GateResult.of_error(InputError(message))]
        return [weak] if weak else []

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        return False

    def store(self) -> None:
        self._write_snapshot(REFERENCE, None)

    def _weakness(self, items: Sequence[ItemScores]) -> GateResult | None:
        table = ScoreTable.of(items, self._probe.lower_is_better)
        gate = compare_tables(table, table, self.context.thresholds, is_accepted=True)[0].gate
        return gate if gate.name == "baseline_score" else None

    def describe(self, check: Check) -> None:
        super().describe(check)
        if check.metrics["score"] is None:
            table = ScoreTable.of(self._measurement.scores, self._probe.lower_is_better)
            main = compare_tables(table, table, self.context.thresholds)[0]
            check.metrics["score"] = main.statistics.new if main.is_share else None


class CompareScores(_AccuracySteps):
    """Compares a variant's scores with the reference's, and with any accepted ones."""

    _baseline: Baseline
    _judgement: Judgement
    _length: GateResult | None = None
    # Why the accepted snapshot cannot be used. The drop from the reference is judged all the same.
    _problem: InputError | None = None

    @cached_property
    def _reference(self) -> tuple[Path, TaskScores]:
        return self._reference_file.read_reference(partial(TaskScores.read, name=REFERENCE))

    def read_baseline(self) -> None:
        context, (path, reference) = self.context, self._reference
        if differences := self._differences(reference) or self._lost_evidence(reference):
            raise NotComparable(path, differences)
        if problem := mostly_empty(run_scores(reference.items)):
            raise ReferenceUnusable(f"{problem} in {shown(path)}, so it shows too little.")
        self._baseline = Baseline(reference, None, context.update, self.variant.is_reference)
        if context.update:
            stored = self._file.read_before_update(partial(TaskScores.read, name=ACCEPTED))
            if stored and stored.reference == reference.hash:
                self._refuse_to_shrink(stored)
        elif not self.variant.is_reference:
            try:
                self._baseline = Baseline(reference, self._read_accepted(reference))
            except InputError as error:
                self._problem = error

    def measure(self) -> None:
        probe = self._probe
        scores = self._score(probe)
        self._measurement = Measurement(scores, None, probe.lacks_references, probe.lower_is_better)

    def judge(self) -> list[GateResult]:
        thresholds, baseline = self.context.thresholds, self._baseline
        self._judgement = judge(self._measurement, baseline, thresholds)
        gates = [comparison.gate for comparison in self._comparisons]
        sides = baseline.reference.items, self._measurement.scores
        self._length = length_gate(ScoreTable.of(sides[0]), ScoreTable.of(sides[1]), thresholds)
        gates += [self._length] if self._length and self._length.limit else []
        return [*gates, GateResult.of_error(self._problem)] if self._problem else gates

    @property
    def _comparisons(self) -> Sequence[Comparison]:
        return self._judgement.comparisons

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        """A borderline result is confirmed once, on more items or more runs."""
        if self._measurement.confirmation or not any(c.is_borderline for c in self._comparisons):
            return False
        wider = self._probe.widened(self._baseline.reference.items)
        if wider is None:
            return False
        with closing(wider.task):
            self._measurement = replace(self._measurement, confirmation=self._score(wider))
        return True

    def store(self) -> None:
        self._write_snapshot(ACCEPTED, self._baseline.reference.hash)

    def describe(self, check: Check) -> None:
        super().describe(check)
        reference, accepted = self._baseline.reference, self._baseline.accepted
        if recorded := reference if self.variant.is_reference else accepted:
            self.baseline_provenance = recorded.provenance
            check.changes = changes(recorded.provenance, self.engine.provenance)
        check.details["reference_items"] = len(reference.items)
        if accepted:
            ids = {item.id for item in accepted.items}
            check.details["accepted_items"] = len(ids & self._probe.hashes.keys())
        check.details["remedy"] = self._remedy()
        _describe_comparison(check, self._deciding())
        if falls := Falls.of(self._judgement.against_reference):
            check.metrics |= recovery([falls])
        if self._length:
            low, high = self._length.interval or (None, None)
            ratio = self._length.value
            check.metrics |= {
                "length_ratio": ratio,
                "length_ratio_low": low,
                "length_ratio_high": high,
            }
        if self._task_count > 1:
            check.details[EVIDENCE] = to_builtins(self._evidence(falls))

    def _evidence(self, against_reference: Falls | None) -> Evidence:
        sides = self._judgement.against_reference, self._judgement.against_accepted
        return Evidence(
            tasks=self._task_count,
            requests=self._probe.sample_of_requests({i for s in sides if s for i in s.fallen}),
            reference=against_reference,
            accepted=Falls.of(self._judgement.against_accepted),
        ).with_limits(self.context.thresholds)

    def _lost_evidence(self, reference: TaskScores) -> list[str]:
        """What the reference has and this run lacks. Only `limit` may leave items out."""
        task = self._probe.task
        lost = [*filter(None, [reference.lost_runs(task.spec.runs)])]
        missing = len(reference.items) - len(self._probe.hashes)
        if missing and not task.holds_subset():
            lost.append(f"{missing} of its items are no longer in the data (`limit` runs a subset)")
        return lost

    def _deciding(self) -> Comparison:
        """The first that failed, and otherwise the worst. Of equals, the main one."""
        failed = [one for one in self._comparisons if one.gate.verdict == "fail"]
        main = self._comparisons[0]
        alike = [one for one in self._comparisons if one.gate.group == main.gate.group]
        worst = min(reversed(alike), key=lambda one: WORST_FIRST.index(one.gate.verdict))
        return failed[0] if failed else worst

    def _remedy(self) -> Remedy | None:
        if self.variant.is_reference:
            return "record_all"
        gates = [*(one.gate for one in self._comparisons), *filter(None, [self._length])]
        if any(g.verdict == "fail" and not g.name.endswith("_regression") for g in gates):
            return "raise_budget"
        return "accept" if isinstance(self._problem, NotAccepted | None) else None

    def _score(self, probe: AccuracyProbe) -> list[ItemScores]:
        items = self._baseline.reference.items
        gold = {item.id: item.output for item in items if item.output is not None}
        return probe.scores(gold, keep_outputs=False)

    def _read_accepted(self, reference: TaskScores) -> TaskScores | None:
        """Optional, except for a task with no gold answers, which nothing else would gate."""
        path = self._file.existing
        if path is None and self._probe.lacks_references:
            raise NotAccepted(f"no accepted snapshot at {shown(self._file.own)}.")
        if path is None:
            return None
        try:
            accepted = TaskScores.read(path, ACCEPTED)
        except Damaged as error:
            raise NotAccepted(str(error)) from None
        if accepted.reference != reference.hash:
            raise NotAccepted(f"{shown(path)} was accepted against another reference.")
        if lost := accepted.lost_runs(self._probe.task.spec.runs):
            raise NotAccepted(f"{shown(path)} was accepted on more runs ({lost}).")
        return accepted


def _describe_comparison(check: Check, comparison: Comparison) -> None:
    found = comparison.statistics
    check.metrics |= {
        "p_value": found.p_value,
        "right_to_wrong": found.right_to_wrong,
        "wrong_to_right": found.wrong_to_right,
    }
    if comparison.is_share:
        check.metrics |= {"score": found.new, "reference_score": found.reference}
    name = "drop" if comparison.is_share else "relative_loss"
    low, high = found.interval
    check.metrics |= {name: found.drop, f"{name}_low": low, f"{name}_high": high}
    check.details["metric"] = comparison.gate.group
    fallen = comparison.fallen[:_FALLEN_KEPT]
    check.details |= {"causes": comparison.causes, "fallen": fallen, "binary": found.is_binary}
