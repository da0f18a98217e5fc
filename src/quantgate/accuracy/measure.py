"""Runs a task's items on an engine, and scores the answers."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from statistics import fmean

from msgspec import structs

from quantgate.accuracy.answering import Answerer
from quantgate.accuracy.harness import HarnessAnswerer
from quantgate.accuracy.scores import ItemScores
from quantgate.accuracy.tasks.base import Tally, Task, score_of
from quantgate.accuracy.tasks.lm_eval import LmEvalTask
from quantgate.accuracy.tasks.spec import TaskSpec
from quantgate.data.layouts import Row
from quantgate.data.records import Record
from quantgate.engines.engine import Engine
from quantgate.errors import InputError
from quantgate.files import digest
from quantgate.store.snapshots import WorkloadFingerprint

# To settle a result that is in doubt, a sampled task gets this many times as many runs.
_CONFIRMATION_FACTOR = 4
_FALLEN_HASHES = 64


def answerer_for(engine: Engine, task: Task) -> Answerer:
    return HarnessAnswerer(engine, task) if isinstance(task, LmEvalTask) else Answerer(engine, task)


class AccuracyProbe:
    """Generates a task's answers once, on first use, and grades them for the gate."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self.task = engine, task
        self.answerer = answerer_for(engine, task)
        self._asked = [item for item in task.items if item.prompt]
        # Translations with no reference in the data are scored against the reference variant's.
        self.lacks_references = task.lacks_references()
        self.graded: list[list[Row]] = []
        # By run and id.
        self._answered: dict[tuple[int, str], Row] = {}

    def widened(self, recorded: Sequence[ItemScores]) -> "AccuracyProbe | None":
        """A probe that adds evidence to this one's: all the `recorded` items, or else more runs.

        None for a greedy task on all its items, which would only give the same answers again.
        """
        spec = self.task.spec
        if spec.limit and len(recorded) > len(self._asked):
            limit = self.task.limit_to_hold(Counter(item.part for item in recorded))
            spec = structs.replace(spec, limit=limit)
        elif self.sampled_runs:
            spec = structs.replace(spec, runs=_CONFIRMATION_FACTOR * spec.runs)
        else:
            return None
        return self._with(spec)

    def two_runs(self, fallbacks: Mapping[str, str]) -> tuple[list[ItemScores], list[ItemScores]]:
        """The scores of the first run and of the second, which is made if the task has only one."""
        probe = self._with(structs.replace(self.task.spec, runs=2))
        with closing(probe.task):
            graded = [[probe._grade(row, fallbacks) for row in rows] for rows in probe._runs]
        first, second = (self._by_item([rows], {}) for rows in graded)
        return first, second

    @property
    def sampled_runs(self) -> int | None:
        """The number of runs, if the task is sampled."""
        return self.task.spec.runs if self.task.sampling().temperature else None

    def _with(self, spec: TaskSpec) -> "AccuracyProbe":
        """A probe of the same task with other keys, which shares the answers made so far."""
        other = AccuracyProbe(self.engine, type(self.task)(spec))
        other._answered = self._answered
        return other

    @cached_property
    def fingerprint(self) -> WorkloadFingerprint:
        task, tokenizer = self.task, self.engine.tokenizer.fingerprint
        return WorkloadFingerprint.of(task.scorer_identity, tokenizer, task.sampling(), {})

    @cached_property
    def hashes(self) -> dict[str, str]:
        asked, gold = self.answerer.requests, self.task.gold_fields
        return {
            i.id: digest([asked[i.id], [i.fields.get(key) for key in gold]]) for i in self._asked
        }

    def sample_of_requests(self, fallen: Collection[str]) -> list[str]:
        """Hashes that another task shares if it grades the same answers, whatever its subset.

        They are of the first items, and of those that fell, which are what must not count twice.
        """
        asked, sampling = self.answerer.requests, self.fingerprint.sampling
        first = sorted(digest([asked[item.id], sampling]) for item in self._asked[:4])
        worse = sorted(digest([asked[id_], sampling]) for id_ in fallen if id_ in asked)
        return [*first, *worse[:_FALLEN_HASHES]]

    @property
    def lower_is_better(self) -> frozenset[str]:
        return frozenset(name for row in self.graded[0] for name in row.get("lower_is_better", ()))

    def own_answers(self) -> dict[str, str]:
        """This build's answers to the items that are scored against the reference's."""
        found = {row["problem_id"]: self.task.reference_answer(row) for row in self._runs[0]}
        return {id_: answer for id_, answer in found.items() if answer is not None}

    def scores(self, fallbacks: Mapping[str, str], keep_outputs: bool) -> list[ItemScores]:
        """Grade every run. `fallbacks` are the references for items whose data has none."""
        self.graded = [[self._grade(row, fallbacks) for row in rows] for rows in self._runs]
        return self._by_item(self.graded, fallbacks if keep_outputs else {})

    def _by_item(self, runs: Sequence[list[Row]], outputs: Mapping[str, str]) -> list[ItemScores]:
        return [
            _item_scores(rows, self.hashes[item.id], outputs.get(item.id))
            for item, *rows in zip(self.task.items, *runs, strict=True)
            if item.prompt
        ]

    def tally(self, *runs: list[Row]) -> Tally:
        tally = self.task.tally()
        for row in (row for rows in runs for row in rows):
            tally.add(row)
        return tally

    def _grade(self, row: Row, fallbacks: Mapping[str, str]) -> Row:
        id_ = row["problem_id"]
        with_reference = {"reference": fallbacks[id_], **row} if id_ in fallbacks else row
        return self.task.grade(Record(f"{self.task.spec.name}, {id_}", with_reference))

    @cached_property
    def _runs(self) -> list[list[Row]]:
        task = self.task
        if errors := self.answerer.errors(task.sampling(), task.items):
            id_, problem = next(iter(errors.items()))
            raise InputError(
                f"{len(errors)} items cannot be asked, and none may be left out. {id_}: {problem}"
            )
        for run in range(task.spec.runs):
            wanted = [item for item in task.items if (run, item.id) not in self._answered]
            for rows in self.answerer.batches(task.sampling(run), wanted):
                self._answered.update({(run, row["problem_id"]): row for row in rows})
        return [[self._answered[run, i.id] for i in task.items] for run in range(task.spec.runs)]


def _item_scores(runs: Sequence[Row], hash: str, output: str | None) -> ItemScores:
    """From one item's graded rows."""
    first = runs[0]
    names = [name for name in first.get("metrics", ()) if all(name in r["metrics"] for r in runs)]
    return ItemScores(
        id=first["problem_id"],
        hash=hash,
        scores=[] if names else [round(float(score_of(row) or 0), 6) for row in runs],
        outcomes=[row["outcome"] for row in runs],
        output=output,
        tokens=round(fmean(row["n_tokens"] for row in runs), 2) if "n_tokens" in first else None,
        metrics={name: round(fmean(r["metrics"][name] for r in runs), 6) for name in names},
        weights=first.get("weights", {}),
        labels=tuple(first.get("labels", ())) if len(runs) == 1 else (),
        part=first.get("subtask", ""),
    )
