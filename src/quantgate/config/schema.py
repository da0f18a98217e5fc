"""The tables and keys of the matrix file, `quantgate.toml`.

A `#:` comment on a key is its entry in the manual's reference.
"""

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
    """Keys that every workload and task takes, to choose and to template its prompts."""

    #: Which prompts or items are used if there are too many: the `"first"`, or a `"random"` sample.
    subset: Literal["first", "random"] = "first"
    #: Seeds that sample.
    subset_seed: int = 0
    #: Variables for the chat template, such as `{ enable_thinking = false }`. They override the
    #: build's, and a prompt row's override them.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def random_seed(self) -> int | None:
        """None if the first prompts are taken."""
        return self.subset_seed if self.subset == "random" else None


class Sampled(Prompted, frozen=True, kw_only=True):
    """Keys that timed workloads and tasks take. An engine that cannot apply one gives an error."""

    #: 0 is greedy.
    temperature: float = 0.0
    #: Keeps the likeliest tokens that make up this probability.
    top_p: float = 1.0
    #: Keeps this many of the likeliest tokens. 0 keeps all.
    top_k: int = 0
    #: Seeds sampling and synthetic prompts.
    seed: int = 0
    #: 1 turns it off.
    repetition_penalty: float = 1.0
    #: 0 turns it off.
    frequency_penalty: float = 0.0
    #: 0 turns it off.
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
    """A table of limits. core/thresholds.py has each key's default, and the reason for it."""

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in structs.asdict(self).items() if value is not None}


class BudgetTable(LimitTable, frozen=True, kw_only=True):
    """Limits for every build of one quantization. Unset keys with no default set no limit."""

    #: The most KL from the reference. For the reference itself, the most KL from its own snapshot.
    #: Unset, it comes from [plain rounding](gates.md#soundness).
    kl: Nats | None = None
    #: The least top-1 agreement with the reference.
    top1_agreement: Share | None = None
    #: How far the build's logprobs may move from its accepted ones. `inf` switches this gate off.
    #: Unset, it is [adjusted to the noise](gates.md#measured-noise).
    own_logprob: Positive | None = None
    #: How far a block's output may move, in multiples of its noise. `inf` switches this gate off.
    layer_trace: Annotated[float, Meta(ge=1)] | None = None
    #: The tolerated drop on tasks, as a fraction: 0.02 is 2 points.
    accuracy_drop: Annotated[float, Meta(ge=0, lt=1)] | None = None
    #: The tolerated loss in a metric that is not a share, such as perplexity.
    relative_loss: Annotated[float, Meta(ge=0, le=100)] | None = None
    #: The most tokens in a task's answers, in multiples of the reference's.
    length_ratio: Annotated[float, Meta(ge=1, le=100)] | None = None
    #: The speed that the build must reach, in multiples of the reference's.
    min_speedup: Change | None = None
    #: The most memory that the build may use while it is timed.
    peak_memory_gib: Positive | None = None


class RegressionTable(LimitTable, frozen=True, kw_only=True):
    """How far a build may drift from its own accepted snapshot."""

    #: The tolerated ratio of KL to the accepted KL. Unless you set it, it widens with the build's
    #: noise.
    ratio: Annotated[float, Meta(ge=1, le=100)] | None = None
    #: A rise in KL that is always tolerated.
    min_rise: Nats | None = None
    #: A decode gap that is always tolerated.
    decode_gap: Annotated[float, Meta(gt=0, le=100)] | None = None
    #: The tolerated share of unlikely tokens in the `production` preset.
    unlikely_rate: Share | None = None


class AccuracyTable(LimitTable, frozen=True, kw_only=True):
    """How large a drop in a task's score must be to fail, and to be ruled out."""

    #: The significance level of one test.
    alpha: Annotated[float, Meta(gt=0, le=1)] | None = None
    #: The least drop that can fail, as a fraction.
    min_drop: Share | None = None
    #: The drop that a pass must rule out. A task may set its own.
    max_drop: Annotated[float, Meta(gt=0, le=1)] | None = None


class SpeedTable(LimitTable, frozen=True, kw_only=True):
    """How timings are compared with the history and with other builds."""

    #: The metrics that are compared with the history or with another build: any that `max_seconds`
    #: or `at_least` takes, and `peak_memory_bytes`. A workload to which none applies is gated on
    #: [its default](metrics.md#load).
    metrics: Annotated[tuple[Text, ...], Meta(min_length=1)] = ()
    #: The folder of earlier runs.
    history: Text | None = None

    #: The fresh timings that must confirm a failure against a limit or the history.
    confirmations: Index | None = None
    #: The least seconds between those timings, including the load of the engine. A short slow spell
    #: of the machine then spoils only one of them.
    confirm_after: Annotated[float, Meta(ge=0, le=1e5)] | None = None
    #: The fewest earlier runs that make a history.
    min_runs: Annotated[int, Meta(ge=3)] | None = None
    #: The most earlier runs that are used.
    window: Annotated[int, Meta(ge=3)] | None = None
    #: The least change from the history that can fail.
    min_change: Change | None = None
    #: Whether two builds that are timed in alternation both stay loaded, if memory allows.
    keep_loaded: bool | None = None
    #: The fewest pairs of alternating timings.
    pairs: Annotated[int, Meta(ge=5)] | None = None
    #: The most pairs, for each load of the two builds. Unless you set it, short rounds get up to
    #: 150.
    max_pairs: Annotated[int, Meta(ge=5)] | None = None
    #: In alternating timings, the least slowdown that can fail.
    min_slowdown: Change | None = None
    #: In alternating timings, the slowdown that a pass must rule out.
    max_slowdown: Change | None = None

    def given(self) -> dict[str, Any]:
        return {k: v for k, v in super().given().items() if k not in ("metrics", "history")}


class Entry(TomlTable, frozen=True, kw_only=True):
    """Builds: every combination of this entry's engines, models and quantizations."""

    #: The unquantized model, as a Hub id or a folder, or a list of them.
    model: Text | Texts
    #: One [quantization](checkpoints.md#quantizations) or a list, in any letter case. With a
    #: `checkpoint` it may be any label, and is detected if you leave it out.
    quantization: Text | Texts | None = None
    #: One [engine](engines.md) or a list. Unset, it is `transformers`, or `llamacpp` for a GGUF
    #: checkpoint.
    engine: Text | Texts | None = None
    #: Tells apart two entries with the same engine, model and quantization. The build is then
    #: `QUANT+NAME`.
    name: Name | None = None
    #: The model's branch, tag or commit.
    revision: Text | None = None
    #: Weights that are already quantized: a folder, a Hub id, a `.gguf` file or
    #: `OWNER/REPO/FILE.gguf`.
    checkpoint: Text | None = None
    #: The checkpoint's branch, tag or commit.
    checkpoint_revision: Text | None = None
    #: A [LoRA adapter](checkpoints.md#lora-adapters) for the build and its reference.
    adapter: Text | None = None
    #: The model whose tokenizer to use. It is needed if `model` is a GGUF file.
    tokenizer: Text | None = None
    #: The interpreter that runs the engine. It need not have quantgate installed.
    python: Text | None = None
    #: Lets the model run code of its own.
    trust_remote_code: bool = False
    #: How many GPUs it needs under pytest-xdist. Unset, that follows from `args`.
    gpus: Index | None = None
    #: Seconds without progress after which the engine counts as hung.
    timeout: Seconds = 600.0
    #: The same, while it loads.
    load_timeout: Seconds = 1800.0
    #: The engine's arguments.
    args: dict[str, Any] = field(default_factory=dict)
    #: Environment variables for the engine.
    env: dict[str, str] = field(default_factory=dict)
    #: Variables for the chat template. One that the template never reads makes the check `invalid`.
    #: In a prompt row, or in a workload that runs on several models, it only gets a note.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    #: How a missing checkpoint is built: see [`recipe`](#recipe).
    recipe: Recipe = field(default_factory=Recipe)
    #: Overrides `[budget.QUANT]` for this entry.
    budget: BudgetTable = BudgetTable()
    #: Another build of this engine and model, to [time in
    #: alternation](gates.md#speed-against-another-build) with this one.
    speed_against: Text | None = None
    #: What its hardware costs, for the cost of a million tokens.
    price_per_hour: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    #: Whether to take the [layer trace](gates.md#the-layer-trace). Unset, it is taken wherever it
    #: needs no further load.
    trace: bool | None = None
    #: Whether recording may run the unquantized model on transformers, to compare the build with
    #: plain rounding.
    ladder: bool = True
    #: Whether a model that takes images is also tested with images.
    images: bool = True
    #: The engine whose reference its drift and tasks are compared with. Unset, its own. If the
    #: matrix does not list that reference, it runs only when it has to be recorded.
    reference_engine: Text | None = None


Preset = Literal["long-context", "long-answers", "under-load", "images", "production"]


class DriftWorkload(Prompted, frozen=True, kw_only=True):
    """A set of prompts on which drift is measured. It also takes the prompt keys."""

    #: Names the workload and its snapshots. A preset's workload is named after the preset.
    name: Name = "default"
    #: A [built-in workload](workloads.md): `production`, `images`, `long-context`, `long-answers`
    #: or `under-load`.
    preset: Preset | None = None
    #: A [prompt file](inputs.md#prompts). Unset, the 34 shipped prompts.
    prompts: Text | None = None
    #: The name of a task whose prompts to use instead. GPQA's are refused.
    task: Name | None = None
    #: How many prompts are used. Unset, 64; 12 for `images`; 8 for `long-answers` and for each
    #: length of `long-context`.
    max_prompts: Count | None = None
    #: The tokens compared for each prompt. Unset, 64; 32 for shipped and generated prompts; 1,024
    #: for `long-answers`.
    max_tokens: Count | None = None
    #: For `production`: about how many tokens are generated in all, up to 2,000,000.
    total_tokens: Annotated[int, Meta(ge=1, le=2_000_000)] | None = None
    #: For `long-context` and `production`: the longest context, if the engine takes as much. Unset,
    #: 32,768 for `long-context`.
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
    """A timed workload's latency targets. A request that meets them all counts as goodput."""

    #: Seconds to the first token.
    ttft: Seconds | None = None
    #: Seconds for each later token.
    tpot: Seconds | None = None
    #: Seconds for the whole request.
    latency: Seconds | None = None
    #: The share of the requests that must meet them. Unset, a sweep takes 0.9, and a fixed load
    #: does not fail on it.
    attainment: Annotated[float, Meta(gt=0, le=1)] | None = None

    @property
    def limits(self) -> dict[str, float]:
        return {k: v for k, v in structs.asdict(self).items() if v and k != "attainment"}

    @property
    def share(self) -> float:
        return self.attainment or 0.9


PerSecond = Annotated[float, Meta(ge=1e-3, le=1e9)]


class ThroughputWorkload(Sampled, frozen=True, kw_only=True):
    """A set of requests that is timed. It also takes the prompt keys and the sampling keys."""

    #: Names the workload. Each level of load adds to it, as in `default-c8` or `default-r2.5`.
    name: Name = "default"
    #: A [prompt file](inputs.md#prompts), in place of synthetic prompts. Use one for a mixture of
    #: experts or speculative decoding, whose speed depends on the text.
    prompts: Text | None = None
    #: The requests in a round, up to 100,000.
    requests: Annotated[int, Meta(ge=1, le=100_000)] = 8
    #: The tokens in a synthetic prompt: a number, or drawn evenly from `{ min = 64, max = 512 }`.
    #: Unset, 32, which suits a CPU.
    input_len: Count | Range | None = None
    #: The tokens in each answer, likewise. Unset, 16. `"logged"` takes the length of each prompt's
    #: logged answer, with any reasoning and tool calls.
    output_len: Count | Range | Literal["logged"] | None = None
    #: A [log of token counts](inputs.md#logs-of-token-counts), in place of `prompts`, `input_len`
    #: and `output_len`.
    lengths: Text | None = None
    #: The untimed rounds.
    warmup: Index = 1
    #: The timed rounds.
    rounds: Count = 3
    #: The requests in flight: one level or a list. This and `request_rate` need an engine that
    #: streams: `llamacpp`, `openai` or `chat`.
    concurrency: Count | Annotated[list[Count], Meta(min_length=1)] | None = None
    #: Requests per second: one level, a list, `"sweep"` or `"logged"`. See [Load](metrics.md#load).
    request_rate: (
        PerSecond
        | Annotated[list[PerSecond], Meta(min_length=1)]
        | Literal["sweep", "logged"]
        | None
    ) = None
    #: The tokens that come before each request's own, and that requests share. `"logged"` shares
    #: what the rows of `prompts` share, or the blocks that `hash_ids` names in `lengths`.
    shared_prefix: Index | Literal["logged"] | None = None
    #: How many different shared prefixes there are.
    prefixes: Count = 1
    #: The latency targets: see [`slo`](#slo).
    slo: Slo | None = None
    #: Limits on latency, such as `{ ttft_p99 = 0.5 }`: `ttft`, `tpot`, `itl` or `latency`, at any
    #: percentile. Quote a key with a decimal point: `"ttft_p99.9"`.
    max_seconds: dict[str, Seconds] = field(default_factory=dict)
    #: The percentiles of latency to report, besides 50, 90, 95, 99 and any that is gated.
    percentiles: list[Annotated[float, Meta(ge=0, le=100)]] = field(default_factory=list)
    #: Limits on rates, such as `{ goodput = 4 }`. Also `max_request_rate`, `requests_per_second`,
    #: and `output_`, `total_`, `prefill_` and `decode_tokens_per_second`.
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
    """The keys and the tables at the top of the file."""

    #: The builds.
    variants: list[Entry] = field(default_factory=list)
    #: The quantization that the others of each engine and model are compared with.
    reference: Text = "bf16"
    #: Limits for the builds of one quantization.
    budget: dict[str, BudgetTable] = field(default_factory=dict)
    #: The chance that a run with nothing wrong is red. At 1, each check is judged alone.
    false_alarms: Annotated[float, Meta(ge=1e-6, le=1)] = 0.01
    #: Limits on drift against the accepted snapshot.
    regression: RegressionTable = RegressionTable()
    #: The speed gates.
    speed: SpeedTable = SpeedTable()
    #: The accuracy gates.
    accuracy: AccuracyTable = AccuracyTable()
    #: The [tasks](tasks.md) whose scores are gated.
    tasks: list[dict[str, Any]] = field(default_factory=list)
    #: The drift workloads. Unset, one on the shipped prompts. `drift = []` leaves drift out.
    drift: list[DriftWorkload] = field(default_factory=lambda: [DriftWorkload()])
    #: The timed workloads. Unset, one small one. `throughput = []` leaves speed out.
    throughput: list[ThroughputWorkload] = field(default_factory=lambda: [ThroughputWorkload()])

    @property
    def limits(self) -> dict[str, Any]:
        """The limits that the file sets for every variant."""
        return self.regression.given() | self.speed.given() | self.accuracy.given()
