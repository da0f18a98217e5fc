"""The steps of a drift check: which snapshots apply, what is measured and what is stored."""

from collections.abc import Sequence
from dataclasses import replace

from quantgate.data.stored import Damaged, damaged
from quantgate.drift.gates import Baseline, has_improved, judge, own_logprob_shift
from quantgate.drift.measure import Measurement, Workload, measure, record_reference
from quantgate.drift.metrics import PromptDrift, drift_metrics, kl_by_tag
from quantgate.drift.snapshot import Accepted, Reference
from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.store.snapshots import NotAccepted, NotComparable, changes
from quantgate.verdicts.check import ACCEPTABLE, Check, GateResult, Remedy, WorstPrompt, overall
from quantgate.verdicts.steps import Context, Steps

_WORST_PROMPTS = 5
_GIST_CHARACTERS = 300


class _DriftSteps(Steps):
    """What the checks of a reference and of a quantized variant share."""

    _measurement: Measurement

    def __init__(self, context: Context, workload: Workload) -> None:
        super().__init__(context)
        self._workload = workload
        store, variant = context.store, self.variant
        self._file = store.snapshot(variant, context.workload, variant.build)
        self._reference_file = store.snapshot(variant, context.workload, variant.reference)

    def describe(self, check: Check) -> None:
        prompts = self._measurement.prompts
        check.metrics |= {**drift_metrics(prompts), "own_logprob_shift": None}
        check.details |= {"kl_by_tag": kl_by_tag(prompts), "prompts_listed": self._workload.listed}
        check.worst_prompts = self._worst_prompts()

    def _read_reference(self) -> Reference:
        path, reference = self._reference_file.read_reference(Reference.read)
        if differences := reference.fingerprint.differences(
            self._workload.fingerprint(self.engine)
        ):
            raise NotComparable(path, differences)
        return reference

    def _measure(self, reference: Reference) -> None:
        cache, key = self.context.cache, (self.context.workload, reference.hash)
        if key not in cache:
            cache[key] = measure(self.engine, self._workload, reference).prompts
        self._measurement = Measurement(reference, cache[key])

    def _is_from_other_device(self, recorded: dict[str, str]) -> bool:
        """A shipped snapshot from another type of device is too different to be a baseline."""
        return recorded.get("device_type") != self.engine.info.device_type and self._file.is_shipped

    def _describe_changes(self, check: Check, recorded: dict[str, str]) -> None:
        check.changes = changes(recorded, self.engine.provenance)
        if self._is_from_other_device(recorded):
            check.details["shipped_from"] = recorded.get("device_type")

    def _accepted_kl(self) -> dict[str, float]:
        return {}

    def _worst_prompts(self) -> list[WorstPrompt]:
        """Ranked by their rise in KL, where that is over a tenth, and otherwise by their KL."""
        before = self._accepted_kl()

        def rank(prompt: PromptDrift) -> tuple[float, float, bool]:
            rise = prompt.kl - before.get(prompt.id, 0.0)
            return -rise * (rise > 0.1 * prompt.kl), -prompt.kl, prompt.first_divergence is None

        worst = sorted(self._measurement.prompts, key=rank)[:_WORST_PROMPTS]
        return [self._as_text(prompt, before.get(prompt.id)) for prompt in worst]

    def _as_text(self, drift: PromptDrift, accepted_kl: float | None) -> WorstPrompt:
        tokenizer, at = self.engine.tokenizer, drift.first_divergence
        parting = [
            tokenizer.decode([tokens[at]], special=True)
            if at is not None and at < len(tokens)
            else None
            for tokens in (drift.reference.tokens, drift.answer.tokens)
        ]
        pieces = tokenizer.pieces(drift.reference.tokens)
        gist = next(prompt.gist for prompt in self._workload.prompts if prompt.id == drift.id)
        return WorstPrompt(
            id=drift.id,
            tags=list(drift.tags),
            prompt=gist if len(gist) <= _GIST_CHARACTERS else f"...{gist[-_GIST_CHARACTERS:]}",
            kl=drift.kl if drift.positions else None,
            accepted_kl=accepted_kl,
            reference_text=drift.reference.text,
            text=drift.answer.text,
            first_divergence=at,
            reference_token=parting[0],
            token=parting[1],
            positions=list(zip(pieces, drift.forced.kl.round(4).tolist(), strict=False)),
        )


class ReferenceDrift(_DriftSteps):
    """The reference variant is compared with its own snapshot, or records it."""

    _stored: Reference | None = None

    def read_baseline(self) -> None:
        if self.context.update:
            self._stored = self._file.read_before_update(Reference.read)
        else:
            self._stored = self._read_reference()

    def measure(self) -> None:
        stored, engine = self._stored, self.engine
        # An update keeps a snapshot that still passes on the same setup. Recording mere noise
        # would void every snapshot that was accepted against it.
        if stored and (
            not self.context.update
            or (stored.fingerprint, stored.provenance)
            == (self._workload.fingerprint(engine), engine.provenance)
        ):
            self._measure(stored)
        else:
            self._record()

    def judge(self) -> list[GateResult]:
        baseline = Baseline(is_reference=True)
        return judge(self._measurement.prompts, baseline, self.context.thresholds)

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        is_outdated = self.context.update and not self._is_new and overall(gates) != "pass"
        if is_outdated:
            self._record()
        return is_outdated

    def store(self) -> None:
        if self._is_new:
            self.context.store.write_snapshot(self._file, self._measurement.reference.text())

    def describe(self, check: Check) -> None:
        super().describe(check)
        stored, new = self._stored, self._measurement.reference
        if not self._is_new:
            self._describe_changes(check, new.provenance)
            check.details["remedy"] = "record_all"
        elif stored and stored.hash != new.hash and check.verdict in ACCEPTABLE:
            check.details["replaced"] = stored.fingerprint.differences(new.fingerprint)

    @property
    def _is_new(self) -> bool:
        return self._measurement.reference is not self._stored

    def _record(self) -> None:
        self._measurement = recorded = record_reference(self.engine, self._workload)
        self.context.cache[self.context.workload, recorded.reference.hash] = recorded.prompts


class VariantDrift(_DriftSteps):
    """A quantized variant is compared with the reference, and with its own accepted drift."""

    _reference: Reference
    _accepted: Accepted | None = None
    # Why there is no accepted snapshot. The budget is judged all the same.
    _problem: InputError | None = None

    def read_baseline(self) -> None:
        if self.context.update:
            self._file.read_before_update(Accepted.read)
        self._reference = self._read_reference()
        try:
            self._accepted = self._read_accepted()
        except InputError as error:
            self._problem = None if self.context.update else error

    def measure(self) -> None:
        self._measure(self._reference)

    def judge(self) -> list[GateResult]:
        gates = self._judge(self._baseline)
        return [*gates, GateResult.of_error(self._problem)] if self._problem else gates

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        return False

    def store(self) -> None:
        accepted = Accepted.of(self._reference, self.engine.provenance, self._measurement.prompts)
        self.context.store.write_snapshot(self._file, accepted.text())

    def describe(self, check: Check) -> None:
        super().describe(check)
        check.details["remedy"] = self._remedy()
        if self._accepted:
            check.metrics["accepted_kl"] = self._accepted.kl
        if self._accepted and not self.context.update:
            self._describe_changes(check, self._accepted.provenance)
        prompts, accepted = self._measurement.prompts, self._baseline.accepted
        if accepted and accepted.kl is not None and self._measurement.has_logprobs:
            check.metrics["own_logprob_shift"] = own_logprob_shift(prompts, accepted).value
            check.details["improved"] = has_improved(prompts, accepted)

    @property
    def _baseline(self) -> Baseline:
        info, scheme, accepted = self.engine.info, self.variant.scheme, self._accepted
        if self.context.update or (accepted and self._is_from_other_device(accepted.provenance)):
            accepted = None
        has_8_bit_cache = "8" in info.settings.get("kv_cache_dtype", "auto")
        return Baseline(
            accepted=accepted,
            is_weight_only=scheme.weight_only and not has_8_bit_cache,
            is_unverified=info.quantization is None and not scheme.dtype,
        )

    def _judge(self, baseline: Baseline) -> list[GateResult]:
        return judge(self._measurement.prompts, baseline, self.context.thresholds)

    def _remedy(self) -> Remedy | None:
        """Depends on whether an update would accept this measurement."""
        on_update = overall(self._judge(replace(self._baseline, accepted=None)))
        if on_update not in ACCEPTABLE:
            return "raise_budget" if on_update == "fail" else None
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
