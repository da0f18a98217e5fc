"""The facts that each kind of check adds to its result, for the wording and the reports."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from quantgate.checkpoints.served_files import Difference

# Figures by name. docs/reference/metrics.md lists the names.
Metrics = dict[str, float | None]
# Both builds stay on the device; they take turns on it; or each timing has a load of its own.
Mode = Literal["resident", "asleep", "reloaded"]
# Why the layer trace is not gated, or not in full.
TraceGap = Literal["missing", "error", "partial", "waived"]
LAYER_NUMBER = re.compile(r"\.(\d+)\.")


class WorstPrompt(Struct, frozen=True, kw_only=True):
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
    limit: float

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
    def is_rerouted(self) -> bool:
        """Whether it is beyond its limit by jumps alone, as when routing to experts changes."""
        return self._rerouting > self.limit >= self._move

    @property
    def _move(self) -> float:
        """The move over the noise. Noise seldom scales, so a gain counts 2 x (1 - sameness)."""
        scaling = 2 * (1 - self.sameness) * abs(math.log(max(self.gain, 1e-6)))
        return max(self.distance, scaling) / self.noise

    @property
    def _rerouting(self) -> float:
        """Jumps are noise at up to twice their known rate. Each further tenth counts as one."""
        return 10 * (self.jumps - 2 * self.noise_jumps)


def first_beyond(blocks: Iterable[BlockShift]) -> BlockShift | None:
    """The first block whose output has changed by more than its limit."""
    return next((block for block in blocks if block.is_beyond), None)


def layer_of(name: str) -> int | None:
    """The number of the layer that a block or a tensor is in."""
    found = LAYER_NUMBER.search(name)
    return int(found[1]) if found else None


def decoder_blocks(names: Sequence[str]) -> set[str]:
    """Of a trace's blocks, those that are in no tower or projector. The decoder runs last."""
    stack = LAYER_NUMBER.split(names[-1])[0] if names else ""
    return {name for name in names if LAYER_NUMBER.split(name)[0] == stack}


class OddMatrix(Struct, frozen=True):
    """A quantized matrix, with its relative error and the error that was to be expected of it."""

    name: str
    error: float
    expected: float

    @property
    def excess(self) -> float:
        return self.error / self.expected


class Behaviour(Struct, frozen=True, omit_defaults=True):
    """How a server did one thing that its clients rely on, such as ending at a stop string."""

    name: str
    # "absent": the server does not offer it. "untested": the model gave no occasion to see it.
    outcome: Literal["pass", "fail", "absent", "untested"]
    # Unless it passed: what was seen, and a shell command that shows it.
    detail: str = ""
    curl: str = ""
    # Whether it fails only because it passed when the server was accepted.
    is_lost: bool = False


class ChatPayload(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="chat"):
    """What a drift check of a chat server found, besides its gates and metrics."""

    snapshot: str = ""
    # What the server showed of its answers. None if they were not compared with the model's.
    shown: Literal["text", "token ids", "logprobs"] | None = None
    is_greedy: bool = True
    behaviours: list[Behaviour] = []
    # Why no plain peer could be made for the quantization that it claims.
    peer_error: str | None = None


ConditionName = Literal["length", "position", "cache", "concurrency", "time"]


class Condition(Struct, frozen=True):
    """What a fault under production traffic goes with."""

    name: ConditionName
    # The value from which on the fault shows, and the fault's figure from there on and before.
    start: float
    within: float
    elsewhere: float


class UnlikelyToken(Struct, frozen=True):
    before: str
    token: str
    logprob: float


class ProductionPayload(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="production"):
    """What the `production` preset found, besides its gates and metrics."""

    condition: Condition | None = None
    # The first few.
    unlikely: list[UnlikelyToken] = []
    sampling: dict[str, float] = {}


class DriftPayload(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="drift"):
    """What a drift check found, besides its gates and metrics."""

    # The build's own snapshot.
    snapshot: str = ""
    is_quick: bool = False
    # Whether KL is over the whole vocabulary. If not, it is the lower bound from the top tokens.
    is_whole: bool = False
    # The KL of plain rounding by its bits, of the same kind as the check's own KL.
    ladder: dict[int, float] = {}
    # By the prompts' tags, or by band of positions.
    kl_by_tag: Metrics = {}
    # The usable prompts in the file, whether counting stopped early, and by cause, those left out.
    prompts_listed: int = 0
    more_listed: bool = False
    left_out: dict[str, int] = {}
    # The groups in which the reference itself does not recall the start of the prompt.
    forgotten: list[str] = []
    # How far harmless changes move a logprob, whether that is from other hardware, and any error.
    logprob_noise: float = 0.0
    is_other_device: bool = False
    calibration_error: str | None = None
    # A decode gap that is being accepted, though the noise does not explain it.
    wide_decode_gap: float | None = None
    has_improved: bool = False
    # While recording: why a reference has no ladder, or why a build has no plain peer.
    ladder_error: str | None = None
    peer_error: str | None = None
    # The matrices that fail `weight_error`, from the worst.
    odd_matrices: list[OddMatrix] = []
    # Those of a server.
    behaviours: list[Behaviour] = []
    # The type of device that the shipped snapshot is from, if it is not this run's.
    shipped_from: str | None = None
    # If an update replaces the reference: how the new workload differs from the old one.
    replaced: list[str] | None = None
    # The differences in the checkpoint's own files that fail, and the harmless or accepted ones.
    failing_files: list[Difference] = []
    passing_files: list[Difference] = []
    # The blocks that an update records.
    traced_blocks: list[str] = []
    trace_gap: TraceGap | None = None
    trace_gap_cause: str | None = None


class Flips(Struct, frozen=True):
    """The items whose scores changed between the two sides of a comparison."""

    # For each direction, a count of the outcomes on its worse side.
    right_to_wrong: dict[str, int]
    wrong_to_right: dict[str, int]
    # The ids of the items that got worse, the furthest first.
    fallen: list[str]
    # Whether every score is 0 or 1.
    is_binary: bool


class Falls(Struct, frozen=True):
    """One task's main comparison with one baseline, as the verdict across tasks needs it."""

    # Pairs of a fall in points and the number of items that fell by it.
    counts: list[tuple[int, int]]
    baseline: float
    score: float
    # The 95% interval of the drop.
    interval: tuple[float, float]

    @property
    def items(self) -> int:
        return sum(count for _, count in self.counts)


class AccuracyPayload(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="accuracy"):
    """What a task's check found, besides its gates and metrics."""

    # The folder of the graded answers.
    outputs_in: str = ""
    task_notes: list[str] = []
    # The figures of each run, if there are several.
    runs: list[Metrics] = []
    # The items in the reference snapshot, and those of this run that the accepted snapshot has.
    reference_items: int = 0
    accepted_items: int | None = None
    # The task's own `max_drop`, if it has one.
    max_drop: float | None = None
    # The group of the gate that the check's metrics are from, and its flips.
    group: str = ""
    flips: Flips | None = None
    against_reference: Falls | None = None
    against_accepted: Falls | None = None
    # Hashes of a few of its requests. Tasks that share one grade the same answers.
    requests: list[str] = []
    # If the build gets no verdict across tasks: how many were judged, and how many there are.
    unpooled: tuple[int, int] | None = None


class PooledPayload(Struct, frozen=True, tag="pooled"):
    """What the verdict across a build's tasks rests on."""

    # By task.
    drops: dict[str, float]
    # The ids of the tasks' checks.
    members: list[str]


# What slows a GPU down: heat, its hardware's protection, a setting, or another process.
GpuCondition = Literal["hot", "slowed", "clocks_set", "power_limited", "shared"]


class Level(Struct, frozen=True, order=True):
    """The load on a server in one serving workload."""

    # The name of its table in the matrix.
    table: str
    # Each is 0 if it is not set.
    concurrency: int
    request_rate: float


class PairedSpeeds(Struct, frozen=True):
    """The output tokens a second of two builds that were timed in turn."""

    mode: Mode
    # What ended a cheaper mode.
    fell_back: str | None
    keep_loaded: bool
    # For each pair of loads, pairs of the other build's speed and this one's.
    loads: list[list[tuple[float | None, float | None]]]


class HistoryUse(Struct, frozen=True):
    """What of the history could not be used."""

    # The files that could not be read.
    problems: list[str]
    # The numbers of earlier runs that did other work, and that ran on other hardware.
    other_work: int
    other_hardware: int
    # How many runs in a row, up to this one, were on a machine too disturbed to decide.
    disturbed_runs: int = 0


class SpeedPayload(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="speed"):
    """What a speed check found, besides its gates and metrics."""

    round_seconds: list[float] = []
    level: Level | None = None
    # The share of the requests that must meet the SLO.
    slo_share: float | None = None
    # The metrics at each request rate that a sweep tried, the lowest first.
    sweep: list[Metrics] = []
    # By the other build's name.
    interleaved: dict[str, PairedSpeeds] = {}
    history: HistoryUse | None = None
    # The prompts and answers of the last round, if they were asked for.
    outputs: list[tuple[str, str]] = []


Payload = (
    DriftPayload | ChatPayload | ProductionPayload | AccuracyPayload | PooledPayload | SpeedPayload
)


class KlBasis(Struct, frozen=True, tag="kl"):
    """The two figures behind a ratio of KLs."""

    kl: float
    accepted_kl: float


class ScoreBasis(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="score"):
    """The two scores behind a drop, and the test that compared them."""

    score: float
    baseline: float
    p_value: float
    # The two-sided 95% interval of the drop.
    interval: tuple[float | None, float | None] = (None, None)
    # Whether the drop is in points. If not, as for perplexity, it is relative to the baseline.
    is_share: bool = True
    # If the baseline is too low to show the usual loss: the outcomes of its items that score 0.
    zero_outcomes: dict[str, int] | None = None
    # The number of tasks, if several are pooled.
    tasks: int = 0
    # If this is a second look: the p-value of the first, and the runs that this one has.
    first_p_value: float | None = None
    runs: int = 1


class HistoryBasis(Struct, frozen=True, tag="history"):
    """How a timing was compared with earlier runs."""

    # The runs that this check made.
    runs: int = 1
    # Each of these is a relative rise in time: of the build as it was measured, of the yardstick,
    # and the part of the first that the second explains.
    measured: float = 0.0
    machine: float = 0.0
    allowed_for: float = 0.0
    # With the machine allowed for: the rise above which it fails, and up to which it passes.
    fails_above: float | None = None
    passes_up_to: float | None = None
    # Whether the machine was off its usual speed, or its GPU was throttled or shared.
    is_disturbed: bool = False


class PairBasis(Struct, frozen=True, tag="pairs"):
    """What a build was timed against."""

    against: str
    # If both builds stayed loaded: the change in time on each pair of loads.
    by_loads: list[float] = []


class SavedTimingBasis(Struct, frozen=True, tag="saved_timing"):
    """What pytest-benchmark said of a timing that failed `--benchmark-compare-fail`."""

    failure: str


class PowerBasis(Struct, frozen=True, kw_only=True, tag="power"):
    """What would let sound runs pass a gate that is too noisy for its limits."""

    # The items or prompts that there are, and about how many it would take. None if none would do.
    sample_size: int
    needed_size: int | None
    # For a sampled task: about how many runs would do in their place.
    needed_runs: int | None = None
    # Or else, the value to give `max_drop` or `ratio`. None if the scores are too low for any.
    wider_limit: float | None


Basis = PowerBasis | KlBasis | ScoreBasis | HistoryBasis | PairBasis | SavedTimingBasis
