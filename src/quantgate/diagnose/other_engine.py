"""Runs a failing checkpoint on a second engine, to tell a bad checkpoint from a bad kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from quantgate.config.matrix import Matrix
from quantgate.config.variant import Variant
from quantgate.core.payloads import BlockShift, first_beyond
from quantgate.core.results import Check
from quantgate.core.thresholds import Thresholds
from quantgate.drift.measure import Measurement, trace_sample
from quantgate.drift.metrics import token_mean
from quantgate.drift.trace import Trace, Traced
from quantgate.drift.workload import Workload
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Floats
from quantgate.engines.registry import engine_spec
from quantgate.report.drift import block_change

# The second engine sides with one result if it is this many times nearer to it than to the other.
_CLEARLY = 1.5


@dataclass(frozen=True)
class Recorded:
    """What the variant's snapshot holds. It is empty if there is none."""

    # By prompt id, the variant's own logprob of each of the reference's tokens.
    logprobs: Mapping[str, Floats]
    trace: Trace | None = None


@dataclass(frozen=True)
class Seen:
    """What one engine gave on the reference's tokens."""

    measurement: Measurement
    traced: Traced

    @property
    def logprobs(self) -> dict[str, Floats]:
        return {prompt.id: prompt.own_logprobs for prompt in self.measurement.prompts}

    @property
    def kl(self) -> float | None:
        return token_mean(prompt.forced.kl for prompt in self.measurement.prompts)

    @property
    def decode_gap(self) -> float | None:
        return token_mean(prompt.decode_gaps for prompt in self.measurement.prompts)

    def shift_from(self, logprobs: Mapping[str, Floats]) -> float:
        return token_mean(np.abs(own - logprobs[id_]) for id_, own in self.logprobs.items()) or 0.0


def trace_of(engine: Engine, workload: Workload, like: Measurement, calibrate: bool) -> Traced:
    if not engine.info.traces:
        return Traced()
    return Traced.of(engine, trace_sample(engine, workload, like.reference), calibrate)


def on_other_engine(
    matrix: Matrix, variant: Variant, weights: Path | None, name: str | None
) -> Variant | None:
    """The same checkpoint on the engine `name`, or on one that can load it here.

    It gets the interpreter and the variables of that engine's closest variant in the matrix, and
    its arguments if that is of the same model.
    """
    listed = sorted(
        matrix.all_variants.values(),
        key=lambda v: (v.model != variant.model, v.quantization != variant.quantization),
    )
    form = engine_spec(variant.engine).weights or "folder"
    installed = [e for e in ("transformers", "vllm") if find_spec(e)]
    names = [name] if name else [*(v.engine for v in listed), *installed]
    able = (e for e in names if e != variant.engine and engine_spec(e).weights == form)
    name = next(able, None)
    if name is None or (weights is None and not variant.checkpoint and not variant.scheme.dtype):
        return None
    bare = replace(variant, args={}, env={}, python=None)
    like = next((v for v in listed if v.engine == name), bare)
    args = {**like.args} if like.model == variant.model else {}
    change = engine_spec(name).tracing_changes
    args |= change(args) if change else {}
    other = replace(variant, engine=name, args=args, env=like.env, python=like.python)
    return replace(other, checkpoint=str(weights), checkpoint_revision=None) if weights else other


def compare(check: Check, recorded: Recorded, now: Seen, other: Seen, name: str) -> str:
    """Sentences on what the engine `name` shows."""
    blame, figures = _blame(check, recorded, now, other)
    verdicts = {
        "engine": f"the fault is in {check.engine} or its settings, and not in the checkpoint",
        "checkpoint": f"the fault is in the checkpoint, and not in {check.engine}",
        None: "that does not tell the checkpoint from the engine",
    }
    changed = check.diagnosis.changed if check.diagnosis else None
    is_new = changed and any(key.startswith(("weights", "config.")) for key in changed)
    if is_new:  # The second engine may ignore what changed, such as the KV cache's scales.
        verdicts["engine"] = f"it is {check.engine} alone that does badly on the changed checkpoint"
    elif changed is not None and "weights" in check.provenance:
        verdicts["checkpoint"] = (
            "the fault is in what both engines share, such as a library or the driver, since the "
            "checkpoint has not changed"
        )
    text = f"On {name} the same checkpoint {figures}, so {verdicts[blame]}."
    blocks = _parting(now, other, blame)
    if not blocks:
        return text
    if first := first_beyond(blocks):
        return f"{text} The two engines first differ at {first.name}: {block_change(first)}."
    return f"{text} The two engines agree on all {len(blocks)} blocks."


def _blame(check: Check, recorded: Recorded, now: Seen, other: Seen) -> tuple[str | None, str]:
    """Where the fault is, and the figures that show it."""
    failed = {gate.name: gate for gate in check.gates if gate.verdict == "fail"}
    if now.kl is None or other.kl is None:
        return None, "cannot be compared without logprobs"
    if [*failed] == ["decode_gap"] and other.decode_gap is not None:
        gap = now.decode_gap or 0.0
        blame = "engine" if 2 * other.decode_gap < gap else None
        return blame, f"has a decode gap of {other.decode_gap:.4f}, against {gap:.4f}"
    first = first_beyond(check.blocks)
    distances = _block_distances(first.name, recorded, now, other) if first else []
    if first and len(distances) == 2:
        accepted, failing = distances
        figures = (
            f"is {accepted:.1%} from the snapshot at {first.name}, and {failing:.1%} from this run"
        )
        if blame := _nearer(accepted, failing):
            return blame, figures
    if recorded.logprobs:
        accepted, failing = other.shift_from(recorded.logprobs), other.shift_from(now.logprobs)
        figures = f"has logprobs {accepted:.3f} from the snapshot's, "
        figures += f"and {failing:.3f} from this run's"
        blame = _nearer(accepted, failing)
        if blame or "kl_budget" not in failed:
            return blame, figures
    figures = f"has a KL of {other.kl:.4f}, against {now.kl:.4f}"
    if "kl_budget" not in failed:
        return None, figures
    if _CLEARLY * other.kl < now.kl:
        return "engine", figures
    return "checkpoint" if other.kl > (failed["kl_budget"].limit or 0.0) else None, figures


def _nearer(to_accepted: float, to_failing: float) -> str | None:
    if _CLEARLY * to_accepted < to_failing:
        return "engine"
    return "checkpoint" if _CLEARLY * to_failing < to_accepted else None


def _block_distances(name: str, recorded: Recorded, now: Seen, other: Seen) -> list[float]:
    """How far the second engine's trace is at one block from the snapshot's, and this run's."""
    return [
        block.distance
        for trace in (recorded.trace, now.traced.stored())
        for block in other.traced.shifts(trace, Thresholds.layer_trace, named_as_before=True)
        if block.name == name
    ]


def _parting(now: Seen, other: Seen, blame: str | None) -> Sequence[BlockShift]:
    """This run's blocks against the second engine's, as the gate would judge other hardware.

    Where the engines are known to differ, the limit is the gate's own.
    """
    limit = Thresholds.layer_trace * (1 if blame == "engine" else Thresholds.max_loss_factor)
    return now.traced.shifts(other.traced.stored(), limit)
