"""The steps that the drift checks of a reference and of a quantized variant share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from msgspec import to_builtins

from quantgate.config.variant import Variant
from quantgate.drift.gates import judge
from quantgate.drift.limits import Baseline
from quantgate.drift.measure import Measurement, measure
from quantgate.drift.metrics import drift_metrics, kl_by_tag
from quantgate.drift.noise import Noise, noise_by_group
from quantgate.drift.snapshot import Reference
from quantgate.drift.trace import Trace, Traced
from quantgate.drift.tracing import Tracing
from quantgate.drift.workload import Workload
from quantgate.drift.worst import worst_prompts
from quantgate.engines.engine import Engine
from quantgate.engines.registry import ArgsChange, engine_spec
from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.store.snapshots import NotComparable, changes
from quantgate.verdicts.check import Check, GateResult
from quantgate.verdicts.steps import Context, Steps


class DriftSteps(Steps):
    _measurement: Measurement

    def __init__(
        self,
        context: Context,
        workload: Workload,
        reload: Callable[[Variant], AbstractContextManager[Engine]],
    ) -> None:
        super().__init__(context)
        self._workload, self._reload = workload, reload
        self._tracing = Tracing(context, self._changed)
        store, variant = context.store, self.variant
        self._file = store.snapshot(variant, context.workload, variant.build)
        self._reference_file = store.snapshot(variant, context.workload, variant.reference)

    @property
    def measured(self) -> tuple[Workload, Measurement, Traced]:
        return self._workload, self._measurement, self._tracing.traced

    def describe(self, check: Check) -> None:
        self._tracing.describe(check, self._file.is_shipped)
        prompts, workload = self._measurement.prompts, self._workload
        check.metrics |= {**drift_metrics(prompts), "own_logprob_shift": None}
        check.details["kl_by_tag"] = kl_by_tag(prompts)
        if workload.is_quick:
            check.details["quick"] = True
        if sample := workload.sample:
            check.details |= {
                "prompts_listed": sample.rows - sum(sample.left_out.values()),
                "more_listed": sample.has_more,
                "left_out": dict(sample.left_out),
            }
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
        then, now = reference.fingerprint, self._workload.fingerprint(self.engine.tokenizer)
        if differences := then.differences(now):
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

    def _running(self) -> AbstractContextManager[Engine]:
        """The engine, or for a workload that needs it, a fresh load of it as it is served."""
        change = engine_spec(self.variant.engine).serving_changes
        return self._changed(change if self._workload.is_served else None)

    @contextmanager
    def _changed(self, change: ArgsChange | None) -> Iterator[Engine]:
        if change is None:
            yield self.engine
            return
        self.engine.unload()
        args = self.variant.args
        with self._reload(replace(self.variant, args={**args, **change(args)})) as engine:
            yield engine

    def _tensors(self) -> dict[str, str]:
        """The fingerprints to store. There are none for a file that only the engine can read."""
        found = self.engine.fingerprints()
        return {} if isinstance(found, InputError) else found

    def _compare_traces(self, stored: Trace | None) -> None:
        if not self._is_from_other_device(self.baseline_provenance):
            self._tracing.compare_with(stored, self.baseline_provenance)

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
