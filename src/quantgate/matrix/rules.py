"""`[budget]`, `[regression]` and `[speed]` in the matrix file: what the gates allow."""

from typing import Annotated, Literal

from msgspec import Meta

from quantgate.matrix.tables import Index, Share, Table, Text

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
