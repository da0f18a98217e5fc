"""The published reasoning tasks: GSM8K, MATH-500 and GPQA-Diamond.

# GSM8K, MATH-500 and GPQA

| Task | Data | Graded by |
|---|---|---|
| `gsm8k` | `openai/gsm8k`, `main`, test | The final number |
| `math500` | `HuggingFaceH4/MATH-500`, test | math-verify, with 5 seconds for each answer |
| `gpqa` | `Idavidrein/gpqa`, `gpqa_diamond` | The letter of the choice |

GPQA is gated: accept its terms on its Hub page, and run `hf auth login`. Its choices are shuffled
by a hash of the question. Its authors ask that the questions are never published, so they stay out
of snapshots, results and reports. The files that `quantgate generate` writes do hold them. Loading
is tested on local copies of these data sets' layouts, and not against the Hub.

Each answer gets one outcome: `correct`, `wrong`, `unparsed`, `truncated`, `empty` or `error`. An
`error` never counts as wrong. An answer that reaches `max_tokens` is `truncated`, unless it has
already marked its final answer with a box or with words such as "the answer is".

The last marked answer counts, unless the model takes it back. Boxes joined by a comma, "and" or
"or" are one answer. With no mark, the answer is what the closing sentence asserts.
"""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator
from itertools import islice, permutations
from typing import ClassVar, NamedTuple

from quantgate.accuracy.tasks.answers import final_boxes
from quantgate.accuracy.tasks.base import EXTRACTING_VERSION, Generation, Item, Task
from quantgate.accuracy.tasks.choices import judge_choice
from quantgate.accuracy.tasks.equivalence import Equivalence
from quantgate.accuracy.tasks.expressions import judge_expression
from quantgate.accuracy.tasks.numeric import gold_number, judge_number
from quantgate.accuracy.tasks.spec import Options, TaskSpec
from quantgate.config.options import option
from quantgate.config.schema import Index, Text
from quantgate.data.layouts import Row
from quantgate.data.records import Record, is_file, text_of
from quantgate.errors import InputError, located

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_LETTERS = "ABCD"
_CHOICES = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")
_ORDERS = list(permutations(range(4)))


class QuestionTask(Task):
    """A task that writes `TASK_runN.jsonl`: a question, a gold answer and the model's output."""

    numbers_run_zero = True

    def row(self, item: Item, made: Generation) -> Row:
        return super().row(item, made) | {
            "output": made.text,
            "n_tokens": made.n_tokens,
            "time_seconds": round(made.seconds, 6),
            "tokens_per_second": round(made.n_tokens / made.seconds, 3) if made.seconds else 0.0,
            "batch_wall_seconds": round(made.batch_seconds, 6),
        }


class Exercise(NamedTuple):
    question: str
    gold: str
    # The reply that a few-shot example shows.
    worked: str


class ReasoningSpec(TaskSpec, frozen=True, kw_only=True):
    #: The number of few-shot examples.
    shots: Index = 0
    #: Where they come from. Unset, the training split.
    shots_data: Text | None = None

    source_keys = ("data", "shots_data")
    options: ClassVar[Options] = {
        "shots": option("worked examples to show first", "N", int),
        "shots-data": option("where they come from (default: the training split)", "SOURCE"),
    }


class ReasoningTask(QuestionTask):
    """A published data set of problems, asked with optional few-shot examples."""

    spec: ReasoningSpec
    spec_type = ReasoningSpec
    grader_version = EXTRACTING_VERSION
    hub_id: ClassVar[str]
    # The split that few-shot examples come from, if the data set has one.
    shots_split: ClassVar[str | None] = None
    columns: ClassVar[tuple[str, ...]]
    instruction: ClassVar[str]

    @property
    def numeric_columns(self) -> Collection[str]:
        return "answer", "gold_answer"

    @abstractmethod
    def problem(self, record: Record) -> Exercise: ...

    def read_items(self) -> Iterator[Item]:
        shots = self._shots()
        asked = [(self._with_instruction(shot), shot.worked) for shot in shots]
        for index, record in enumerate(self.records(self.spec.data or self.hub_id, self.columns)):
            problem, id_ = self.problem(record), f"{self.kind}_{index}"
            if any(shot.question == problem.question for shot in shots):
                raise InputError(f"{record.place} is also a few-shot example, which gives it away")
            fields = {"question": problem.question, "gold_answer": problem.gold}
            yield Item(id_, self.ask(id_, self._with_instruction(problem), asked), fields)

    def _with_instruction(self, problem: Exercise) -> str:
        return f"{problem.question}\n\n{self.instruction}"

    def _shots(self) -> list[Exercise]:
        spec = self.spec
        if not spec.shots:
            return []
        source = spec.shots_data or spec.data or self.hub_id
        if not spec.shots_data and (is_file(source) or not self.shots_split):
            raise InputError(
                f"{spec.name} has no training split here: give the examples as `shots_data`"
            )
        records = self.records(source, self.columns, self.shots_split or "train")
        shots = [self.problem(record) for record in islice(records, spec.shots)]
        if len(shots) < spec.shots:
            raise InputError(
                f"{source} has {len(shots)} examples, and {spec.shots} shots were asked for"
            )
        return shots


class Gsm8k(ReasoningTask):
    """Grade-school word problems. Answers are compared as numbers."""

    kind = "gsm8k"
    hub_id = "openai/gsm8k"
    default_config = "main"
    shots_split = "train"
    columns = ("question", "answer")
    instruction = 'Work it out step by step. End with "#### " and the number alone.'

    def problem(self, record: Record) -> Exercise:
        answer = record.required_text("answer")
        with located(record.place):
            gold_number(answer)
        return Exercise(record.required_text("question"), answer, _CALCULATOR_NOTE.sub("", answer))

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        return judge_number(text, text_of(row, "gold_answer"), cut_off)


class Math500(ReasoningTask):
    """Competition problems. Answers are compared as expressions, by math-verify."""

    kind = "math500"
    hub_id = "HuggingFaceH4/MATH-500"
    columns = ("problem", "answer", "solution")
    instruction = "Work it out step by step, and put the final answer in \\boxed{}."
    default_max_tokens = 2048

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        self._equivalence = Equivalence()

    def problem(self, record: Record) -> Exercise:
        # The original MATH has its answer only in its solution's box.
        boxed = "answer" not in record.fields and final_boxes(record.optional_text("solution"))
        answer = ", ".join(boxed) if boxed else record.required_text("answer")
        worked = record.fields.get("solution") or f"\\boxed{{{answer}}}"
        return Exercise(record.required_text("problem"), answer, str(worked))

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        gold = text_of(row, "gold_answer").strip()
        if not gold:
            raise InputError("'gold_answer' is empty")
        return judge_expression(text, gold, cut_off, self._equivalence)

    def close(self) -> None:
        self._equivalence.close()


class Gpqa(ReasoningTask):
    """Graduate science questions with four choices. Its authors ask that they stay unpublished."""

    kind = "gpqa"
    hub_id = "Idavidrein/gpqa"
    default_config = "gpqa_diamond"
    default_split = "train"
    columns = ("Question", *_CHOICES)
    instruction = 'Work it out step by step. End with "Answer: " and the letter of your choice.'
    default_max_tokens = 2048
    private = True

    def problem(self, record: Record) -> Exercise:
        question = record.required_text("Question")
        choices = [record.required_text(column) for column in _CHOICES]
        # The order depends only on the question, not on the seed, subset or Python version.
        order = _ORDERS[int(hashlib.sha256(question.encode()).hexdigest(), 16) % len(_ORDERS)]
        shown = "\n".join(
            f"{letter}) {choices[at]}" for letter, at in zip(_LETTERS, order, strict=True)
        )
        gold = _LETTERS[order.index(0)]
        return Exercise(f"{question}\n\n{shown}", gold, f"Answer: {gold}")

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        gold = text_of(row, "gold_answer")
        return judge_choice(text, gold, cut_off, _LETTERS)
