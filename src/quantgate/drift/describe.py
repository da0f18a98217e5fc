"""Fills in a drift check's metrics, its payload and its worst prompts."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from quantgate.core.payloads import DriftPayload, TraceGap, WorstPrompt, first_beyond
from quantgate.core.results import Check
from quantgate.core.thresholds import Thresholds
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.accepted import Accepted
from quantgate.drift.gates import own_logprob_shift
from quantgate.drift.limits import Baseline
from quantgate.drift.measure import Measurement
from quantgate.drift.metrics import PromptDrift, drift_metrics, is_whole, kl_by_tag, token_mean
from quantgate.drift.noise import Noise
from quantgate.drift.probe import DriftProbe
from quantgate.drift.soundness import block_errors, judged_matrices
from quantgate.drift.trace import TracePair
from quantgate.drift.workload import Workload
from quantgate.files import shown
from quantgate.steps import Context
from quantgate.store.snapshots import changes

_WORST_PROMPTS, _WORST_MATRICES = 5, 5
_GIST_CHARACTERS = 300


def described(
    check: Check,
    context: Context,
    probe: DriftProbe,
    prompts: Sequence[PromptDrift],
    traces: TracePair,
    baseline: Baseline,
    accepted: Accepted | None = None,
) -> Check:
    """`check`, with all that was measured. `accepted` is shown even if it is not the baseline."""
    workload, noise, blocks = probe.workload, baseline.noise, traces.blocks
    metrics = drift_metrics(prompts) | {"own_logprob_shift": None}
    metrics["layer_trace"] = max((block.excess for block in blocks), default=None)
    if accepted:
        metrics["accepted_kl"] = accepted.kl
    if baseline.accepted and None not in (baseline.accepted.kl, metrics["kl"]):
        metrics["own_logprob_shift"] = own_logprob_shift(prompts, baseline.accepted).value
    trace_gap, trace_gap_cause = _trace_gap(context, probe, traces)
    payload = DriftPayload(
        snapshot=shown(context.file.own),
        is_quick=workload.is_quick,
        is_whole=is_whole(prompts),
        kl_by_tag=kl_by_tag(prompts),
        forgotten=_forgotten_groups(prompts, workload),
        logprob_noise=max((one.logprob_shift for one in noise.values()), default=0.0),
        calibration_error=probe.harmless.error,
        wide_decode_gap=None if check.is_reference else _unexplained_gap(noise, context),
        traced_blocks=[*traces.traced.values] if context.update else [],
        trace_gap=trace_gap,
        trace_gap_cause=trace_gap_cause,
    )
    worst = _worst_prompts(prompts, accepted, check, probe)
    check = structs.replace(
        check, metrics=metrics, payload=payload, blocks=blocks, worst_prompts=worst
    )
    if sample := workload.sample:
        check = check.with_payload(
            prompts_listed=sample.rows - sum(sample.left_out.values()),
            more_listed=sample.has_more,
            left_out=dict(sample.left_out),
        )
    return _with_origin(check, context, traces.then, noise) if traces.then else check


def with_scale(
    check: Check, found: Measurement, baseline: Baseline, thresholds: Thresholds
) -> Check:
    """A build's `check`, with its place on the ladder and how it compares with its plain peer."""
    kl, ladder, bits = check.metrics["kl"], baseline.ladder, None
    if ladder and kl is not None:
        whole = is_whole(found.prompts)
        bits = ladder.equivalent_bits(kl, whole)
        check = check.with_payload(ladder={b: r.of_kind(whole) for b, r in ladder.rungs.items()})
    metrics = check.metrics | {"equivalent_bits": bits, "plain_kl": baseline.plain_kl}
    check = structs.replace(check, metrics=metrics).with_payload(peer_error=found.peer_error)
    if "weight_error" in check.failed_gates:
        worst = judged_matrices(found.weight_errors)[:_WORST_MATRICES]
        odd = [matrix for matrix in worst if matrix.excess > thresholds.weight_error]
        check = check.with_payload(odd_matrices=odd)
    if "block_error" not in check.failed_gates:
        return check
    return structs.replace(check, blocks=block_errors(found, thresholds))


def _with_origin(
    check: Check, context: Context, then: Mapping[str, str], noise: Mapping[str, Noise]
) -> Check:
    """Adds what follows from where, and how, the snapshot was recorded."""
    now, is_shipped = context.engine.provenance, context.file.is_shipped
    check = structs.replace(check, changes=changes(then, now))
    if is_shipped and then.get("device_type") != now.get("device_type"):
        return check.with_payload(shipped_from=then.get("device_type"))
    is_calibrated = any(one.sources for one in noise.values())
    return check.with_payload(
        is_other_device=is_calibrated and then.get("device") != now.get("device")
    )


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
    traced, is_recording = traces.traced, context.is_first_look
    if is_recording and traced.silent:
        return "partial", f"{len(traced.silent)} of its blocks, such as {traced.silent[0]}"
    if first_beyond(traces.blocks) and traces.waiver:
        return "waived", traces.waiver
    if is_recording:
        return ("error", traced.error) if traced.error else (None, None)
    could_have = probe.wants_trace and probe.can_trace and not context.file.is_shipped
    return "missing" if could_have and traces.then and not traces.stored else None, None


def _worst_prompts(
    prompts: Sequence[PromptDrift], accepted: Accepted | None, check: Check, probe: DriftProbe
) -> list[WorstPrompt]:
    """The prompts that drifted most, from the groups that failed or else from all.

    They are ranked by their decode gap if nothing else failed. Otherwise, they are ranked by their
    rise in KL where that is over a tenth, and then by their KL.
    """
    accepted_kl = {row.id: row.kl for row in accepted.prompts} if accepted else {}
    failed = {gate.group for gate in check.gates if gate.verdict == "fail"}
    if groups := [group for group in probe.workload.groups if group.name in failed]:
        prompts = [prompt for prompt in prompts if any(g.includes(prompt.id) for g in groups)]

    def rank(prompt: PromptDrift) -> tuple[float, float, bool]:
        rise = prompt.kl - accepted_kl.get(prompt.id, 0.0)
        first = rise if rise > 0.1 * prompt.kl else 0.0
        if check.failed_gates == {"decode_gap"}:
            first = token_mean([prompt.decode_gaps]) or 0.0
        return -first, -prompt.kl, prompt.first_divergence is None

    gists = {prompt.id: prompt.gist for prompt in probe.workload.prompts}
    return [
        _as_text(prompt, gists[prompt.id], accepted_kl.get(prompt.id), probe.engine.tokenizer)
        for prompt in sorted(prompts, key=rank)[:_WORST_PROMPTS]
    ]


def _as_text(
    drift: PromptDrift, gist: str, accepted_kl: float | None, tokenizer: Tokenizer
) -> WorstPrompt:
    def token_at_divergence(tokens: Sequence[int]) -> str | None:
        at = drift.first_divergence
        if at is None or at >= len(tokens):
            return None
        return tokenizer.decode([tokens[at]], special=True)

    pieces = tokenizer.pieces(drift.reference.tokens)
    return WorstPrompt(
        id=drift.id,
        tags=list(drift.tags),
        prompt=gist if len(gist) <= _GIST_CHARACTERS else f"...{gist[-_GIST_CHARACTERS:]}",
        kl=drift.kl if drift.positions else None,
        accepted_kl=accepted_kl,
        decode_gap=token_mean([drift.decode_gaps]),
        reference_text=drift.reference.text,
        text=drift.answer.text if drift.is_decoded else "",
        first_divergence=drift.first_divergence,
        reference_token=token_at_divergence(drift.reference.tokens),
        token=token_at_divergence(drift.answer.tokens),
        positions=list(zip(pieces, drift.forced.kl.round(4).tolist(), strict=False)),
    )
