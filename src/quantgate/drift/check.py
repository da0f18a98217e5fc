"""The steps of a drift check: which snapshots apply, what is measured and what is stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace

from msgspec import to_builtins

from quantgate.config.variant import Variant
from quantgate.data.prompts import VerbatimPrompt
from quantgate.data.stored import Damaged, damaged
from quantgate.drift.gates import has_improved, judge, own_logprob_shift
from quantgate.drift.limits import Baseline
from quantgate.drift.measure import Measurement, measure, record_reference, score_reference
from quantgate.drift.metrics import drift_metrics, kl_by_tag
from quantgate.drift.noise import CALIBRATING_CHANGES, Noise, noise_by_group
from quantgate.drift.snapshot import Accepted, Reference
from quantgate.drift.workload import Workload
from quantgate.drift.worst import worst_prompts
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.store.snapshots import NotAccepted, NotComparable, changes
from quantgate.verdicts.check import ACCEPTABLE, Check, GateResult, Remedy, overall
from quantgate.verdicts.steps import Context, Steps


def with_harmless_changes(variant: Variant) -> tuple[str, Variant] | None:
    """The build as it is loaded to measure its noise, and a name for what differs."""
    declared, args = engine_spec(variant.engine).harmless_changes, {**variant.args}
    names: list[str] = []
    for name in CALIBRATING_CHANGES:
        if name in declared and (changed := {**args, **declared[name](args)}) != args:
            args, names = changed, [*names, name]
    return ("+".join(names), replace(variant, args=args)) if names else None


class _DriftSteps(Steps):
    """What the checks of a reference and of a quantized variant share."""

    _measurement: Measurement

    def __init__(
        self,
        context: Context,
        workload: Workload,
        reload: Callable[[Variant], AbstractContextManager[Engine]],
    ) -> None:
        super().__init__(context)
        self._workload, self._reload = workload, reload
        store, variant = context.store, self.variant
        self._file = store.snapshot(variant, context.workload, variant.build)
        self._reference_file = store.snapshot(variant, context.workload, variant.reference)

    def describe(self, check: Check) -> None:
        prompts, workload = self._measurement.prompts, self._workload
        check.metrics |= {**drift_metrics(prompts), "own_logprob_shift": None}
        check.details["kl_by_tag"] = kl_by_tag(prompts)
        if sample := workload.sample:
            check.details |= {
                "prompts_listed": sample.rows - sum(sample.left_out.values()),
                "more_listed": sample.has_more,
                "left_out": dict(sample.left_out),
            }
        if isinstance(workload.prompts[0], VerbatimPrompt):
            check.details["verbatim"] = True
        if bands := [group for group in workload.groups if group.stop]:
            by_band = {band.name: drift_metrics(band.select(prompts))["kl"] for band in bands}
            check.details["kl_by_tag"] = by_band
        if forgotten := self._forgotten_groups():
            check.details["forgotten"] = forgotten
        if any(gate.name == "evidence" for gate in check.gates):
            check.details["snapshot"] = shown(self._file.own)
        tokenizer = self.engine.tokenizer
        check.worst_prompts = worst_prompts(
            prompts, self._accepted_kl(), check.gates, workload, tokenizer
        )

    def _read_reference(self) -> Reference:
        path, reference = self._reference_file.read_reference(Reference.read)
        then, now = reference.fingerprint, self._workload.fingerprint(self.engine)
        if differences := then.differences(now):
            if self._was_recorded_verbatim(reference):
                self._workload = self._workload.verbatim()
                return self._read_reference()
            differences += [
                change
                for change in changes(reference.provenance, self.engine.provenance)
                if change.startswith("chat_template_kwargs")
            ]
            has_other_lengths = (then.sampling, [*then.prompts]) != (now.sampling, [*now.prompts])
            if has_other_lengths and (key := self._workload.length_key):
                differences.append(
                    f"the lengths follow this build's limit of {self.engine.info.max_length:,} "
                    f"tokens, so if the reference has another, first set `{key}` for this preset"
                )
            raise NotComparable(path, differences)
        self._refuse_useless(reference, shown(path))
        return reference

    def _was_recorded_verbatim(self, reference: Reference) -> bool:
        with suppress(InputError):  # The template may reject them in that form.
            verbatim = self._workload.verbatim().fingerprint(self.engine)
            return not reference.fingerprint.differences(verbatim)
        return False

    def _is_useless(self, reference: Reference) -> bool:
        share = self.context.thresholds.empty_share
        return reference.empty_answers > share * len(reference.answers)

    def _refuse_useless(self, reference: Reference, where: str) -> None:
        if self._is_useless(reference):
            raise InputError(
                f"{reference.empty_answers} of {len(reference.answers)} answers of {where} are "
                "empty, so it cannot show drift. Check the prompts and the chat template, and then "
                "record it."
            )

    def _measure(self, reference: Reference, calibrate: bool) -> None:
        cache, key = self.context.cache, (self.context.workload, reference.hash)
        if (key, True) not in cache and (key, calibrate) not in cache:
            other_loads = cache.pop((key, "other loads"), {}) if calibrate else None
            with self._running() as engine:
                found = measure(engine, self._workload, reference, other_loads)
            cache[key, calibrate] = found.prompts
        self._measurement = Measurement(reference, cache.get((key, True)) or cache[key, calibrate])

    @contextmanager
    def _running(self) -> Iterator[Engine]:
        """The engine, or for a workload that needs it, a fresh load of it as it is served."""
        variant, change = self.variant, engine_spec(self.variant.engine).serving_changes
        if not self._workload.is_served or change is None:
            yield self.engine
            return
        self.engine.unload()
        with self._reload(
            replace(variant, args={**variant.args, **change(variant.args)})
        ) as engine:
            yield engine

    def _judge(self, baseline: Baseline) -> list[GateResult]:
        prompts, groups = self._measurement.prompts, self._workload.groups
        return judge(prompts, baseline, self.context.thresholds, groups)

    def _measured_noise(self) -> dict[str, Noise]:
        return noise_by_group(self._measurement.prompts, self._workload.groups)

    def _control_gaps(self, noise: Mapping[str, Noise]) -> dict[str, float | None]:
        """The decode gaps to expect while recording: those of each group's control."""
        groups = self._workload.groups
        return {g.name: noise[g.control].decode_gap for g in groups if g.control}

    def _is_same_device(self, recorded: dict[str, str]) -> bool:
        return recorded.get("device") == self.engine.provenance.get("device")

    def _is_from_other_device(self, recorded: dict[str, str]) -> bool:
        """A shipped snapshot from another type of device is too different to be a baseline."""
        return recorded.get("device_type") != self.engine.info.device_type and self._file.is_shipped

    def _describe_changes(self, check: Check, recorded: dict[str, str]) -> None:
        check.changes = changes(recorded, self.engine.provenance)
        if self._is_from_other_device(recorded):
            check.details["shipped_from"] = recorded.get("device_type")

    def _describe_noise(
        self, check: Check, noise: Mapping[str, Noise], recorded: dict[str, str]
    ) -> None:
        check.details["noise"] = to_builtins(noise)
        if not noise and self._measurement.has_logprobs and not self._file.is_shipped:
            check.details["calibration"] = "missing"
        elif any(n.sources for n in noise.values()) and not self._is_same_device(recorded):
            check.details["calibration"] = "other_device"

    def _accepted_kl(self) -> dict[str, float]:
        return {}

    def _forgotten_groups(self) -> list[str]:
        """The groups in which most of the reference's own answers miss the start of the prompt."""
        needles, found = self._workload.needles, []
        for group in self._workload.groups if needles else ():
            prompts = group.select(self._measurement.prompts)
            if 2 * sum(needles[p.id] in p.reference.text for p in prompts) < len(prompts):
                found.append(group.name)
        return found


class ReferenceDrift(_DriftSteps):
    """The reference variant is compared with its own snapshot, or records it."""

    _stored: Reference | None = None
    _is_new = False

    def read_baseline(self) -> None:
        if self.context.update:
            self._stored = self._file.read_before_update(Reference.read)
        else:
            self._stored = self._read_reference()

    def measure(self) -> None:
        stored = self._stored
        if stored and not self.context.update:
            self._measure(stored, calibrate=False)
        elif stored and self._may_keep(stored):
            self._measure(stored, calibrate=not stored.noise)
            kept = replace(stored, noise=stored.noise or self._measured_noise())
            self._measurement = replace(self._measurement, reference=kept)
        else:
            self._record()

    def judge(self) -> list[GateResult]:
        noise = self._measurement.reference.noise
        gaps = {name: one.decode_gap for name, one in noise.items()}
        return self._judge(
            Baseline(
                is_reference=True,
                evidence=self._stored.evidence if self._stored else None,
                noise=noise,
                reference_noise=noise,
                decode_gaps=self._control_gaps(noise) if self._is_changed else gaps,
            )
        )

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        is_outdated = overall(gate for gate in gates if gate.name != "noise") != "pass"
        needs_recording = self.context.update and is_outdated and not self._is_new
        if needs_recording:
            self._record()
        return needs_recording

    def store(self) -> None:
        reference, provenance = self._measurement.reference, self.engine.provenance
        # A snapshot that is kept may hold a secret that an earlier release did not hide.
        if self._is_changed or reference.provenance != provenance:
            text = replace(reference, provenance=provenance).text()
            self.context.store.write_snapshot(self._file, text)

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
        return (
            stored.fingerprint == self._workload.fingerprint(self.engine)
            and not changes(stored.provenance, self.engine.provenance)
            and not self._is_useless(stored)
        )

    def _record(self) -> None:
        provenance = self.engine.provenance
        with self._running() as engine:
            recorded = record_reference(engine, self._workload, provenance)
        self._refuse_useless(recorded.reference, "the reference")
        self._measurement, self._is_new = recorded, True
        self.context.cache[(self.context.workload, recorded.reference.hash), True] = (
            recorded.prompts
        )


class VariantDrift(_DriftSteps):
    """A quantized variant is compared with the reference, and with its own accepted drift."""

    _reference: Reference
    _accepted: Accepted | None = None
    # The snapshot that an update would replace, even if it was accepted against another reference.
    _replaced: Accepted | None = None
    # Why there is no accepted snapshot. The budget is judged all the same.
    _problem: InputError | None = None

    def measure_harmless_change(self, name: str) -> None:
        """Score the reference's answers on this changed load, for the recording that follows.

        What was scored before an error is kept: other kernels may run out of memory on the
        longest prompts alone.
        """
        reference = self._read_reference()
        scored: dict[str, Logprobs] = {}
        self.context.cache[(self.context.workload, reference.hash), "other loads"] = {name: scored}
        scored.update(score_reference(self.engine, self._workload, reference))

    def read_baseline(self) -> None:
        if self.context.update:
            self._replaced = self._file.read_before_update(Accepted.read)
        self._reference = self._read_reference()
        try:
            self._accepted = self._read_accepted()
        except InputError as error:
            self._problem = None if self.context.update else error

    def measure(self) -> None:
        self._measure(self._reference, calibrate=self.context.update)

    def judge(self) -> list[GateResult]:
        gates = self._judge(self._baseline(self.context.update))
        return [*gates, GateResult.of_error(self._problem)] if self._problem else gates

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        return False

    def store(self) -> None:
        prompts, groups = self._measurement.prompts, self._workload.groups
        accepted = Accepted.of(self._reference.hash, self.engine.provenance, prompts, groups)
        self.context.store.write_snapshot(self._file, accepted.text())

    def describe(self, check: Check) -> None:
        super().describe(check)
        check.details["remedy"] = self._remedy()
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
            is_sound = check.verdict in ACCEPTABLE
            check.details["improved"] = is_sound and has_improved(prompts, accepted)

    def _baseline(self, update: bool) -> Baseline:
        info, scheme, accepted = self.engine.info, self.variant.scheme, self._accepted
        has_8_bit_cache = "8" in info.settings.get("kv_cache_dtype", "auto")
        snapshot = self._replaced if self.context.update else accepted
        baseline = Baseline(
            evidence=snapshot.evidence(self._reference) if snapshot else None,
            reference_noise=self._reference.noise,
            is_weight_only=scheme.weight_only and not has_8_bit_cache,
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
        if path != self._file.own:
            raise NotAccepted(f"no accepted snapshot at {own}.")
        raise NotAccepted(
            f"{own} was accepted against another reference: "
            f"{self._reference_file.own.name} has been recorded again since."
        )
