"""The steps of a drift check: which snapshots apply, what is measured and what is stored."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from msgspec import structs

from quantgate.checkpoints.served_files import Difference, compare_files
from quantgate.config.variant import Variant
from quantgate.data.stored import Damaged, damaged
from quantgate.drift.gates import excused_by_recipe, files_gates, has_improved, own_logprob_shift
from quantgate.drift.limits import Baseline
from quantgate.drift.measure import record_reference, score_reference
from quantgate.drift.noise import CALIBRATING_CHANGES, Noise
from quantgate.drift.snapshot import Accepted, Reference, read_setup, under_another_label
from quantgate.drift.steps import DriftSteps
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.provenance import LATER_SECTIONS
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.store.snapshots import NotAccepted, changed_values
from quantgate.verdicts.check import ACCEPTABLE, Check, GateResult, Remedy, overall


def with_harmless_changes(variant: Variant) -> tuple[str, Variant] | None:
    """The build as it is loaded to measure its noise, and a name for what differs."""
    declared, args = engine_spec(variant.engine).harmless_changes, {**variant.args}
    names: list[str] = []
    for name in CALIBRATING_CHANGES:
        if name in declared and (changed := {**args, **declared[name](args)}) != args:
            args, names = changed, [*names, name]
    return ("+".join(names), replace(variant, args=args)) if names else None


class ReferenceDrift(DriftSteps):
    """The reference variant is compared with its own snapshot, or records it."""

    _stored: Reference | None = None
    _is_new = False

    def read_baseline(self) -> None:
        if self.context.update:
            self._stored = self._file.read_before_update(Reference.read)
        else:
            self._stored = self._read_reference()
        if self._stored:
            self.baseline_provenance = self._stored.provenance
            self._compare_traces(self._stored.trace)

    def measure(self) -> None:
        stored = self._stored
        if stored and not self.context.update:
            self._measure(stored, calibrate=False)
            self._tracing.take(self._workload, stored, calibrate=False)
        elif stored and self._may_keep(stored):
            self._measure(stored, calibrate=not stored.noise)
            self._tracing.take(self._workload, stored, calibrate=not stored.trace)
            noise, trace = stored.noise or self._measured_noise(), stored.trace
            kept = replace(stored, noise=noise, trace=trace or self._tracing.traced.stored())
            self._measurement = replace(self._measurement, reference=kept)
        else:
            self._record()

    def judge(self) -> list[GateResult]:
        noise = self._measurement.reference.noise
        gaps = {name: one.decode_gap for name, one in noise.items()}
        gates = self._judge(
            Baseline(
                is_reference=True,
                evidence=self._stored.evidence if self._stored else None,
                noise=noise,
                reference_noise=noise,
                decode_gaps=self._control_gaps(noise) if self._is_changed else gaps,
            )
        )
        return [*gates, *self._tracing.gates()]

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        is_outdated = overall(gate for gate in gates if gate.name != "noise") != "pass"
        needs_recording = self.context.update and is_outdated and not self._is_new
        if needs_recording:
            self._record()
        return needs_recording

    def store(self) -> None:
        reference, stored, engine = self._measurement.reference, self._stored, self.engine
        new = replace(reference, provenance=engine.provenance, tensors=self._tensors())
        # A snapshot that is kept may hold a secret that an earlier release did not hide.
        has_more = not stored or any(
            getattr(new, key) != getattr(stored, key) for key in ("provenance", "trace", "tensors")
        )
        if self._is_changed or has_more:
            self.context.store.write_snapshot(self._file, new.text())

    def describe(self, check: Check) -> None:
        super().describe(check)
        stored, new = self._stored, self._measurement.reference
        self._describe_noise(check, new.noise, new.provenance)
        if not self._is_new:
            self._describe_changes(check, new.provenance)
            check.details["remedy"] = None if "snapshot" in check.details else "record_all"
        elif stored and stored.hash != new.hash and check.verdict in ACCEPTABLE:
            check.details["replaced"] = stored.fingerprint.differences(new.fingerprint)

    @property
    def _is_changed(self) -> bool:
        """Whether the reference is new, or has had its noise measured for the first time."""
        return self._is_new or (self.context.update and not (self._stored and self._stored.noise))

    def _may_keep(self, stored: Reference) -> bool:
        """An update keeps a snapshot that still passes on the same setup.

        Recording mere noise would void every snapshot that was accepted against it.
        """
        changed = changed_values(stored.provenance, self.engine.provenance)
        return (
            stored.fingerprint == self._workload.fingerprint(self.engine.tokenizer)
            and all(key.partition(".")[0] in LATER_SECTIONS for key in changed)
            and not self._is_useless(stored)
        )

    def _record(self) -> None:
        provenance = self.engine.provenance
        with self._running() as engine:
            recorded = record_reference(engine, self._workload, provenance)
        self._refuse_useless(recorded.reference, "the reference")
        self._is_new = True
        self._tracing.compare_with(None, {})
        self._tracing.take(self._workload, recorded.reference, calibrate=True)
        traced = replace(recorded.reference, trace=self._tracing.traced.stored())
        self._measurement = replace(recorded, reference=traced)
        self.context.cache[(self.context.workload, recorded.reference.hash), True] = (
            recorded.prompts
        )


class VariantDrift(DriftSteps):
    """A quantized variant is compared with the reference, and with its own accepted drift."""

    _reference: Reference
    _accepted: Accepted | None = None
    # The snapshot that an update would replace, even if it was accepted against another reference.
    _replaced: Accepted | None = None
    # Why there is no accepted snapshot. The budget is judged all the same.
    _problem: InputError | None = None
    # How the checkpoint's own files differ from the model's.
    _differences: Sequence[Difference] = ()

    def measure_harmless_change(self, name: str) -> None:
        """Score the reference's answers on this changed load, for the recording that follows.

        What was scored before an error is kept: other kernels may run out of memory on the
        longest prompts alone.
        """
        reference = self._read_reference()
        scored: dict[str, Logprobs] = {}
        self.context.cache[(self.context.workload, reference.hash), "other loads"] = {name: scored}
        scored.update(score_reference(self.engine, self._workload, reference))
        self._tracing.take_as_noise(self._workload, reference)

    def read_baseline(self) -> None:
        if self.context.update:
            self._replaced = self._file.read_before_update(Accepted.read)
        self._reference = self._read_reference()
        try:
            self._accepted = self._read_accepted()
        except InputError as error:
            self._problem = None if self.context.update else error
        self._keep_earlier_budget()
        if self._accepted:
            self.baseline_provenance = self._accepted.provenance
        if self._accepted and not self.context.update:
            self._compare_traces(self._accepted.trace)

    def measure(self) -> None:
        if self.variant.checkpoint and (weights := self.engine.weights):
            prompts = self._workload.prompts
            self._differences = compare_files(self.engine.tokenizer, weights, prompts)
        self._measure(self._reference, calibrate=self.context.update)
        self._tracing.take(self._workload, self._reference, calibrate=self.context.update)

    def judge(self) -> list[GateResult]:
        gates = files_gates(self._differences, self._accepted_files())
        gates += self._judge(self._baseline(self.context.update))
        gates += [] if self._has_improved() else self._tracing.gates()
        if self._may_follow_old_recipe:
            gates = [*map(excused_by_recipe, gates)]
        return [*gates, GateResult.of_error(self._problem)] if self._problem else gates

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        return False

    def store(self) -> None:
        prompts, groups = self._measurement.prompts, self._workload.groups
        files = (one.key for one in self._differences if not one.is_harmless)
        accepted = Accepted.of(self._reference.hash, self.engine.provenance, prompts, groups, files)
        trace, tensors = self._tracing.traced.stored(), self._tensors()
        accepted = structs.replace(accepted, trace=trace, tensors=tensors)
        self.context.store.write_snapshot(self._file, accepted.text())

    def describe(self, check: Check) -> None:
        super().describe(check)
        check.details["remedy"] = self._remedy()
        accepted_files = self._accepted_files()
        if passed := [d for d in self._differences if d.is_harmless or d.key in accepted_files]:
            check.details["files"] = [{**asdict(d), "harmless": d.is_harmless} for d in passed]
            check.details["files_unjudged"] = self._predates_files and not self.context.update
        if self._accepted:
            check.metrics["accepted_kl"] = self._accepted.kl
        if self.context.update:
            noise = self._measured_noise()
            self._describe_noise(check, noise, self.engine.provenance)
            check.details["wide_decode_gap"] = self._unexplained_gap(noise)
            if error := self.context.cache.get((self.context.workload, "calibration error")):
                check.details["calibration_error"] = error
        elif self._accepted:
            self._describe_changes(check, self._accepted.provenance)
            self._describe_noise(check, self._accepted.noise, self._accepted.provenance)
        prompts, accepted = self._measurement.prompts, self._baseline(self.context.update).accepted
        if accepted and accepted.kl is not None and self._measurement.has_logprobs:
            check.metrics["own_logprob_shift"] = own_logprob_shift(prompts, accepted).value
            check.details["improved"] = check.verdict in ACCEPTABLE and self._has_improved()

    def _has_improved(self) -> bool:
        accepted, measurement = self._baseline(self.context.update).accepted, self._measurement
        if not (accepted and accepted.kl is not None and measurement.has_logprobs):
            return False
        return has_improved(measurement.prompts, accepted)

    @property
    def _predates_files(self) -> bool:
        """Whether a checkpoint was accepted by a release that did not compare its files."""
        old = self._accepted
        return old is not None and old.files is None and "checkpoint" in old.provenance

    @property
    def _may_follow_old_recipe(self) -> bool:
        """Whether it was accepted by a release that quantized routers which are now left dense."""
        old, found = self._accepted, self.engine.info.format
        if old is None or old.files is not None or self.variant.checkpoint or not found:
            return False
        return found.method != "gguf" and 0 < len(found.quantized) < len(found.schemes)

    def _accepted_files(self, update: bool | None = None) -> list[str]:
        update = self.context.update if update is None else update
        if self.context.accepts_files if update else self._predates_files:
            return [one.key for one in self._differences]
        snapshot = self._accepted or self._replaced
        return (snapshot and snapshot.files) or []

    def _keep_earlier_budget(self) -> None:
        """Drift that was accepted under the default budget of its label stays within budget."""
        limits, by_label = self.context.thresholds, self.variant.budget.kl
        if self._accepted and self._accepted.files is None and by_label > limits.kl:
            self.context = replace(self.context, thresholds=replace(limits, kl=by_label))

    def _baseline(self, update: bool) -> Baseline:
        info, scheme, accepted = self.engine.info, self.variant.scheme, self._accepted
        is_weight_only = "8" not in info.settings.get("kv_cache_dtype", "auto") and (
            not info.format or info.format.is_weight_only
        )
        snapshot = self._replaced if self.context.update else accepted
        baseline = Baseline(
            evidence=snapshot.evidence(self._reference) if snapshot else None,
            reference_noise=self._reference.noise,
            is_weight_only=scheme.weight_only and is_weight_only,
            is_unverified=info.quantization is None and not scheme.dtype,
        )
        if update:
            noise = self._measured_noise()
            gaps = self._control_gaps(noise)
            return replace(baseline, replaced=accepted, noise=noise, decode_gaps=gaps)
        if accepted is None or self._is_from_other_device(accepted.provenance):
            return baseline
        return replace(
            baseline,
            accepted=accepted,
            noise=accepted.noise,
            is_same_device=self._is_same_device(accepted.provenance),
            decode_gaps=accepted.decode_gaps,
        )

    def _unexplained_gap(self, noise: Mapping[str, Noise]) -> float | None:
        """The widest decode gap that is far more than harmless changes move the build by."""
        limits = self.context.thresholds
        gaps = [
            one.decode_gap
            for one in noise.values()
            if (one.decode_gap or 0.0) > max(limits.first_decode_gap, limits.kl_over_noise * one.kl)
        ]
        return max(filter(None, gaps), default=None)

    def _remedy(self) -> Remedy | None:
        """Depends on whether an update would accept this measurement."""
        gates = self._judge(self._baseline(update=True))
        if overall(gates) == "fail":
            failed = {gate.name for gate in gates if gate.verdict == "fail"}
            return "raise_decode_gap" if failed == {"decode_gap"} else "raise_budget"
        if overall(gates) not in ACCEPTABLE:
            return None
        if files_gates(self._differences, self._accepted_files(update=True)):
            return "accept_files"
        return "accept" if isinstance(self._problem, NotAccepted | None) else None

    def _accepted_kl(self) -> dict[str, float]:
        return {row.id: row.kl for row in self._accepted.prompts} if self._accepted else {}

    def _read_accepted(self) -> Accepted:
        path, own = self._file.existing, shown(self._file.own)
        try:
            accepted = Accepted.read(path) if path else None
            if path and accepted and accepted.reference == self._reference.hash:
                if not accepted.covers(self._reference):
                    raise damaged(path, "it does not cover the reference's tokens")
                return accepted
        except Damaged as error:
            raise NotAccepted(f"{error} Restore it from git, or accept the drift again.") from None
        variant, context = self.variant, self.context
        if not path and (earlier := under_another_label(context.store, variant, context.workload)):
            self.baseline_provenance = read_setup(earlier, is_reference=False).provenance
            raise NotAccepted(
                f"{variant.name} was accepted as {earlier.name.partition('+')[0]}, and is now "
                f"{variant.quantization}, which has its own budget and no accepted snapshot."
            )
        if path != self._file.own:
            raise NotAccepted(f"no accepted snapshot at {own}.")
        raise NotAccepted(
            f"{own} was accepted against another reference: "
            f"{self._reference_file.own.name} has been recorded again since."
        )
