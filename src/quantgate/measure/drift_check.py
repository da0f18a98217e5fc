"""A variant's drift, held to its snapshots: which files apply, and what an update may write."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantgate.errors import InputError
from quantgate.files import digest, shown
from quantgate.gates.drift import judge_budget, judge_distinct, judge_regression, judge_text
from quantgate.gates.drift_metrics import PromptDrift
from quantgate.gates.verdict import Judgement, combine
from quantgate.matrix.schema import Regression
from quantgate.measure.drift import DriftProbe
from quantgate.measure.held import Outcome, ReferenceUnusable, read_reference, replaceable
from quantgate.results.accepted import Accepted
from quantgate.results.fingerprint import changes
from quantgate.results.reference import Reference
from quantgate.results.store import slot
from quantgate.stored import Damaged, damaged


@dataclass
class DriftOutcome(Outcome):
    prompts: Sequence[PromptDrift]
    accepted: Accepted | None = None


class DriftCheck:
    def __init__(self, probe: DriftProbe, root: Path, workload: str, rule: Regression) -> None:
        self._probe, self._rule = probe, rule
        self._variant = variant = probe.engine.variant
        self.slot = slot(root, variant, workload, variant.build)
        self._reference_slot = slot(root, variant, workload, variant.reference)

    def run(self, update: bool) -> DriftOutcome:
        if self._variant.is_reference:
            return self._record_reference() if update else self._hold_reference(self.reference())
        return self._accept() if update else self._hold_variant()

    def reference(self) -> Reference:
        path, reference = read_reference(self._reference_slot, Reference.read)
        if differences := reference.fingerprint.differences(self._probe.fingerprint):
            raise ReferenceUnusable.not_comparable(path, differences)
        return reference

    def _hold_reference(self, reference: Reference) -> DriftOutcome:
        prompts = self._probe.measure(reference)
        judgement = self._within_noise(prompts)
        outcome = DriftOutcome(judgement, prompts, snapshot=reference.text())
        self._compare_provenance(outcome, reference.provenance)
        return outcome

    def _within_noise(self, prompts: Sequence[PromptDrift]) -> Judgement:
        if not prompts[0].forced:
            return judge_text(prompts, all(p.free.text == p.reference.text for p in prompts))
        return judge_budget(prompts, self._variant.budget, "noise limit")

    def _record_reference(self) -> DriftOutcome:
        stored = replaceable(self.slot.own, Reference.read)
        fresh = self._probe.record()
        same_setting = (fresh.fingerprint, fresh.provenance)
        if stored and (stored.fingerprint, stored.provenance) == same_setting:
            # Recording mere noise would void every drift that was accepted against this file.
            outcome = self._hold_reference(stored)
            if outcome.judgement.verdict == "pass":
                return outcome
        prompts = self._probe.measure(fresh)
        judgement = self._within_noise(prompts)
        if judgement.verdict == "fail":
            return self._refused(judgement, prompts)
        outcome = DriftOutcome(
            Judgement("pass", "recorded the reference"), prompts, snapshot=fresh.text()
        )
        outcome.write = True
        if stored and stored.hash != fresh.hash:
            outcome.notes.append("The reference is new: each variant must be accepted again.")
        return outcome

    def _accept(self) -> DriftOutcome:
        stored = replaceable(self.slot.own, Accepted.read)
        outcome, reference = self._within_budget()
        if not outcome.can_update:
            return self._refused(outcome.judgement, outcome.prompts)
        if stored and stored.reference == reference.hash and stored.covers(reference):
            outcome.accepted = stored
        outcome.judgement = Judgement("pass", f"accepted: {outcome.judgement.reason}")
        outcome.write = True
        return outcome

    def _hold_variant(self) -> DriftOutcome:
        outcome, reference = self._within_budget()
        try:
            accepted = outcome.accepted = self._accepted(reference)
        except InputError as error:
            outcome.judgement = combine([outcome.judgement, Judgement("invalid", str(error))])
            outcome.can_update &= isinstance(error, Damaged | _Unaccepted)
            return outcome
        if not self._compare_provenance(outcome, accepted.provenance):
            return outcome
        if accepted.kl is None or not outcome.prompts[0].forced:
            now = [digest(prompt.free.text) for prompt in outcome.prompts]
            text = judge_text(outcome.prompts, now == [p.answer for p in accepted.prompts])
            outcome.judgement = combine([outcome.judgement, text])
        else:
            before = [prompt.kl for prompt in accepted.prompts]
            regression = judge_regression(outcome.prompts, before, self._rule)
            outcome.judgement = combine([outcome.judgement, regression])
        return outcome

    def _within_budget(self) -> tuple[DriftOutcome, Reference]:
        reference = self.reference()
        prompts = self._probe.measure(reference)
        variant = self._variant
        if prompts[0].forced:
            judgement = judge_budget(prompts, variant.budget)
        elif (judgement := judge_text(prompts, unchanged=False)).verdict != "fail":
            judgement = Judgement("pass", "no budget applies without KL")
        if self._probe.engine.info.quantization is None and not variant.scheme.dtype:
            judgement = judge_distinct(prompts, variant.quantization) or judgement
        snapshot = Accepted.of(reference, self._probe.engine.provenance, prompts).text()
        within = judgement.verdict == "pass"
        return DriftOutcome(judgement, prompts, snapshot=snapshot, can_update=within), reference

    def _accepted(self, reference: Reference) -> Accepted:
        path = self.slot.existing
        try:
            accepted = Accepted.read(path) if path else None
            if path and accepted and accepted.reference == reference.hash:
                if not accepted.covers(reference):
                    raise damaged(path, "it does not cover the reference's tokens")
                return accepted
        except Damaged as error:
            raise Damaged(f"{error} Restore it from git, or accept the drift again.") from None
        if path != self.slot.own:
            raise _Unaccepted(f"no accepted snapshot at {shown(self.slot.own)}.")
        raise _Unaccepted(
            f"{shown(self.slot.own)} was accepted against another reference: "
            f"{self._reference_slot.own.name} has been recorded anew since."
        )

    def _compare_provenance(self, outcome: DriftOutcome, recorded: dict[str, str]) -> bool:
        """List the suspects. False for a shipped snapshot from another type of device."""
        now = self._probe.engine.provenance
        outcome.changes = changes(recorded, now)
        foreign = recorded.get("device_type") != now["device_type"] and self.slot.is_shipped
        if foreign:
            outcome.notes.append(
                f"The shipped snapshot is from {recorded.get('device_type')} and this is "
                f"{now['device_type']}, so only the budget applies. "
                "Record your own with: {update}"
            )
        return not foreign

    def _refused(self, judgement: Judgement, prompts: Sequence[PromptDrift]) -> DriftOutcome:
        reason = f"{judgement.reason}, so nothing was recorded"
        return DriftOutcome(Judgement(judgement.verdict, reason), prompts, can_update=False)


class _Unaccepted(InputError):
    pass
