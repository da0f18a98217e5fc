"""The result of a check: one variant on one workload, judged by one or more gates."""

import secrets
import shlex
from collections.abc import Iterable
from typing import Literal, Self, TypeVar

from msgspec import Struct, field, structs

from quantgate.config.variant import Variant
from quantgate.core.payloads import (
    Behaviour,
    BlockShift,
    ChatPayload,
    DriftPayload,
    GpuCondition,
    Metrics,
    Payload,
    ProductionPayload,
    WorstPrompt,
)
from quantgate.core.rule import GateName, GateResult, Verdict, overall, worst
from quantgate.engines.protocol import EngineInfo
from quantgate.errors import (
    EngineError,
    QuantgateError,
    ReferenceUnusable,
    SnapshotLost,
    Unsupported,
)

P = TypeVar("P", bound=Payload)
Kind = Literal["drift", "speed", "accuracy"]
# The `workload` of the check that pools a variant's tasks. No task can have this name.
ALL_TASKS = "all tasks"
# A plain update refuses a quantized build that fails one of these against the snapshot it replaces.
REGRESSION_GATES: set[GateName] = {
    "kl_regression",
    "identity_regression",
    "decode_gap",
    *("served_gap", "unlikely_tokens", "acceptance_rate"),
    "accuracy_regression",
}
SuspectKind = Literal[
    "weights", "layer", "files", "config", "argument", "environment", "version", "device"
]
# What a user can do about a check. `report/wording.py` turns it into steps with commands.
Remedy = Literal[
    "record_reference",
    "record_all",
    "accept",
    "raise_budget",
    "raise_decode_gap",
    "accept_speed",
    "begin_history",
    "accept_files",
    "restore_logprobs",
]
Cause = Literal[
    # The reference snapshot, or the build's accepted one, is missing, damaged or stale.
    "reference",
    "not_accepted",
    # A history is named, but holds no run of this build and workload.
    "lost_history",
    # The run can see less than the snapshot could.
    "lost_logprobs",
    "lost_trace",
    # The engine crashed, hung or gave an answer that cannot be judged.
    "engine",
    # A file, a setting or the test itself is wrong.
    "input",
    # This machine cannot run it, or the test skipped it.
    "skipped",
    # The test's own assertion on the metrics failed.
    "assertion",
]
_ERROR_CAUSES: dict[type[QuantgateError], Cause] = {
    ReferenceUnusable: "reference",
    EngineError: "engine",
    Unsupported: "skipped",
}


class Problem(Struct, frozen=True):
    """What kept a check from being judged in full: an error, or a precondition that is not met."""

    cause: Cause
    message: str
    # The end of the engine's log.
    log: list[str] = []
    # Whether a snapshot that was recorded is missing or damaged. A plain update refuses that.
    is_lost: bool = False

    @classmethod
    def of(cls, error: QuantgateError) -> Self:
        message, *log = str(error).splitlines()
        causes = (cause for kind, cause in _ERROR_CAUSES.items() if isinstance(error, kind))
        return cls(next(causes, "input"), message, log, isinstance(error, SnapshotLost))

    @property
    def verdict(self) -> Verdict:
        verdicts: dict[Cause, Verdict] = {"skipped": "skipped", "assertion": "fail"}
        return verdicts.get(self.cause, "invalid")


class Suspect(Struct, frozen=True):
    """Something that may have caused a failure."""

    kind: SuspectKind
    # A tensor, a block, a file or a key.
    where: str
    evidence: str

    def __str__(self) -> str:
        kinds = {"argument": "engine argument", "environment": "environment variable"}
        return f"{self.where} ({kinds.get(self.kind, self.kind)}): {self.evidence}"


class Diagnosis(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What differs between a build and its baseline. The suspects are ranked from this."""

    # By provenance key, the old value and the new. None if there was nothing to compare with.
    changed: dict[str, tuple[str, str]] | None = None
    has_loaded: bool = True
    # Whether the weights cannot be read, or lack tensors that the engine needs.
    is_damaged: bool = False
    # How many tensors changed, and those that changed most.
    changed_tensors: int = 0
    most_changed: list[str] = []


class Timing(Struct, frozen=True):
    """Identifies a timing in the history. Two are comparable if work and hardware are equal."""

    work: str
    hardware: str
    # Whether it was accepted as the new baseline.
    accepted: bool = False
    # Whether it is kept out of the history, though it did not fail.
    left_out: bool = False
    # Whether the machine was too disturbed for a gate to decide.
    disturbed: bool = False
    # A timing may be stored more than once: in a shard, and in each merge of it.
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    # The yardstick that was timed between its rounds, and the SLO of its goodput.
    yardstick: str = ""
    slo: dict[str, float | None] = {}
    # What slowed the engine's GPUs during it.
    gpu: list[GpuCondition] = []


class Invocation(Struct, frozen=True):
    """A command to paste into a shell."""

    # Without its selection of tests, and the `-k` terms that select them.
    command: str
    tests: list[str] = []

    def __str__(self) -> str:
        selection = shlex.quote(" or ".join(self.tests))
        return f"{self.command} -k {selection}" if self.tests else self.command


class NextStep(Struct, frozen=True):
    """Something that the user can do next: a sentence, and the command that it introduces."""

    text: str
    run: Invocation


class CheckSpec(Struct, frozen=True, kw_only=True):
    """A check that is to be made: one kind, on one variant and workload."""

    #: The pytest node id.
    id: str
    #: `drift`, `speed` or `accuracy`.
    kind: Kind
    #: The build's id.
    variant: str
    #: The build's engine.
    engine: str
    #: Its model.
    model: str
    #: Its quantization.
    quantization: str
    #: Its `name`, if it has one.
    name: str = ""
    #: The build that it is compared with. For a reference, that is itself.
    reference: str = "bf16"
    #: The reference's engine, if it is not this build's.
    reference_engine: str | None = None
    #: The name of the workload or the task.
    workload: str

    @staticmethod
    def of(kind: Kind, variant: Variant, workload: str, id: str = "") -> "CheckSpec":
        return CheckSpec(
            id=id,
            kind=kind,
            variant=variant.id,
            engine=variant.engine,
            model=variant.model_name,
            quantization=variant.quantization,
            name=variant.name,
            reference=variant.reference,
            reference_engine=None if kind == "speed" else variant.reference_engine,
            workload=workload,
        )

    @property
    def build(self) -> str:
        return f"{self.quantization}+{self.name}" if self.name else self.quantization

    @property
    def is_reference(self) -> bool:
        return self.build == self.reference and not self.reference_engine

    @property
    def subject(self) -> str:
        """What was checked, in a word or two."""
        if self.kind == "accuracy":
            return self.workload
        return self.kind if self.workload == "default" else f"{self.kind} ({self.workload})"

    @property
    def key(self) -> tuple[str, str, str]:
        """What tells this check from the others of a run, and finds it in other runs."""
        return self.variant, self.kind, self.workload

    @property
    def label(self) -> str:
        """What `quantgate explain -k` selects this check by."""
        return f"{self.kind}[{self.variant}-{self.workload}]"


class Check(CheckSpec, frozen=True, kw_only=True):
    """The result of a check, and one entry of `results.json`."""

    #: The worst of the verdicts of its gates and of its `problem`.
    verdict: Verdict = "invalid"
    #: The first finding, in one sentence.
    headline: str = ""
    #: All the findings that have that verdict, and any advice.
    reason: str = ""
    #: Its minimum detectable effects, in words.
    could_see: str = ""
    #: Caveats that change no verdict.
    notes: list[str] = []
    #: What to do next. Each has a `text`, and a command to `run`.
    next_steps: list[NextStep] = []
    #: Each gate: see the next table.
    gates: list[GateResult] = []
    #: What kept it from being judged in full. That has a `message`, the end of the engine's `log`,
    #: whether a snapshot `is_lost`, and a `cause`: `reference`, `not_accepted`, `lost_history`,
    #: `lost_logprobs`, `lost_trace`, `engine`, `input`, `skipped` or `assertion`.
    problem: Problem | None = None
    remedy: Remedy | None = None
    #: While recording: `stored` or `refused`, or `pending` until its build has finished.
    update: Literal["pending", "stored", "refused"] | None = None
    #: If it replaced a snapshot: each headline figure and version, before and after.
    updated: str = ""
    #: Its [metrics](metrics.md).
    metrics: Metrics = {}
    #: What changed since the snapshot. Null if there was none to compare with.
    changes: list[str] | None = None
    #: The [possible causes](gates.md#suspects) of a failure, the likeliest first. Each has a
    #: `kind`, `where` and `evidence`.
    suspects: list[Suspect] = []
    diagnosis: Diagnosis | None = None
    #: The layer trace, in order of execution. Each block has its `name`, its `distance`, `gain` and
    #: `jumps` from the snapshot, its `noise` and `noise_jumps`, the `sameness` of its outputs, and
    #: the `limit`.
    blocks: list[BlockShift] = []
    #: The prompts that drifted most, with both answers.
    worst_prompts: list[WorstPrompt] = []
    payload: Payload | None = None
    #: For speed: the `work` and `hardware` that the history files it under, whether it was
    #: `accepted` or is `left_out`, whether the machine was too `disturbed` to decide, what slowed
    #: its `gpu`, and the `yardstick` and `slo` that must be equal for a comparison.
    timing: Timing | None = None
    #: What the engine loaded. `ran.format` has the checkpoint's `method`, `kv_cache` and `schemes`.
    #: Each scheme has its `weights`, `activations`, `share` of the weights and `kernel`, and
    #: `stored_as` if that kernel was a fallback.
    ran: EngineInfo | None = None
    #: The weights, config, arguments, variables, versions and device.
    provenance: dict[str, str] = {}
    # The keys of `chat_template_kwargs` that the model's template does not have.
    unused_template_kwargs: list[str] = []

    @classmethod
    def begin(cls, spec: CheckSpec) -> Self:
        """The result of a check that nothing has judged yet. Its verdict is `invalid`."""
        return cls(**{name: getattr(spec, name) for name in CheckSpec.__struct_fields__})

    def judged(self, gates: Iterable[GateResult], problem: Problem | None = None) -> Self:
        """A copy with these gates, and the verdict that follows: the worst of theirs."""
        gates = list(gates)
        verdicts = [gate.verdict for gate in gates]
        if problem:
            verdicts.append(problem.verdict)
        return structs.replace(self, gates=gates, problem=problem, verdict=worst(verdicts))

    def stopped_by(self, problem: Problem) -> Self:
        """A copy that ended in `problem`. A gate that had already failed still fails it."""
        if self.gates and problem.cause == "skipped":  # A check that has begun is never a skip.
            problem = structs.replace(problem, cause="engine")
        remedy = "record_reference" if problem.cause == "reference" else None
        return structs.replace(self.judged(self.gates, problem), remedy=remedy)

    def payload_as(self, kind: type[P]) -> P | None:
        """The payload, if it is of this type."""
        return self.payload if isinstance(self.payload, kind) else None

    def with_payload(self, **fields: object) -> Self:
        """A copy whose payload has these fields changed."""
        assert self.payload
        return structs.replace(self, payload=structs.replace(self.payload, **fields))

    @property
    def cause(self) -> Cause | None:
        return self.problem.cause if self.problem else None

    @property
    def behaviours(self) -> list[Behaviour]:
        """Those of a server. Other engines have none."""
        payload = self.payload
        return payload.behaviours if isinstance(payload, DriftPayload | ChatPayload) else []

    @property
    def stands_alone(self) -> bool:
        """Whether it is a drift check that needs no snapshot of a reference."""
        return isinstance(self.payload, ChatPayload | ProductionPayload)

    @property
    def misbehaves(self) -> bool:
        """Whether a behaviour is faulty, and not only gone. No update accepts that."""
        return any(one.outcome == "fail" and not one.is_lost for one in self.behaviours)

    @property
    def is_quick(self) -> bool:
        """Whether it judged drift by teacher-forced scoring alone."""
        return isinstance(self.payload, DriftPayload) and self.payload.is_quick

    @property
    def has_kl_bound(self) -> bool:
        """Whether it has a KL that is only a lower bound, from the top tokens."""
        is_whole = isinstance(self.payload, DriftPayload) and self.payload.is_whole
        return self.metrics.get("kl") is not None and not is_whole

    @property
    def failed_gates(self) -> set[GateName]:
        return {gate.name for gate in self.gates if gate.verdict == "fail"}

    @property
    def has_regressed(self) -> bool:
        """Whether the build is worse than its snapshot, or may be, and has not merely changed."""
        names = {gate.name for gate in self.gates if gate.verdict in ("fail", "inconclusive")}
        if self.is_reference:
            # A block that has moved shows a change, but not that the answers have suffered.
            return bool(names - {"layer_trace", "power"})
        return bool(names & REGRESSION_GATES)


def build_verdicts(checks: Iterable[Check]) -> dict[str, Verdict]:
    """By variant, the overall verdict of its checks."""
    found: dict[str, Verdict] = {}
    for check in checks:
        found[check.variant] = overall([check.verdict, found.get(check.variant, "measured")])
    return found
