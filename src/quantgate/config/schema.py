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


class TomlTable(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Prompted(TomlTable, frozen=True, kw_only=True):
    """A workload or a task: the keys that choose its prompts, and fill in their chat template."""

    subset: Literal["first", "random"] = "first"
    subset_seed: int = 0
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def random_seed(self) -> int | None:
        """None if the first prompts are taken."""
        return self.subset_seed if self.subset == "random" else None


class Sampled(Prompted, frozen=True, kw_only=True):
    """A table with sampling keys."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def sampling_with(self, **more: Any) -> Sampling:
        own = {*Sampled.__struct_fields__} - {*Prompted.__struct_fields__}
        return Sampling(**{name: getattr(self, name) for name in own} | more)


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


Nats = Annotated[float, Meta(ge=0, le=100)]
Positive = Annotated[float, Meta(gt=0)]
Change = Annotated[float, Meta(gt=0, le=100)]
Rate = Literal[
    "output_tokens_per_second",
    "total_tokens_per_second",
    "requests_per_second",
    "prefill_tokens_per_second",
    "decode_tokens_per_second",
    "goodput",
    "max_request_rate",
]


class LimitTable(TomlTable, frozen=True, kw_only=True):
    """A table of limits. core/thresholds.py has each key's meaning and default."""

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in structs.asdict(self).items() if value is not None}


class BudgetTable(LimitTable, frozen=True, kw_only=True):
    kl: Nats | None = None
    top1_agreement: Share | None = None
    own_logprob: Positive | None = None
    layer_trace: Annotated[float, Meta(ge=1)] | None = None
    accuracy_drop: Annotated[float, Meta(ge=0, lt=1)] | None = None
    relative_loss: Annotated[float, Meta(ge=0, le=100)] | None = None
    length_ratio: Annotated[float, Meta(ge=1, le=100)] | None = None
    min_speedup: Change | None = None
    peak_memory_gib: Positive | None = None


class RegressionTable(LimitTable, frozen=True, kw_only=True):
    ratio: Annotated[float, Meta(ge=1, le=100)] | None = None
    min_rise: Nats | None = None
    decode_gap: Annotated[float, Meta(gt=0, le=100)] | None = None
    unlikely_rate: Share | None = None


class AccuracyTable(LimitTable, frozen=True, kw_only=True):
    alpha: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_drop: Share | None = None
    max_drop: Annotated[float, Meta(gt=0, le=1)] | None = None


class SpeedTable(LimitTable, frozen=True, kw_only=True):
    # These two say what is gated. The rest are limits.
    metrics: Annotated[tuple[Text, ...], Meta(min_length=1)] = ()
    history: Text | None = None

    confirmations: Index | None = None
    min_runs: Annotated[int, Meta(ge=3)] | None = None
    window: Annotated[int, Meta(ge=3)] | None = None
    min_change: Change | None = None
    keep_loaded: bool | None = None
    pairs: Annotated[int, Meta(ge=5)] | None = None
    max_pairs: Annotated[int, Meta(ge=5)] | None = None
    min_slowdown: Change | None = None
    max_slowdown: Change | None = None

    def given(self) -> dict[str, Any]:
        return {k: v for k, v in super().given().items() if k not in ("metrics", "history")}


class Entry(TomlTable, frozen=True, kw_only=True):
    """One `[[variants]]` table: every combination of its engines, models and quantizations."""

    model: Text | Texts
    # With a checkpoint it may be any label, and is detected if it is left out.
    quantization: Text | Texts | None = None
    # Unset, it is transformers, or llamacpp for a GGUF checkpoint that has no label.
    engine: Text | Texts | None = None
    name: Name | None = None
    revision: Text | None = None
    checkpoint: Text | None = None
    checkpoint_revision: Text | None = None
    adapter: Text | None = None
    tokenizer: Text | None = None
    python: Text | None = None
    trust_remote_code: bool = False
    gpus: Index | None = None
    timeout: Seconds = 600.0
    load_timeout: Seconds = 1800.0
    args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=Recipe)
    budget: BudgetTable = BudgetTable()
    # Another build of this engine and model, to time in alternation with this one.
    speed_against: Text | None = None
    price_per_hour: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    trace: bool | None = None
    ladder: bool = True
    images: bool = True
    reference_engine: Text | None = None


Preset = Literal["long-context", "long-answers", "under-load", "images", "production"]


class DriftWorkload(Prompted, frozen=True, kw_only=True):
    # A preset's workload is named after it by default.
    name: Name = "default"
    preset: Preset | None = None
    prompts: Text | None = None
    # The name of a task whose prompts to use instead.
    task: Name | None = None
    max_prompts: Count | None = None
    max_tokens: Count | None = None
    # production: about how many tokens are generated in all.
    total_tokens: Annotated[int, Meta(ge=1, le=2_000_000)] | None = None
    # long-context and production: the most tokens in a prompt and its answer.
    max_length: Annotated[int, Meta(ge=1, le=2**22)] | None = None

    @property
    def has_generated_prompts(self) -> bool:
        return self.preset in ("long-context", "under-load", "images")

    @property
    def prompt_count(self) -> int:
        """For long-context, at each length."""
        usual = {"long-context": 8, "long-answers": 8, "images": 12}
        return self.max_prompts or usual.get(self.preset or "", 64)

    @property
    def tokens(self) -> int:
        """The shipped prompts take the length of the shipped snapshots."""
        default = 64 if self.prompts or self.task else 32
        return self.max_tokens or (1024 if self.preset == "long-answers" else default)

    @property
    def longest(self) -> int:
        return self.max_length or 32_768


class Range(TomlTable, frozen=True, kw_only=True):
    """Lengths that are drawn evenly from `min` to `max`."""

    min: Count
    max: Count


class Slo(TomlTable, frozen=True, kw_only=True):
    """The seconds within which a request counts towards goodput."""

    ttft: Seconds | None = None
    tpot: Seconds | None = None
    latency: Seconds | None = None
    # The share of the requests that must meet them.
    attainment: Annotated[float, Meta(gt=0, le=1)] | None = None

    @property
    def limits(self) -> dict[str, float]:
        return {k: v for k, v in structs.asdict(self).items() if v and k != "attainment"}

    @property
    def share(self) -> float:
        return self.attainment or 0.9


PerSecond = Annotated[float, Meta(ge=1e-3, le=1e9)]


class ThroughputWorkload(Sampled, frozen=True, kw_only=True):
    name: Name = "default"
    prompts: Text | None = None
    requests: Annotated[int, Meta(ge=1, le=100_000)] = 8
    input_len: Count | Range | None = None
    # "logged": as long as each prompt's own answer in `prompts`.
    output_len: Count | Range | Literal["logged"] | None = None
    # A log of token counts, in place of those three.
    lengths: Text | None = None
    warmup: Index = 1
    rounds: Count = 3
    # With either, it is a serving benchmark. A list becomes one workload for each level.
    concurrency: Count | Annotated[list[Count], Meta(min_length=1)] | None = None
    request_rate: (
        PerSecond
        | Annotated[list[PerSecond], Meta(min_length=1)]
        | Literal["sweep", "logged"]
        | None
    ) = None
    # The tokens that come before each request's own, and how many such prefixes there are.
    # "logged": prompts share what they share in the file, as they do by default in a replay.
    shared_prefix: Index | Literal["logged"] | None = None
    prefixes: Count = 1
    slo: Slo | None = None
    max_seconds: dict[str, Seconds] = field(default_factory=dict)
    # Those of latency to report, besides the usual ones and those that are gated.
    percentiles: list[Annotated[float, Meta(ge=0, le=100)]] = field(default_factory=list)
    at_least: dict[Rate, PerSecond] = field(default_factory=dict)

    @property
    def streams(self) -> int | None:
        return self.concurrency if isinstance(self.concurrency, int) else None

    @property
    def rate(self) -> float | None:
        """Its fixed request rate."""
        return self.request_rate if isinstance(self.request_rate, int | float) else None

    @property
    def is_replay(self) -> bool:
        return self.request_rate == "logged"

    @property
    def is_paced(self) -> bool:
        """Whether its schedule sets the throughput, so that all builds have the same."""
        return bool(self.rate) or self.is_replay

    @property
    def shares_as_logged(self) -> bool:
        return self.shared_prefix == "logged" or (self.is_replay and self.shared_prefix is None)

    @property
    def is_sweep(self) -> bool:
        return self.request_rate == "sweep"

    @property
    def is_served(self) -> bool:
        return bool(self.concurrency or self.request_rate)

    @property
    def sampling(self) -> Sampling:
        """But for the length of the answers."""
        return self.sampling_with(ignore_eos=True)


class MatrixFile(TomlTable, frozen=True, kw_only=True):
    variants: list[Entry] = field(default_factory=list)
    reference: Text = "bf16"
    budget: dict[str, BudgetTable] = field(default_factory=dict)
    # The chance that a night with nothing wrong is red. At 1, each check is judged on its own.
    false_alarms: Annotated[float, Meta(ge=1e-6, le=1)] = 0.01
    regression: RegressionTable = RegressionTable()
    speed: SpeedTable = SpeedTable()
    accuracy: AccuracyTable = AccuracyTable()
    # Each task declares its own keys, so these are checked in accuracy/tasks/registry.py.
    tasks: list[dict[str, Any]] = field(default_factory=list)
    drift: list[DriftWorkload] = field(default_factory=lambda: [DriftWorkload()])
    throughput: list[ThroughputWorkload] = field(default_factory=lambda: [ThroughputWorkload()])

    @property
    def limits(self) -> dict[str, Any]:
        """The limits that the file sets for every variant."""
        return self.regression.given() | self.speed.given() | self.accuracy.given()
