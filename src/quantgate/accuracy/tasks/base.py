"""The `Task` base class: it reads items, lays out output rows and grades them."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from quantgate.accuracy.tasks.spec import TaskSpec
from quantgate.config.sampling import Sampling
from quantgate.core.payloads import Metrics
from quantgate.data.layouts import Row, parsed_cell
from quantgate.data.prompts import Prompt, take_subset
from quantgate.data.records import Record, is_file, read_records, read_source, text_of
from quantgate.data.thinking import Marks, reply_of
from quantgate.data.tokenizer import Tokenizer
from quantgate.errors import InputError, located
from quantgate.progress import Progress, ticking

# In a file stem, stands for the time at which the run starts.
TIME = "{time}"
# The `grader_version` of the tasks that extract a number, a letter or an expression.
EXTRACTING_VERSION = 3
# The column with the marks around an output's reasoning. The first is empty if the prompt held it.
MARKS = "reasoning_marks"


@dataclass(frozen=True)
class Item:
    id: str
    # None for a row that cannot be asked; `fields["skipped"]` then says why.
    prompt: Prompt | None
    # Copied into its output row.
    fields: Row


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The model's answer to one item, with its token counts and timings."""

    model: str
    quantization: str
    sampling: Sampling
    tokenizer: Tokenizer
    text: str = ""
    marks: Marks | None = None
    token_ids: Sequence[int] | None = None
    prompt_tokens: int = 0
    n_tokens: int = 0
    # The batch's time, and this row's even share of it.
    batch_seconds: float = 0.0
    seconds: float = 0.0


@dataclass
class Tally:
    """Running totals over graded rows, in constant memory."""

    outcomes: Counter[str] = field(default_factory=Counter)
    _sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _counts: Counter[str] = field(default_factory=Counter)

    def add(self, row: Row) -> None:
        self.outcomes[row["outcome"]] += 1
        if row["outcome"] not in ("error", "skipped"):
            for name, value in self.measures(row):
                if isinstance(value, int | float):
                    self._sums[name] += value
                    self._counts[name] += 1

    def measures(self, row: Row) -> Iterator[tuple[str, object]]:
        """Values of one answered row, each reported as a mean."""
        yield "accuracy", row.get("correct")
        yield "mean_score", row.get("score")
        for outcome in ("truncated", "unparsed", "empty"):
            yield f"{outcome}_rate", row["outcome"] == outcome
        yield "mean_output_tokens", row.get("n_tokens")
        text = row.get("output") or row.get("prediction") or row.get("text") or ""
        yield "mean_output_characters", len(str(text))

    def figures(self) -> Metrics:
        counts: Metrics = {"rows": self.outcomes.total(), "errors": self.outcomes["error"]}
        if "accuracy" in self._counts:
            counts["correct"] = self.outcomes["correct"]
        if self.outcomes["skipped"]:
            counts["skipped"] = self.outcomes["skipped"]
        return counts | {name: self._sums[name] / count for name, count in self._counts.items()}

    def notes(self) -> list[str]:
        errors = self.outcomes["error"]
        return [f"The {errors} rows with an error are left out of every rate."] if errors else []


class Export(NamedTuple):
    """A second output file, derived from the JSON Lines rows."""

    suffix: str
    # Takes the rows, and whether `--raw-cells` was given.
    text: Callable[[Iterable[Row], bool], str]
    # With a header, rows are appended as they come. Without, the file is written at the end.
    header: str = ""


class Task(ABC):
    """A data set and its grader. Subclasses implement `read_items` and `judge`."""

    # Raise this whenever grading changes. Scores from two versions are never compared.
    grader_version: ClassVar[int] = 2
    # Its name in the matrix file and on the command line.
    kind: ClassVar[str]
    spec_type: ClassVar[type[TaskSpec]] = TaskSpec
    tally_type: ClassVar[type[Tally]] = Tally
    default_max_tokens: ClassVar[int] = 1024
    # For data that is loaded through `datasets`.
    default_config: ClassVar[str | None] = None
    default_split: ClassVar[str] = "test"
    # Whether it grades a reply, and so needs the marks that part it from the reasoning.
    keeps_marks: ClassVar[bool] = True
    # Whether the items with no gold answer are always scored against the reference's answer.
    falls_back_on_reference: ClassVar[bool] = False
    # The columns of its output file that grading reads; the model's text first.
    graded_columns: ClassVar[tuple[str, ...]] = ("output", "gold_answer")
    # The item fields that decide a score. Snapshots hold a hash of them, in this order.
    gold_fields: ClassVar[tuple[str, ...]] = (
        "gold_answer",
        "reference",
        "gold_label",
        "summary_text",
    )
    # Whether run 0's file is `STEM_run0.jsonl` or `STEM.jsonl`.
    numbers_run_zero: ClassVar[bool] = False
    export: ClassVar[Export | None] = None

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec

    @abstractmethod
    def read_items(self) -> Iterable[Item]: ...

    @abstractmethod
    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        """The columns that grading adds, `outcome` among them.

        `text` is the reply, without any reasoning. It may be empty.
        """

    def row(self, item: Item, made: Generation) -> Row:
        """The task's own columns of an output row."""
        return {**item.fields, "model": made.model, "quantization": made.quantization}

    def tally(self) -> Tally:
        return self.tally_type()

    def close(self) -> None:  # noqa: B027 (most tasks hold nothing)
        """Release what grading holds open, such as a child process."""

    def check_gateable(self) -> None:  # noqa: B027 (most tasks have a score)
        """Raise `InputError` if the task has no score to grade or gate on."""

    def lacks_references(self) -> bool:
        """Whether the gate must score against the reference variant's outputs."""
        return False

    def reference_answer(self, row: Row) -> str | None:
        """The answer in the reference's row, which stands in for a gold answer that is missing."""
        return None

    def holds_subset(self) -> bool:
        """Whether `limit` may have left items out."""
        return self.spec.limit == len(self.items)

    def limit_to_hold(self, counts: Counter[str]) -> int:
        """The `limit` that gives this many items to ask, by subtask."""
        return counts.total() + sum(not item.prompt for item in self.items)

    def file_stem(self, name: str | None, model: str) -> str:
        """The output file under `--out`, with no run number or suffix. `name` is `--name`."""
        return name or self.spec.name

    def read_outputs(self, path: Path) -> Iterator[Record]:
        """The rows of an output file, ready for `grade`."""
        common = ("problem_id", "finish_reason", "n_tokens", "error", "skipped", MARKS)
        return read_records(path, (*self.graded_columns, *common), self.numeric_columns)

    @property
    def has_local_data(self) -> bool:
        """Whether `items` reads one local file, which is quick enough to do up front."""
        return is_file(self.spec.data or "")

    @property
    def numeric_columns(self) -> Collection[str]:
        """The columns, of its data and of its outputs, that hold a gold answer as a number."""
        return ()

    @property
    def private(self) -> bool:
        """Whether its questions must stay out of snapshots and results."""
        return False

    @property
    def scorer_identity(self) -> str:
        return f"{self.kind} {self.grader_version}"

    @cached_property
    def items(self) -> list[Item]:
        """The chosen subset, in the order of the input."""
        spec = self.spec
        items = take_subset(self.read_items(), spec.limit, spec.random_seed)
        if not any(item.prompt for item in items):
            why = f" that can be used ({items[0].fields['skipped']})" if items else ""
            raise InputError(f"{spec.data or spec.name} holds no rows{why}")
        [(id_, times)] = Counter(item.id for item in items).most_common(1)
        if times > 1:
            raise InputError(f"{spec.data}: the id {id_!r} is used {times} times")
        for prompt in (item.prompt for item in items if item.prompt):
            with located(f"{spec.data or spec.name}, {prompt.id}"):
                prompt.check_size()
        kwargs = spec.chat_template_kwargs
        return [replace(i, prompt=i.prompt.with_defaults(kwargs)) if i.prompt else i for i in items]

    def prompts(self, progress: Progress) -> list[Prompt]:
        with ticking(progress, f"loading {self.spec.name}"):
            return [item.prompt for item in self.items if item.prompt]

    def sampling(self, run: int = 0) -> Sampling:
        spec = self.spec
        max_tokens = spec.max_tokens or self.default_max_tokens
        return spec.sampling_with(max_tokens=max_tokens, stop=spec.stop, seed=spec.seed + run)

    def grade(self, record: Record) -> Row:
        place, row = record
        failed = row.get("error") or row.get("finish_reason") == "error"
        with located(place):
            text = "" if failed or row.get("skipped") else text_of(row, self.graded_columns[0])
            cut_off = row.get("finish_reason") == "length"
            graded = row | self.judge(self.reply(text, row), row, cut_off)
        graded["grader"] = f"{self.spec.name} {self.grader_version}"
        if row.get("skipped"):
            graded["outcome"] = "skipped"
        elif failed:
            graded["outcome"] = "error"
        elif not text.strip():
            graded["outcome"] = "empty"
        return graded

    def reply(self, output: str, row: Row) -> str:
        """`output` without its reasoning."""
        match parsed_cell(row.get(MARKS) or None):
            case [str(start), str(reply)] if reply:
                return reply_of(output, Marks(start, reply))
            case _ if row.get(MARKS):
                raise InputError(f"{MARKS!r} must be a list of two marks")
        return reply_of(output)

    def ask(self, id_: str, question: str, shots: Sequence[tuple[str, str]] = ()) -> Prompt:
        """Build the prompt for a question. `shots` are few-shot examples, as earlier turns."""
        system = [self.spec.system] if self.spec.system else []
        if not self.spec.chat:
            text = "\n\n".join([*system, *map("\n".join, shots), question])
            return Prompt(id=id_, text=f"{text}\n" if shots else text)
        turns = [("system", text) for text in system]
        for example, answer in shots:
            turns += [("user", example), ("assistant", answer)]
        turns.append(("user", question))
        return Prompt(id=id_, messages=[{"role": role, "content": text} for role, text in turns])

    def records(self, source: str, columns: Collection[str], split: str = "") -> Iterator[Record]:
        """Read input rows, from the task's own configuration and split unless `split` is given."""
        config = self.spec.data_config or self.default_config
        split = split or self.spec.split or self.default_split
        return read_source(
            source, columns, config=config, split=split, numeric=self.numeric_columns
        )


def score_of(graded: Mapping[str, Any]) -> Any:
    """A graded row's score: the continuous one where the task has one, and else `correct`."""
    return graded["score"] if "score" in graded else graded.get("correct")


def model_label(row: Row) -> str:
    """The model and quantization that wrote a row, if it names them."""
    return " ".join(
        str(row[key]) for key in ("model", "model_path", "quantization") if row.get(key)
    )
