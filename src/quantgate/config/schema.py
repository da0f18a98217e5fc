"""The tables and keys of the matrix file, `quantgate.toml`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from quantgate.config.sampling import Sampling
from quantgate.config.variant import Recipe

Name = Annotated[str, Meta(pattern=r"^\w[\w.-]{0,63}\Z")]
Text = Annotated[str, Meta(min_length=1)]
Texts = Annotated[list[Text], Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Sampled(Table, frozen=True, kw_only=True):
    """A table with sampling keys."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def sampling_with(self, **more: Any) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in Sampled.__struct_fields__} | more)


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


Nats = Annotated[float, Meta(ge=0, le=100)]
Positive = Annotated[float, Meta(gt=0)]
Change = Annotated[float, Meta(gt=0, le=100)]
Latency = Literal[
    "ttft_p50", "ttft_p90", "ttft_p99",
    "tpot_p50", "tpot_p90", "tpot_p99",
    "latency_p50", "latency_p90", "latency_p99",
]  # fmt: skip
SpeedMetric = (
    Literal[
        "output_tokens_per_second",
        "prefill_tokens_per_second",
        "decode_tokens_per_second",
        "peak_memory_bytes",
    ]
    | Latency
)


class BudgetTable(Table, frozen=True, kw_only=True):
    kl: Nats | None = None
    top1_agreement: Share | None = None
    own_logprob: Positive | None = None
    accuracy_drop: Annotated[float, Meta(ge=0, lt=1)] | None = None
    min_speedup: Change | None = None
    peak_memory_gib: Positive | None = None


class Regression(Table, frozen=True, kw_only=True):
    """A variant fails when its KL is surely over `ratio` times the accepted KL."""

    ratio: Annotated[float, Meta(ge=1, le=100)] = 1.10
    min_rise: Nats = 0.002
    # How far decoding may always stray from the build's own forced scoring.
    decode_gap: Annotated[float, Meta(gt=0, le=100)] = 0.005


class SpeedRule(Table, frozen=True, kw_only=True):
    """Changes are in time: at 0.2, the same work takes a fifth longer."""

    metrics: Annotated[tuple[SpeedMetric, ...], Meta(min_length=1)] = ("output_tokens_per_second",)
    # How many fresh runs must agree before one run's failure counts.
    confirmations: Index = 2

    history: Text | None = None
    min_runs: Annotated[int, Meta(ge=3)] = 5
    window: Annotated[int, Meta(ge=3)] = 20
    min_change: Change = 0.10

    # Interleaved: `fail` from `min_slowdown` up; `pass` once `max_slowdown` is ruled out.
    pairs: Annotated[int, Meta(ge=5)] = 5
    max_pairs: Annotated[int, Meta(ge=5)] = 40
    min_slowdown: Change = 0.05
    max_slowdown: Change = 0.10

    def __post_init__(self) -> None:
        for low, high in (
            ("min_runs", "window"),
            ("pairs", "max_pairs"),
            ("min_slowdown", "max_slowdown"),
        ):
            if getattr(self, low) > getattr(self, high):
                raise ValueError(f"{low} must be at most {high}, which is {getattr(self, high)}")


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


class AccuracyRule(Table, frozen=True, kw_only=True):
    """`fail` at p < `alpha` with a drop of `min_drop`; `pass` once `max_drop` is ruled out."""

    alpha: Share = 0.01
    min_drop: Share = 0.01
    max_drop: Share = 0.05

    def __post_init__(self) -> None:
        if self.min_drop > self.max_drop or not self.alpha or not self.max_drop:
            raise ValueError("alpha and max_drop must be above 0, and min_drop at most max_drop")


class MatrixFile(Table, frozen=True, kw_only=True):
    variants: list[Entry] = field(default_factory=list)
    reference: Text = "bf16"
    budget: dict[str, BudgetTable] = field(default_factory=dict)
    # The chance that a night with nothing wrong is red. At 1, each check is judged on its own.
    false_alarms: Annotated[float, Meta(ge=1e-6, le=1)] = 0.01
    regression: Regression = Regression()
    speed: SpeedRule = SpeedRule()
    accuracy: AccuracyRule = AccuracyRule()
    # Each task declares its own keys, so these are checked in accuracy/tasks/registry.py.
    tasks: list[dict[str, Any]] = field(default_factory=list)
    drift: list[DriftWorkload] = field(default_factory=lambda: [DriftWorkload()])
    throughput: list[ThroughputWorkload] = field(default_factory=lambda: [ThroughputWorkload()])
