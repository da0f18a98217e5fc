"""The steps of a drift check: which snapshots apply, what is measured and what is stored."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from msgspec import structs

from quantgate.checkpoints.served_files import Difference
from quantgate.core.payloads import Behaviour
from quantgate.core.results import REGRESSION_GATES, Check, Problem
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.drift import gates, soundness
from quantgate.drift.accepted import Accepted, read_setup, under_another_label
from quantgate.drift.behaviour import behaviour_gates, passing, with_losses
from quantgate.drift.describe import described, with_scale
from quantgate.drift.limits import Baseline
from quantgate.drift.measure import Measurement, measure
from quantgate.drift.metrics import is_whole
from quantgate.drift.noise import Noise, noise_by_group
from quantgate.drift.probe import DriftProbe
from quantgate.drift.reference import Reference
from quantgate.drift.trace import TracePair
from quantgate.drift.workload import Group, Workload
from quantgate.errors import InputError, Unsupported
from quantgate.files import shown
from quantgate.steps import Comparison, Context, Steps, failing, not_passing, snapshot_remedy
from quantgate.store.snapshots import NotComparable, Snapshots, changed_values, changes

DriftSnapshots = Snapshots[Reference, Accepted]


def read_reference(context: Context, probe: DriftProbe) -> Reference:
    """The reference snapshot, if this run is comparable with it."""
    engine, workload = context.engine, probe.workload
    path, reference = context.reference_file.read_reference(Reference.read)
    then, now = reference.fingerprint, workload.fingerprint(engine.tokenizer)
    differences = then.differences(now)
    if not differences:
        _refuse_useless(reference, shown(path), context)
        return reference
    differences += changes(reference.provenance, engine.provenance, "chat_template_kwargs")
    has_other_lengths = (then.sampling, [*then.prompts]) != (now.sampling, [*now.prompts])
    if has_other_lengths and workload.length_key:
        differences.append(
            f"the lengths follow this build's limit of {engine.info.max_length:,} tokens, so if "
            f"the reference has another, first set `{workload.length_key}` for this preset"
        )
    raise NotComparable(path, differences)


def _is_useless(reference: Reference, context: Context) -> bool:
    return reference.empty_answers > context.thresholds.empty_share * len(reference.answers)


def _refuse_useless(reference: Reference, where: str, context: Context) -> None:
    if _is_useless(reference, context):
        raise InputError(
            f"{reference.empty_answers} of {len(reference.answers)} answers of {where} are empty, "
            "so it cannot show drift. Check the prompts and the chat template, and then record it."
        )


class _DriftSteps(Steps[DriftSnapshots, Measurement]):
    """What the checks of a reference and of a quantized build share."""

    def __init__(self, context: Context, probe: DriftProbe) -> None:
        super().__init__(context)
        self._probe, self._groups = probe, probe.workload.groups
        self._plain = probe.plain_model(context.reference)

    def _measure(self, snapshots: DriftSnapshots, calibrate: bool) -> Measurement:
        """The drift from the reference, and the trace if there is one to compare or to store."""
        assert snapshots.reference
        found = self._probe.measure(snapshots.reference, calibrate)
        if calibrate or self.context.is_first_look or self._traces(found, snapshots).stored:
            return replace(found, traced=self._probe.trace(snapshots.reference, calibrate))
        return found

    def _compare(self, found: Measurement, baseline: Baseline) -> Comparison:
        compared = gates.compare(found.prompts, baseline, self.context.thresholds, self._groups)
        is_asked_for = self.context.update and self.variant.trace and self._probe.can_trace
        if not (is_asked_for and found.traced.error):
            return compared
        message = f"the layer trace that was asked for cannot be taken: {found.traced.error}"
        return compared.joined(Comparison([], Problem("input", message)))

    def _behaviours(self, snapshots: DriftSnapshots) -> list[Behaviour]:
        """Those of a server. One that its own snapshot has, and that is gone, has failed."""
        own = (
            snapshots.reference
            if self.variant.is_reference
            else snapshots.replaced or snapshots.accepted
        )
        is_waived = self.context.update and self.context.options.accept_regression
        return with_losses(self._probe.behaviours, own.behaviours if own and not is_waived else ())

    def _traces(self, found: Measurement, snapshots: DriftSnapshots) -> TracePair:
        """This run's trace and that of the build's own snapshot, unless the run replaces it."""
        own: Reference | Accepted | None = None
        if self.variant.is_reference and not found.is_new_reference:
            own = snapshots.reference
        elif not self.context.update:
            own = snapshots.accepted
        then = own.provenance if own else {}
        stored = own.trace if own and not self._is_shipped_from_other_device(then) else None
        now, thresholds = self.engine.provenance, self.context.thresholds
        return TracePair(found.traced, now, stored, then, thresholds)

    def _is_shipped_from_other_device(self, recorded: Mapping[str, str]) -> bool:
        """A shipped snapshot from another type of device is too different to be a baseline."""
        is_other = recorded.get("device_type") != self.engine.info.device_type
        return is_other and self.context.file.is_shipped

    def _control_gaps(self, noise: Mapping[str, Noise]) -> dict[str, float | None]:
        """The decode gaps to expect while recording: those of each group's control."""
        return {g.name: noise[g.control].decode_gap for g in self._groups if g.control}

    def _tensors(self) -> dict[str, str]:
        """The fingerprints to store. There are none for a file that only the engine can read."""
        found = self.engine.fingerprints()
        return {} if isinstance(found, InputError) else found


class ReferenceDrift(_DriftSteps):
    """The reference variant is compared with its own snapshot, or records it."""

    def load(self) -> DriftSnapshots:
        if self.context.update:
            stored = self.context.file.read_before_update(Reference.read)
        else:
            stored = read_reference(self.context, self._probe)
        return Snapshots(stored, provenance=stored.provenance if stored else {})

    def measure(self, baseline: DriftSnapshots) -> Measurement:
        stored = baseline.reference
        if stored is None or (self.context.update and not self._is_compared_first(stored)):
            return self._record()
        return self._measure(baseline, calibrate=False)

    def compare(self, measurement: Measurement, baseline: DriftSnapshots) -> Comparison:
        found = self._compare(measurement, self._baseline(measurement, baseline.reference))
        if measurement.is_new_reference:
            ladder, thresholds = measurement.reference.ladder, self.context.thresholds
            found = found.joined(Comparison(soundness.trusted_reference(ladder, thresholds)))
        if measurement.is_new_reference and baseline.reference:
            found = found.joined(self._on_shared_prompts(baseline.reference))
        found = found.joined(Comparison(behaviour_gates(self._behaviours(baseline))))
        return found.joined(self._traces(measurement, baseline).compare())

    def measure_more(
        self, check: Check, measurement: Measurement, baseline: DriftSnapshots
    ) -> Measurement | None:
        """An update records the reference anew, unless it may be kept or the build is worse."""
        if not self.context.update or measurement.is_new_reference:
            return None
        if check.has_regressed and not self.context.options.accept_regression:
            return None
        is_kept = check.verdict == "pass" and self._may_keep(measurement.reference)
        return None if is_kept else self._record()

    def describe(self, check: Check, measurement: Measurement, baseline: DriftSnapshots) -> Check:
        stored, new = baseline.reference, measurement.reference
        traces, gated = self._traces(measurement, baseline), self._baseline(measurement, stored)
        check = described(check, self.context, self._probe, measurement.prompts, traces, gated)
        check = check.with_payload(behaviours=self._behaviours(baseline))
        if not measurement.is_new_reference:
            return structs.replace(check, remedy=snapshot_remedy(check, set()))
        check = check.with_payload(ladder_error=new.ladder.error if new.ladder else None)
        if stored and stored.hash != new.hash:
            check = check.with_payload(replaced=stored.fingerprint.differences(new.fingerprint))
        remedy = "restore_logprobs" if check.cause == "lost_logprobs" else None
        if stored and "kl_budget" in check.failed_gates:
            return structs.replace(check, remedy="record_all")
        return structs.replace(check, remedy=remedy)

    def snapshot(self, measurement: Measurement, baseline: DriftSnapshots) -> Iterable[str] | None:
        reference, provenance = measurement.reference, self.engine.provenance
        # One that is kept may hold a secret that is now known, and hidden.
        if not measurement.is_new_reference and reference.provenance == provenance:
            return None
        passed, tensors = passing(self._probe.behaviours), self._tensors()
        return replace(reference, provenance=provenance, tensors=tensors, behaviours=passed).text()

    def _baseline(self, measurement: Measurement, stored: Reference | None) -> Baseline:
        noise = measurement.reference.noise
        gaps = {group: one.decode_gap for group, one in noise.items()}
        if measurement.is_new_reference:
            gaps = self._control_gaps(noise)
        return Baseline(
            is_reference=True,
            coverage=stored.coverage if stored else None,
            noise=noise,
            reference_noise=noise,
            decode_gaps=gaps,
        )

    def _on_shared_prompts(self, stored: Reference) -> Comparison:
        """Whether the build is worse than a reference of another workload, which it replaces."""
        context, workload = self.context, self._probe.workload
        then, now = stored.fingerprint, workload.fingerprint(self.engine.tokenizer)
        if then == now or context.options.accept_regression or _is_useless(stored, context):
            return Comparison([])
        shared = [p for p in workload.prompts if then.prompts.get(p.id) == now.prompts[p.id]]
        if not (shared and then.tokenizer == now.tokenizer):
            return Comparison([], context.nothing_in_common("prompts"))
        if not stored.has_logprobs or self.engine.info.logprobs == "none":
            return Comparison([])
        part = replace(stored, answers={p.id: stored.answers[p.id] for p in shared})
        found = measure(self.engine, Workload(shared, workload.sampling, None, is_quick=True), part)
        noise = max(stored.noise.values(), key=lambda one: one.kl, default=Noise())
        baseline = Baseline(is_reference=True, reference_noise={"": noise})
        return Comparison(
            not_passing(gates.compare(found.prompts, baseline, context.thresholds).gates)
        )

    def _is_compared_first(self, stored: Reference) -> bool:
        """Whether an update judges the build against the stored reference before it records."""
        is_same_work = stored.fingerprint == self._probe.workload.fingerprint(self.engine.tokenizer)
        if not is_same_work or _is_useless(stored, self.context):
            return False
        return self._may_keep(stored) or not self.context.options.accept_regression

    def _may_keep(self, stored: Reference) -> bool:
        """An update keeps a complete snapshot that still passes on the same setup.

        Recording mere noise would void every snapshot that was accepted against it.
        """
        lacks_trace = self._probe.wants_trace and self._probe.can_trace and not stored.trace
        lacks_tails = self._probe.workload.can_see_tail(self.engine) and not stored.has_tails
        has_changed = changed_values(stored.provenance, self.engine.provenance)
        lacks_ladder = self._plain.is_wanted and stored.has_logprobs and not stored.ladder
        lacks_a_part = lacks_trace or lacks_tails or lacks_ladder or not stored.noise
        return not (lacks_a_part or has_changed)

    def _record(self) -> Measurement:
        recorded = self._probe.record()
        _refuse_useless(recorded.reference, "the reference", self.context)
        traced = self._probe.trace(recorded.reference, calibrate=True)
        reference = replace(
            recorded.reference, trace=traced.stored(), ladder=self._plain.ladder(recorded.reference)
        )
        return replace(recorded, reference=reference, traced=traced)


class VariantDrift(_DriftSteps):
    """A quantized variant is compared with the reference, and with its own accepted drift."""

    def load(self) -> DriftSnapshots:
        context, reference = self.context, read_reference(self.context, self._probe)
        if context.options.is_standalone:
            return Snapshots(reference)
        context.require_weights_of(reference)
        read = partial(Accepted.read, against=reference)
        found = context.file.read_accepted(reference, read, context.update)
        if context.update or context.file.existing:
            return found
        earlier = under_another_label(context.store, self.variant, context.workload)
        if earlier is None:
            return found
        message = (
            f"{self.variant.name} was accepted as {earlier.name.partition('+')[0]}, and is now "
            f"{self.variant.quantization}, which has its own budget and no accepted snapshot."
        )
        provenance = read_setup(earlier, is_reference=False).provenance
        return replace(found, problem=Problem("not_accepted", message), provenance=provenance)

    def measure(self, baseline: DriftSnapshots) -> Measurement:
        found = self._measure(baseline, calibrate=self.context.update)
        if self.context.is_first_look:
            return self._with_peer(found)
        return found.like(baseline.accepted)

    def _with_peer(self, found: Measurement) -> Measurement:
        ladder, loaded = found.reference.ladder, self.engine.info.format
        is_dense = loaded and not (loaded.quantized or loaded.kv_cache)
        has_kl = all(prompt.positions for prompt in found.prompts)
        if is_dense or not has_kl or self.context.thresholds.source("kl") == "user":
            return found
        if not self._plain.is_wanted:
            why = "`ladder` is false, the workload is a preset, or the model has no `model_type`"
            return replace(found, peer_error=why if self.context.options.is_standalone else None)
        if not ladder or ladder.error:
            cause = ladder.error if ladder else "its reference was recorded without a ladder"
            return replace(found, peer_error=cause)
        try:
            peer = self._plain.peer(found.reference, bool(found.traced.values))
        except Unsupported as error:
            return replace(found, peer_error=error.headline)
        return replace(found, peer=peer, weight_errors=self._plain.weight_errors())

    def compare(self, measurement: Measurement, baseline: DriftSnapshots) -> Comparison:
        gated = self._baseline(measurement, baseline, self.context.update)
        traces = self._traces(measurement, baseline).compare()
        if _has_improved(measurement, gated):  # Its blocks are expected to have moved.
            traces = Comparison([], traces.problem)
        count = len(self._failing_files(measurement, baseline))
        files = Gate("files", Estimate.exact(count), Limits.budget(0, "default"))
        found = Comparison([files] if count else []).joined(self._compare(measurement, gated))
        if self.context.is_first_look:
            sound = soundness.build_gates(measurement, self.context.thresholds)
            found = found.joined(Comparison(sound))
        found = found.joined(Comparison(behaviour_gates(self._behaviours(baseline))))
        found = found.joined(traces).joined(Comparison([], baseline.problem))
        return found.joined(self._regressions(measurement, baseline.replaced))

    def _regressions(self, found: Measurement, replaced: Accepted | None) -> Comparison:
        """On an update, the gates on which the build may be worse than the snapshot to be replaced.

        That may be from another reference, so only the KL of the prompts that both have counts.
        """
        if replaced is None or replaced.kl is None or self.context.options.accept_regression:
            return Comparison([])
        rows = {row.id: row for row in replaced.prompts}
        prompts = [prompt for prompt in found.like(replaced).prompts if prompt.id in rows]
        if not prompts:
            return Comparison([], self.context.nothing_in_common("prompts"))
        shared = [structs.replace(rows[p.id], logprobs=p.own_logprobs.tolist()) for p in prompts]
        before = Snapshots(found.reference, structs.replace(replaced, prompts=shared))
        groups = self._groups if len(prompts) == len(found.prompts) else [Group()]
        baseline, thresholds = self._baseline(found, before, update=False), self.context.thresholds
        if baseline.accepted is None:  # It is a shipped one, from another type of device.
            return Comparison([])
        compared = gates.compare(prompts, baseline, thresholds, groups).gates
        return Comparison([one for one in not_passing(compared) if one.name in REGRESSION_GATES])

    def describe(self, check: Check, measurement: Measurement, baseline: DriftSnapshots) -> Check:
        context, prompts = self.context, measurement.prompts
        gated = self._baseline(measurement, baseline, context.update)
        traces = self._traces(measurement, baseline)
        check = described(check, context, self._probe, prompts, traces, gated, baseline.accepted)
        files = self._failing_files(measurement, baseline)
        check = check.with_payload(
            behaviours=self._behaviours(baseline),
            failing_files=files,
            passing_files=[one for one in measurement.differences if one not in files],
            has_improved=_has_improved(measurement, gated),
        )
        on_update = self._compare(measurement, self._baseline(measurement, baseline, update=True))
        refused = {gate.name for gate in failing(on_update.gates)}
        refused |= check.failed_gates & {
            "files",
            "block_error",
            "weight_error",
            "degenerate_answers",
        }
        check = with_scale(check, measurement, gated, context.thresholds)
        return structs.replace(check, remedy=snapshot_remedy(check, refused))

    def snapshot(self, measurement: Measurement, baseline: DriftSnapshots) -> Iterable[str]:
        files = [one.key for one in measurement.differences if not one.is_harmless]
        reference, provenance = measurement.reference.hash, self.engine.provenance
        accepted = Accepted.of(reference, provenance, measurement.prompts, self._groups, files)
        accepted = structs.replace(accepted, behaviours=passing(self._probe.behaviours))
        trace = measurement.traced.stored()
        plain_kl, tensors = _plain_kl(measurement, None), self._tensors()
        return structs.replace(accepted, plain_kl=plain_kl, trace=trace, tensors=tensors).text()

    def _baseline(self, found: Measurement, snapshots: DriftSnapshots, update: bool) -> Baseline:
        info, scheme, accepted = self.engine.info, self.variant.scheme, snapshots.accepted
        has_dense_cache = "8" not in info.settings.get("kv_cache_dtype", "auto")
        is_weight_only = scheme.weight_only and (not info.format or info.format.is_weight_only)
        earlier = snapshots.replaced or accepted
        baseline = Baseline(
            coverage=earlier.coverage if earlier else None,
            reference_noise=found.reference.noise,
            is_weight_only=is_weight_only and has_dense_cache,
            plain_kl=_plain_kl(found, None if self.context.update else accepted),
            ladder=found.reference.ladder,
            is_other_engine=bool(self.variant.reference_engine),
            is_dense=bool(scheme.dtype),
            is_unverified=info.quantization is None and not scheme.dtype,
        )
        if update:
            noise = noise_by_group(found.prompts, self._groups)
            return replace(
                baseline, is_recording=True, noise=noise, decode_gaps=self._control_gaps(noise)
            )
        if accepted is None or self._is_shipped_from_other_device(accepted.provenance):
            return baseline
        is_same_device = accepted.provenance.get("device") == self.engine.provenance.get("device")
        baseline = replace(baseline, accepted=accepted, is_same_device=is_same_device)
        return replace(baseline, noise=accepted.noise, decode_gaps=accepted.decode_gaps)

    def _failing_files(self, found: Measurement, snapshots: DriftSnapshots) -> list[Difference]:
        """The differences in the checkpoint's own files that matter, and are not accepted."""
        if self.context.update and self.context.options.accept_files:
            return []
        earlier = snapshots.replaced or snapshots.accepted
        accepted = earlier.files if earlier else []
        return [one for one in found.differences if not one.is_harmless and one.key not in accepted]


def _plain_kl(found: Measurement, accepted: Accepted | None) -> float | None:
    """The KL of the peer that has just been measured, or else of the one that was accepted."""
    if found.peer:
        return found.peer.kl.of_kind(is_whole(found.prompts))
    return accepted.plain_kl if accepted else None


def _has_improved(found: Measurement, baseline: Baseline) -> bool:
    """Whether KL has fallen, and not because there are fewer logprobs."""
    if baseline.accepted is None or gates.lost_coverage(found.prompts, baseline):
        return False
    return gates.has_improved(found.prompts, baseline.accepted)
