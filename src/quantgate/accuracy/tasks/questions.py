"""Tasks whose rows are `TASK_runN.jsonl`: a question, a gold answer and the model's output."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar, NamedTuple

from quantgate.accuracy.tasks.base import Generation, Item, Row, Task
from quantgate.accuracy.tasks.spec import Options, TaskSpec
from quantgate.config.options import option
from quantgate.config.schema import Index, Text
from quantgate.data.records import Record, is_file, read_source
from quantgate.errors import InputError


class QuestionTask(Task):
    numbers_run_zero = True

    def row(self, item: Item, made: Generation) -> Row:
        return {
            **item.fields,
            "model": made.model,
            "quantization": made.quantization,
            "output": made.text,
            "n_tokens": made.n_tokens,
            "time_seconds": round(made.seconds, 6),
            "tokens_per_second": round(made.n_tokens / made.seconds, 3) if made.seconds else 0.0,
            "batch_wall_seconds": round(made.batch_seconds, 6),
        }


class Problem(NamedTuple):
    question: str
    gold: str
    # The reply that a few-shot example shows.
    worked: str


class ReasoningSpec(TaskSpec, frozen=True, kw_only=True):
    shots: Index = 0
    shots_data: Text | None = None

    source_keys = ("data", "shots_data")
    options: ClassVar[Options] = {
        "shots": option("worked examples to show first", "N", int),
        "shots-data": option("where they come from (default: the training split)", "SOURCE"),
    }


class ReasoningTask(QuestionTask):
    """A published set of problems."""

    spec: ReasoningSpec
    spec_type = ReasoningSpec
    # The Hub id, the configuration and the split.
    home: ClassVar[tuple[str, str | None, str]]
    # The split that few-shot examples come from, if the data set has one.
    shots_split: ClassVar[str | None] = None
    columns: ClassVar[tuple[str, ...]]
    instruction: ClassVar[str]

    @abstractmethod
    def problem(self, record: Record) -> Problem: ...

    def read_items(self) -> Iterator[Item]:
        source, config, split = self.home
        shots = self._shots()
        asked = [(self._worded(shot), shot.worked) for shot in shots]
        for index, record in enumerate(
            self.records(self.spec.data or source, self.columns, config, split)
        ):
            problem, id_ = self.problem(record), f"{self.kind}_{index}"
            if any(shot.question == problem.question for shot in shots):
                raise InputError(f"{record.place} is also a few-shot example, which gives it away")
            fields = {"question": problem.question, "gold_answer": problem.gold}
            yield Item(id_, self.ask(id_, self._worded(problem), asked), fields)

    def _worded(self, problem: Problem) -> str:
        return f"{problem.question}\n\n{self.instruction}"

    def _shots(self) -> list[Problem]:
        spec = self.spec
        if not spec.shots:
            return []
        source = spec.shots_data or spec.data or self.home[0]
        if not spec.shots_data and (is_file(source) or not self.shots_split):
            raise InputError(
                f"{spec.name} has no training split here: give the examples as `shots_data`"
            )
        config = spec.data_config or self.home[1]
        records = read_source(
            source, self.columns, config=config, split=self.shots_split or "train"
        )
        shots = [self.problem(record) for record in islice(records, spec.shots)]
        if len(shots) < spec.shots:
            raise InputError(
                f"{source} has {len(shots)} examples, and {spec.shots} shots were asked for"
            )
        return shots
