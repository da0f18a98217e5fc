"""Fills in the metrics and the payload of a drift check."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from quantgate.core.payloads import DriftPayload, Metrics, TraceGap, first_beyond
from quantgate.core.results import Check
from quantgate.drift.measure import Measurement
from quantgate.drift.metrics import PromptDrift, drift_metrics, kl_by_tag
from quantgate.drift.noise import Noise
from quantgate.drift.probe import DriftProbe
from quantgate.drift.snapshot import Accepted
from quantgate.drift.tracing import TracePair
from quantgate.drift.workload import Workload
from quantgate.drift.worst import worst_prompts
from quantgate.engines.registry import engine_spec
from quantgate.files import shown
from quantgate.steps import Context
from quantgate.store.snapshots import changes


def described(
    check: Check,
    context: Context,
    probe: DriftProbe,
    measurement: Measurement,
    traces: TracePair,
    noise: Mapping[str, Noise],
    accepted: Accepted | None = None,
) -> Check:
    """`check`, with all that was measured. `noise` is that of the snapshot which applies."""
    prompts, workload, blocks = measurement.prompts, probe.workload, traces.blocks
    metrics = drift_metrics(prompts)
    metrics["own_logprob_shift"] = None
    metrics["layer_trace"] = max((block.excess for block in blocks), default=None)
    if accepted:
        metrics["accepted_kl"] = accepted.kl
    accepted_kl = {row.id: row.kl for row in accepted.prompts} if accepted else {}
    trace_gap, trace_gap_cause = _trace_gap(context, probe, traces)
    payload = DriftPayload(
        snapshot=shown(context.file.own),
        is_quick=workload.is_quick,
        kl_by_tag=_kl_by_part(prompts, workload),
        forgotten=_forgotten_groups(prompts, workload),
        logprob_noise=max((one.logprob_shift for one in noise.values()), default=0.0),
        calibration_error=probe.harmless.error,
        wide_decode_gap=None if check.is_reference else _unexplained_gap(noise, context),
        traced_blocks=[*traces.traced.values] if context.update else [],
        trace_gap=trace_gap,
        trace_gap_cause=trace_gap_cause,
    )
    check = structs.replace(
        check,
        metrics=metrics,
        payload=payload,
        blocks=blocks,
        worst_prompts=worst_prompts(
            prompts, accepted_kl, check, workload, context.engine.tokenizer
        ),
        changes=changes(traces.then, traces.now) if traces.then else None,
    )
    if sample := workload.sample:
        check = check.with_payload(
            prompts_listed=sample.rows - sum(sample.left_out.values()),
            more_listed=sample.has_more,
            left_out=dict(sample.left_out),
        )
    return _with_origin(check, context, traces, noise) if traces.then else check


def _with_origin(
    check: Check, context: Context, traces: TracePair, noise: Mapping[str, Noise]
) -> Check:
    """Adds what follows from where, and how, the snapshot was recorded."""
    then, now, is_shipped = traces.then, traces.now, context.file.is_shipped
    if is_shipped and then.get("device_type") != now.get("device_type"):
        return check.with_payload(shipped_from=then.get("device_type"))
    if not noise and check.metrics["kl"] is not None and not is_shipped:
        return check.with_payload(calibration_gap="missing")
    if any(one.sources for one in noise.values()) and then.get("device") != now.get("device"):
        return check.with_payload(calibration_gap="other_device")
    return check


def _kl_by_part(prompts: Sequence[PromptDrift], workload: Workload) -> Metrics:
    bands = [group for group in workload.groups if group.stop]
    by_band = {band.name: drift_metrics(band.select(prompts))["kl"] for band in bands}
    return by_band or kl_by_tag(prompts)


def _forgotten_groups(prompts: Sequence[PromptDrift], workload: Workload) -> list[str]:
    """The groups in which most of the reference's own answers miss the start of the prompt."""
    found = []
    for group in workload.groups if workload.needles else ():
        recalled = [workload.needles[p.id] in p.reference.text for p in group.select(prompts)]
        if 2 * sum(recalled) < len(recalled):
            found.append(group.name)
    return found


def _unexplained_gap(noise: Mapping[str, Noise], context: Context) -> float | None:
    """On an update, the widest decode gap that is far more than the build's noise."""
    thresholds = context.thresholds
    gaps = [
        one.decode_gap
        for one in noise.values()
        if one.decode_gap
        and one.decode_gap > max(thresholds.max_noise_kl, thresholds.noise_margin**2 * one.kl)
    ]
    return max(gaps, default=None) if context.update else None


def _trace_gap(
    context: Context, probe: DriftProbe, traces: TracePair
) -> tuple[TraceGap | None, str | None]:
    """Why the layer trace is not gated in full, where the user may expect it to be."""
    traced, variant, is_recording = traces.traced, context.engine.variant, context.update
    if is_recording and traced.silent:
        return "partial", f"{len(traced.silent)} of its blocks, such as {traced.silent[0]}"
    if first_beyond(traces.blocks) and traces.waiver:
        return "waived", traces.waiver
    if traces.blocks or not probe.wants_trace:
        return None, None
    if traced.error:
        return ("error", traced.error) if is_recording else (None, None)
    can_reload = engine_spec(variant.engine).tracing_changes is not None
    gap: TraceGap
    if context.engine.info.traces or (can_reload and variant.trace):
        gap = "missing"
        applies = traces.then and not (traces.stored or is_recording or context.file.is_shipped)
    elif can_reload:
        gap, applies = "needs_load", bool(is_recording or traces.stored)
    else:
        gap, applies = "unavailable", bool(variant.trace or traces.stored)
    return (gap if applies else None), None
