"""The value of the `accuracy` fixture."""

from functools import cached_property

from quantgate.accuracy.check import AccuracyCheck
from quantgate.accuracy.gates import Comparison
from quantgate.accuracy.measure import AccuracyProbe
from quantgate.data.stored import compact
from quantgate.files import shown, write_atomic
from quantgate.plugin.items import note_engine
from quantgate.plugin.places import out_folder
from quantgate.plugin.snapshot_gate import SnapshotGate
from quantgate.report.task_summary import spread_line
from quantgate.store.snapshots import Outcome, Slot

# The answers to a private task quote its questions.
_PRIVATE_COLUMNS = ("question", "output")
_FALLEN_KEPT = 50


class Accuracy(SnapshotGate):
    kind = "accuracy"

    def _slot(self) -> Slot:
        return self._gate.slot

    def _measure(self) -> None:
        self._probe.scores({}, keep_outputs=False)
        self._describe(None)

    def _judge(self, update: bool) -> Outcome:
        outcome = self._gate.run(update)
        self._describe(outcome.comparison)
        return outcome

    def _over_limit(self) -> str:
        return (
            "--snapshot-update never accepts such a drop from the reference. If it is acceptable, "
            f"set `accuracy_drop` under [budget.{self._engine.variant.quantization}] in the matrix"
        )

    @cached_property
    def _probe(self) -> AccuracyProbe:
        return self._run.accuracy_probe(self._engine, self._workload)

    @cached_property
    def _gate(self) -> AccuracyCheck:
        run = self._run
        return AccuracyCheck(
            self._probe, run.snapshots, run.matrix.accuracy, run.levels["accuracy"]
        )

    def _describe(self, comparison: Comparison | None) -> None:
        check, probe = self._check, self._probe
        tally = probe.tally(*probe.graded)
        check.metrics.update(tally.figures(), runs=len(probe.graded), items=len(probe.hashes))
        check.metrics["score"] = check.metrics.get("mean_score", check.metrics.get("accuracy"))
        note_engine(check, self._engine)
        if check.metrics.get("chrf") is not None or not probe.lacks_references:
            check.notes += [f"{self._workload}: {note}" for note in tally.notes()]
        if len(probe.graded) > 1:
            check.details["runs"] = [probe.tally(rows).figures() for rows in probe.graded]
            check.notes += filter(
                None, [spread_line(f"{check.variant}, {self._workload}", check.details["runs"])]
            )
        check.details["outputs_in"] = self._save_outputs()
        if comparison:
            found = comparison.statistics
            check.metrics |= {
                "score": found.new,
                "reference_score": found.reference,
                "drop": found.drop,
                "drop_low": found.interval[0],
                "drop_high": found.interval[1],
                "p_value": found.p_value,
                "right_to_wrong": found.right_to_wrong,
                "wrong_to_right": found.wrong_to_right,
            }
            fallen = comparison.fallen[:_FALLEN_KEPT]
            check.details |= {
                "causes": comparison.causes,
                "fallen": fallen,
                "binary": found.is_binary,
            }

    def _save_outputs(self) -> str:
        folder = out_folder(self._run.config) / "outputs" / self._engine.variant.id
        hidden = _PRIVATE_COLUMNS if self._probe.task.private else ()
        for run, rows in enumerate(self._probe.graded):
            lines = (
                compact({k: v for k, v in row.items() if k not in hidden}) + "\n" for row in rows
            )
            path = folder / f"{self._workload}_run{run}.jsonl"
            write_atomic(path, "".join(lines))
            self._run.peers.return_outputs([path])
        return shown(folder)
