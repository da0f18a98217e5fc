"""The keys of the matrix file."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field, structs

from quantgate.matrix.recipe import Recipe
from quantgate.matrix.sampling import Sampling

Name = Annotated[str, Meta(pattern=r"^\w[\w.-]{0,63}\Z")]
Text = Annotated[str, Meta(min_length=1)]
Texts = Annotated[list[Text], Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class BudgetTable(Table, frozen=True, kw_only=True):
    kl: Annotated[float, Meta(ge=0, le=100)] | None = None
    top1_agreement: Annotated[float, Meta(ge=0, le=1)] | None = None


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
    timeout: Seconds = 600.0
    load_timeout: Seconds = 1800.0
    args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=Recipe)
    budget: BudgetTable = BudgetTable()


class DriftWorkload(Table, frozen=True, kw_only=True):
    name: Name = "default"
    prompts: Text | None = None
    max_prompts: Count = 64
    max_tokens: Count | None = None

    @property
    def tokens(self) -> int:
        """The shipped prompts take the length of the shipped snapshots."""
        return self.max_tokens or (64 if self.prompts else 32)


class ThroughputWorkload(Table, frozen=True, kw_only=True):
    name: Name = "default"
    prompts: Text | None = None
    requests: Count = 8
    input_len: Count | None = None
    output_len: Count = 16
    warmup: Annotated[int, Meta(ge=0)] = 1
    rounds: Count = 3
    # Set, it is a serving benchmark. A list becomes one workload for each level.
    concurrency: Count | Annotated[list[Count], Meta(min_length=1)] | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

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
        return Sampling(
            max_tokens=self.output_len,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            ignore_eos=True,
        )


class Regression(Table, frozen=True, kw_only=True):
    """A variant fails when its KL is surely over `ratio` times the accepted KL."""

    ratio: Annotated[float, Meta(ge=1, le=100)] = 1.10
    min_rise: Annotated[float, Meta(ge=0, le=100)] = 0.002


class MatrixFile(Table, frozen=True, kw_only=True):
    variants: Annotated[list[Entry], Meta(min_length=1)]
    reference: Text = "bf16"
    budget: dict[str, BudgetTable] = field(default_factory=dict)
    regression: Regression = Regression()
    drift: list[DriftWorkload] = field(default_factory=lambda: [DriftWorkload()])
    throughput: list[ThroughputWorkload] = field(default_factory=lambda: [ThroughputWorkload()])
