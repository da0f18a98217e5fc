"""Running a task on an engine, and grading it."""

from collections.abc import Mapping
from functools import cached_property

from msgspec import structs

from quantgate.engines.engine import Engine
from quantgate.errors import InputError
from quantgate.files import digest
from quantgate.measure.answering import Answerer
from quantgate.results.fingerprint import Fingerprint
from quantgate.results.task_scores import ItemScores
from quantgate.tasks.answers import after_thinking
from quantgate.tasks.base import Row, Tally, Task, score_of
from quantgate.tasks.registry import make_task
from quantgate.workloads.records import Record

# The fields that decide an item's score, besides the answer.
_GOLD = ("gold_answer", "reference", "gold_label", "summary_text")
# A sampled task is confirmed on this many times its runs.
_CONFIRMING = 4


class AccuracyProbe:
    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self.task = engine, task
        self._answerer = Answerer(engine, task)
        self._asked = [item for item in task.items if item.prompt]
        # Translations with no reference in the data are scored against the reference variant's.
        bare = [item.id for item in self._asked if "reference" not in item.fields]
        self.lacks_references = task.spec.kind == "translation" and bool(bare)
        if self.lacks_references and len(bare) < len(self._asked):
            raise InputError(
                f"{task.spec.name}: {len(bare)} of {len(self._asked)} rows have no reference, such "
                f"as {bare[0]}. The gate needs one for every row, or for none."
            )
        self.graded: list[list[Row]] = []
        # By run and id.
        self._answered: dict[tuple[int, str], Row] = {}

    def widened(self, items: int) -> "AccuracyProbe | None":
        """A probe that adds evidence to this one's: up to `items` items, or else more runs.

        None for a greedy task on all its items, which would only give the same answers again.
        """
        spec = self.task.spec
        if spec.limit and items > len(self._asked):
            spec = structs.replace(spec, limit=items + len(self.task.items) - len(self._asked))
        elif spec.temperature:
            spec = structs.replace(spec, runs=_CONFIRMING * spec.runs)
        else:
            return None
        wider = AccuracyProbe(self.engine, make_task(spec))
        wider._answered = self._answered
        return wider

    @cached_property
    def fingerprint(self) -> Fingerprint:
        tokenizer = self.engine.tokenizer.fingerprint
        return Fingerprint.of(self.task.scorer_identity, tokenizer, self.task.sampling(), {})

    @cached_property
    def hashes(self) -> dict[str, str]:
        prompts = self._answerer.prompts
        return {
            i.id: digest([prompts[i.id], [i.fields.get(key) for key in _GOLD]]) for i in self._asked
        }

    def own_outputs(self) -> dict[str, str]:
        return {row["problem_id"]: after_thinking(row["output"]).strip() for row in self._runs[0]}

    def scores(self, stand_ins: Mapping[str, str], keep_outputs: bool) -> list[ItemScores]:
        """`stand_ins` are the references of the items that have none."""
        self.graded = [[self._grade(row, stand_ins) for row in rows] for rows in self._runs]
        return [
            ItemScores(
                id=item.id,
                hash=self.hashes[item.id],
                scores=[round(float(score_of(row) or 0), 6) for row in rows],
                outcomes=[row["outcome"] for row in rows],
                output=stand_ins.get(item.id)
                if keep_outputs and "reference" not in item.fields
                else None,
            )
            for item, *rows in zip(self.task.items, *self.graded, strict=True)
            if item.prompt
        ]

    def tally(self, *runs: list[Row]) -> Tally:
        tally = self.task.tally()
        for row in (row for rows in runs for row in rows):
            tally.add(row)
        return tally

    def _grade(self, row: Row, stand_ins: Mapping[str, str]) -> Row:
        id_ = row["problem_id"]
        with_reference = {"reference": stand_ins[id_], **row} if id_ in stand_ins else row
        return self.task.grade(Record(f"{self.task.spec.name}, {id_}", with_reference))

    @cached_property
    def _runs(self) -> list[list[Row]]:
        task = self.task
        if errors := self._answerer.errors(task.sampling(), task.items):
            id_, problem = next(iter(errors.items()))
            raise InputError(
                f"{len(errors)} items cannot be asked, and none may be left out. {id_}: {problem}"
            )
        for run in range(task.spec.runs):
            wanted = [item for item in task.items if (run, item.id) not in self._answered]
            for rows in self._answerer.batches(task.sampling(run), wanted):
                self._answered.update({(run, row["problem_id"]): row for row in rows})
        return [[self._answered[run, i.id] for i in task.items] for run in range(task.spec.runs)]
