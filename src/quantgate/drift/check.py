"""The steps that all drift checks share, and those of a reference's own check."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from msgspec import structs

from quantgate.checkpoints.served_files import Difference
from quantgate.core.payloads import Behaviour
from quantgate.core.results import Check, Problem
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.drift import gates, soundness
from quantgate.drift.accepted import Accepted
from quantgate.drift.behaviour import behaviour_gates, passing, with_losses
from quantgate.drift.describe import described
from quantgate.drift.limits import Baseline
from quantgate.drift.measure import Measurement, measure
from quantgate.drift.noise import Noise
from quantgate.drift.probe import DriftProbe
from quantgate.drift.reference import Reference
from quantgate.drift.trace import TracePair
from quantgate.drift.workload import Workload
from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.steps import Comparison, Context, Steps, not_passing, snapshot_remedy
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


class DriftSteps(Steps[DriftSnapshots, Measurement]):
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
        own = self._own(snapshots)
        accepted = own.behaviours if own and not self.context.starts_over else ()
        return with_losses(self._probe.behaviours, accepted)

    def _own(self, snapshots: DriftSnapshots) -> Reference | Accepted | None:
        """The build's own snapshot, even if the run is to replace it."""
        if self.variant.is_reference:
            return snapshots.reference
        return snapshots.replaced or snapshots.accepted

    @property
    def _files_to_accept(self) -> list[str]:
        return [one.key for one in self._probe.differences if not one.is_harmless]

    def _failing_files(self, snapshots: DriftSnapshots) -> list[Difference]:
        """The differences in the checkpoint's own files that matter, and are not accepted."""
        if self.context.update and self.context.options.accept_files:
            return []
        own, found = self._own(snapshots), self._probe.differences
        return [
            one
            for one in found
            if not one.is_harmless and one.key not in (own.files if own else ())
        ]

    def _files_gate(self, snapshots: DriftSnapshots) -> Comparison:
        count = len(self._failing_files(snapshots))
        gate = Gate("files", Estimate.exact(count), Limits.budget(0, "default"))
        return Comparison([gate] if count else [])

    def _with_files(self, check: Check, snapshots: DriftSnapshots) -> Check:
        failing = self._failing_files(snapshots)
        others = [one for one in self._probe.differences if one not in failing]
        return check.with_payload(failing_files=failing, passing_files=others)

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


class ReferenceDrift(DriftSteps):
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
        found = self._files_gate(baseline).joined(found)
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
        check = self._with_files(check, baseline).with_payload(
            behaviours=self._behaviours(baseline)
        )
        if check.failed_gates == {"files"}:
            return structs.replace(check, remedy="accept_files")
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
        files = self._files_to_accept
        is_same = (reference.provenance, reference.files) == (provenance, files)
        if not measurement.is_new_reference and is_same:
            return None
        passed, tensors = passing(self._probe.behaviours), self._tensors()
        added = replace(reference, tensors=tensors, behaviours=passed, files=files)
        return replace(added, provenance=provenance).text()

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
