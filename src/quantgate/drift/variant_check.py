"""The steps of a quantized build's drift check, against its reference and its own snapshot."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from msgspec import structs

from quantgate.core.results import REGRESSION_GATES, Check, Problem
from quantgate.drift import gates, soundness
from quantgate.drift.accepted import Accepted, read_setup, under_another_label
from quantgate.drift.behaviour import behaviour_gates, passing
from quantgate.drift.check import DriftSnapshots, DriftSteps, read_reference
from quantgate.drift.describe import described, with_scale
from quantgate.drift.limits import Baseline
from quantgate.drift.measure import Measurement
from quantgate.drift.metrics import is_whole
from quantgate.drift.noise import noise_by_group
from quantgate.drift.workload import Group
from quantgate.errors import Unsupported
from quantgate.steps import Comparison, failing, not_passing, snapshot_remedy
from quantgate.store.snapshots import Snapshots


class VariantDrift(DriftSteps):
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
        found = self._files_gate(baseline).joined(self._compare(measurement, gated))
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
        check = self._with_files(check, baseline).with_payload(
            behaviours=self._behaviours(baseline),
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
        files = self._files_to_accept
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
