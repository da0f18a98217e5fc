"""The result of a check: one variant on one workload, judged by one or more gates."""

import math
import secrets
from collections.abc import Iterable
from typing import Any, Literal, Self

from msgspec import Struct, field

from quantgate.config.variant import Variant
from quantgate.engines.protocol import EngineInfo
from quantgate.errors import QuantgateError, Unsupported

Kind = Literal["drift", "speed", "accuracy"]
Verdict = Literal["pass", "fail", "inconclusive", "invalid", "skipped"]
WORST_FIRST: tuple[Verdict, ...] = ("fail", "invalid", "inconclusive", "skipped", "pass")
# The verdicts that do not stop a build, unless the run is strict.
ACCEPTABLE: tuple[Verdict, ...] = ("pass", "inconclusive")
# Those that always stop it.
RED: tuple[Verdict, ...] = ("fail", "invalid")
LimitSource = Literal["default", "user", "calibrated"]
SuspectKind = Literal[
    "weights", "layer", "files", "config", "argument", "environment", "version", "device"
]
# The `workload` of the check that pools a variant's tasks. No task can have this name.
ALL_TASKS = "all tasks"
Metrics = dict[str, float | None]
# What a user can do about a check. `report/` turns it into advice with a command.
Remedy = Literal[
    "record_reference",
    "record_all",
    "accept",
    "raise_budget",
    "raise_decode_gap",
    "accept_speed",
    "accept_files",
]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index)


class GateResult(Struct, frozen=True, kw_only=True):
    """One figure compared with its limit. docs/gates.md gives each gate's name and unit."""

    name: str
    verdict: Verdict
    # The part of the workload that it judges, such as "2,048 tokens". Empty for the whole.
    group: str = ""
    value: float | None = None
    # Confidence bounds of `value`. A missing bound is None.
    interval: tuple[float | None, float | None] | None = None
    limit: float | None = None
    limit_source: LimitSource = "default"
    # The smallest `value` that would fail four times in five, at this run's noise.
    min_detectable: float | None = None
    # How many prompts, items, runs or pairs it rests on, and how many more would decide it.
    sample_size: int | None = None
    more_needed: int | None = None
    # Further facts for quantgate's own reports.
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_error(cls, error: QuantgateError) -> Self:
        """Stands for the gates that an error kept from running."""
        message, *log = str(error).splitlines()
        verdict: Verdict = "skipped" if isinstance(error, Unsupported) else "invalid"
        return cls(name="error", verdict=verdict, details={"message": message, "log": log})


def overall(gates: Iterable[GateResult]) -> Verdict:
    return worst(["pass", *(gate.verdict for gate in gates)])


class WorstPrompt(Struct, kw_only=True):
    """One of the prompts that drifted most, with both answers."""

    id: str
    tags: list[str]
    prompt: str
    kl: float | None
    accepted_kl: float | None
    decode_gap: float | None = None
    reference_text: str
    text: str
    # The index of the first token that differs, and that token in each answer.
    first_divergence: int | None
    reference_token: str | None
    token: str | None
    # The reference's tokens, each with the KL at its position.
    positions: list[tuple[str, float]]


class BlockShift(Struct, frozen=True, kw_only=True):
    """How far one block's output is from the snapshot's layer trace."""

    name: str
    # Medians over the traced positions: of the relative change, and of the ratio of the norms.
    distance: float
    gain: float
    # The share of the positions that moved far, as they do when their experts change.
    jumps: float
    # The distance and that share under harmless changes.
    noise: float
    noise_jumps: float
    # From 0 if its outputs point all ways, to 1 if they are the same at every position.
    sameness: float = 0.0
    # The largest `excess` that passes.
    limit: float = 1.5

    @property
    def excess(self) -> float:
        """Its move as a multiple of its noise, by whichever measure makes that largest."""
        return max(self._move, self._rerouting)

    @property
    def is_beyond(self) -> bool:
        return self.excess > self.limit

    @property
    def has_moved(self) -> bool:
        """Whether it differs by more than the trace's own rounding to fp16."""
        return self.distance > 2**-10 or self.jumps > 0

    @property
    def words(self) -> str:
        if self._rerouting > self.limit >= self._move:
            return (
                f"its output jumped at {self.jumps:.0%} of the positions, as when routing changes, "
                f"where noise does that at {self.noise_jumps:.0%}"
            )
        scaled = f" and is scaled by x{self.gain:.3g}" * (abs(self.gain - 1) > self.distance / 2)
        return (
            f"its output moved by {self.distance:.1%}{scaled}, where its noise is {self.noise:.1%}"
        )

    @property
    def _move(self) -> float:
        """Noise seldom has one sign at unlike positions, so there a gain counts double."""
        scaling = 2 * (1 - self.sameness) * abs(math.log(max(self.gain, 1e-6)))
        return max(self.distance, scaling) / self.noise

    @property
    def _rerouting(self) -> float:
        """Jumps are noise at up to twice their known rate. Each further tenth counts as one."""
        return 10 * (self.jumps - 2 * self.noise_jumps)


def first_beyond(blocks: Iterable[BlockShift]) -> BlockShift | None:
    """The first block to have left its noise."""
    return next((block for block in blocks if block.is_beyond), None)


class Suspect(Struct, frozen=True):
    """Something that may have caused a failure."""

    kind: SuspectKind
    # A tensor, a block, a file or a key.
    where: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.where} ({self.kind}): {self.evidence}"


class Timing(Struct):
    """Identifies a timing in the history. Two are comparable if work and hardware are equal."""

    work: str
    hardware: str
    # Whether it was accepted as the new baseline.
    accepted: bool = False
    # Whether it is kept out of the history, though it did not fail.
    left_out: bool = False
    # A timing may be stored more than once: in a shard, and in each merge of it.
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    # By metric, how many times its definition had been corrected.
    revisions: dict[str, int] = field(default_factory=dict)
    # The yardstick that was timed between its rounds, and the SLO of its goodput.
    yardstick: str = ""
    slo: dict[str, float | None] = field(default_factory=dict)


class Check(Struct, kw_only=True):
    """One entry of `results.json`. It is `invalid` until something has judged it."""

    # The pytest node id.
    id: str
    kind: Kind
    variant: str
    engine: str
    model: str
    quantization: str
    name: str = ""
    # The build that this one is compared with; its own, for a reference.
    reference: str = "bf16"
    workload: str
    verdict: Verdict = "invalid"
    reason: str = ""
    # The minimum detectable regressions, in words.
    could_see: str = ""
    gates: list[GateResult] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # What changed since the snapshot. None if there was no snapshot to compare with.
    changes: list[str] | None = None
    # On a failure, the likeliest cause first.
    suspects: list[Suspect] = field(default_factory=list)
    # The layer trace, in order of execution.
    blocks: list[BlockShift] = field(default_factory=list)
    worst_prompts: list[WorstPrompt] = field(default_factory=list)
    # For quantgate's own reports: KL by tag, the seconds of each round, the remedy, ...
    details: dict[str, Any] = field(default_factory=dict)
    timing: Timing | None = None
    ran: EngineInfo | None = None
    provenance: dict[str, str] = field(default_factory=dict)

    @classmethod
    def planned(cls, id: str, kind: Kind, variant: Variant, workload: str) -> Self:
        return cls(
            id=id,
            kind=kind,
            variant=variant.id,
            engine=variant.engine,
            model=variant.model_name,
            quantization=variant.quantization,
            name=variant.name,
            reference=variant.reference,
            workload=workload,
        )

    @property
    def build(self) -> str:
        return f"{self.quantization}+{self.name}" if self.name else self.quantization

    @property
    def is_reference(self) -> bool:
        return self.build == self.reference

    @property
    def subject(self) -> str:
        """What was checked, in a word or two."""
        if self.kind == "accuracy":
            return self.workload
        return self.kind if self.workload == "default" else f"{self.kind} ({self.workload})"

    @property
    def key(self) -> tuple[str, str, str]:
        """What tells it from the other checks of a run, and finds it in other runs."""
        return self.variant, self.kind, self.workload

    @property
    def label(self) -> str:
        """What `quantgate explain -k` selects it by."""
        return f"{self.kind}[{self.variant}-{self.workload}]"

    def set_gates(self, gates: Iterable[GateResult]) -> None:
        self.gates = list(gates)
        self.verdict = overall(self.gates)


def build_verdicts(checks: Iterable[Check]) -> dict[str, Verdict]:
    """By variant, the worst verdict of its checks."""
    found: dict[str, Verdict] = {}
    for check in checks:
        found[check.variant] = worst([check.verdict, found.get(check.variant, "pass")])
    return found
