"""The keys of the matrix file."""

from typing import Annotated, Any

from msgspec import Meta, field, structs

from quantgate.matrix.recipe import Recipe
from quantgate.matrix.rules import BudgetTable, Latency, Regression, SpeedRule
from quantgate.matrix.sampling import Sampling
from quantgate.matrix.tables import Count, Index, Name, Sampled, Seconds, Table, Text, Texts
from quantgate.matrix.task_spec import AccuracyRule, TaskSpec


class Entry(Table, frozen=True, kw_only=True):
    """One `[[variants]]` table: every combination of its engines, models and quantizations."""

    model: Text | Texts
    quantization: Text | Texts
    engine: Text | Texts = "transformers"
    name: Name | None = None
    revision: Text | None = None
    checkpoint: Text | None = None
    checkpoint_revision: Text | None = None
    tokenizer: Text | None = None
    python: Text | None = None
    trust_remote_code: bool = False
    gpus: Index | None = None
    timeout: Seconds = 600.0
    load_timeout: Seconds = 1800.0
    args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=Recipe)
    budget: BudgetTable = BudgetTable()
    # Another build of this engine and model, to time in alternation with this one.
    speed_against: Text | None = None


class DriftWorkload(Table, frozen=True, kw_only=True):
    name: Name = "default"
    prompts: Text | None = None
    # The name of a task whose prompts to use instead.
    task: Name | None = None
    max_prompts: Count = 64
    max_tokens: Count | None = None

    @property
    def tokens(self) -> int:
        """The shipped prompts take the length of the shipped snapshots."""
        return self.max_tokens or (64 if self.prompts or self.task else 32)


class ThroughputWorkload(Sampled, frozen=True, kw_only=True):
    name: Name = "default"
    prompts: Text | None = None
    requests: Count = 8
    input_len: Count | None = None
    output_len: Count = 16
    warmup: Index = 1
    rounds: Count = 3
    # Set, it is a serving benchmark. A list becomes one workload for each level.
    concurrency: Count | Annotated[list[Count], Meta(min_length=1)] | None = None
    max_seconds: dict[Latency, Seconds] = field(default_factory=dict)

    @property
    def streams(self) -> int | None:
        return self.concurrency if isinstance(self.concurrency, int) else None

    def levels(self) -> list["ThroughputWorkload"]:
        if self.concurrency is None:
            return [self]
        listed = [self.concurrency] if isinstance(self.concurrency, int) else self.concurrency
        return [structs.replace(self, name=f"{self.name}-c{n}", concurrency=n) for n in listed]

    @property
    def sampling(self) -> Sampling:
        return self.sampling_with(max_tokens=self.output_len, ignore_eos=True)


class MatrixFile(Table, frozen=True, kw_only=True):
    variants: list[Entry] = field(default_factory=list)
    reference: Text = "bf16"
    budget: dict[str, BudgetTable] = field(default_factory=dict)
    # The chance that a night with nothing wrong is red. At 1, each check is judged on its own.
    false_alarms: Annotated[float, Meta(ge=1e-6, le=1)] = 0.01
    regression: Regression = Regression()
    speed: SpeedRule = SpeedRule()
    accuracy: AccuracyRule = AccuracyRule()
    tasks: list[TaskSpec] = field(default_factory=list)
    drift: list[DriftWorkload] = field(default_factory=lambda: [DriftWorkload()])
    throughput: list[ThroughputWorkload] = field(default_factory=lambda: [ThroughputWorkload()])
