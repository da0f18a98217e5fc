"""A variant's drift, held to its snapshots: which files apply, and what an update may write."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantgate.config.schema import Regression
from quantgate.data.stored import Damaged, damaged
from quantgate.drift.accepted import Accepted
from quantgate.drift.gates import (
    MIN_PROMPTS,
    has_improved,
    judge_budget,
    judge_decoding,
    judge_distinct,
    judge_own_shift,
    judge_regression,
    judge_text,
    own_shift,
)
from quantgate.drift.measure import DriftProbe
from quantgate.drift.metrics import PromptDrift
from quantgate.drift.snapshot import Reference
from quantgate.errors import InputError
from quantgate.files import digest, shown
from quantgate.store.snapshots import (
    Outcome,
    ReferenceUnusable,
    changes,
    read_reference,
    replaceable,
    slot,
)
from quantgate.verdicts.gate import Judgement, combine


@dataclass
class DriftOutcome(Outcome):
    prompts: Sequence[PromptDrift]
    accepted: Accepted | None = None
    own_shift: float | None = None


class DriftCheck:
    def __init__(
        self, probe: DriftProbe, root: Path, workload: str, rule: Regression, level: float
    ) -> None:
        self._probe, self._rule, self._level = probe, rule, level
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
        return self._budget(prompts, "noise limit")

    def _budget(self, prompts: Sequence[PromptDrift], name: str = "budget") -> Judgement:
        budget = self._variant.budget
        decoding = judge_decoding(prompts, max(budget.kl, self._rule.decode_gap), self._level)
        return combine([judge_budget(prompts, budget, name), decoding])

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
            why = (
                "; ".join(stored.fingerprint.differences(fresh.fingerprint)) or "its logprobs moved"
            )
            outcome.notes.append(
                f"{shown(self.slot.own)} was replaced ({why}). Any variant that this run did not "
                "accept is invalid until it is accepted again."
            )
        if len(prompts) < MIN_PROMPTS:
            outcome.notes.append(f"With under {MIN_PROMPTS} prompts, only gross faults can fail.")
        return outcome

    def _accept(self) -> DriftOutcome:
        stored = replaceable(self.slot.own, Accepted.read)
        outcome, reference = self._within_budget()
        if not outcome.can_update:
            return self._refused(outcome.judgement, outcome.prompts)
        if stored and stored.reference == reference.hash and stored.covers(reference):
            outcome.accepted = stored
        outcome.judgement = replace(
            outcome.judgement, reason=f"accepted: {outcome.judgement.reason}"
        )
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
            self._hold_to_accepted(outcome, accepted)
        return outcome

    def _hold_to_accepted(self, outcome: DriftOutcome, accepted: Accepted) -> None:
        prompts, rule, level = outcome.prompts, self._rule, self._level
        before = [prompt.kl for prompt in accepted.prompts]
        # These gates are finer than the budget, so they say what could have been seen.
        found = [replace(outcome.judgement, could_see="")]
        found.append(judge_regression(prompts, before, rule, level))
        shift = own_shift(prompts, [prompt.logprobs for prompt in accepted.prompts])
        outcome.own_shift, limit = shift.value, self._own_shift_limit()
        if has_improved(prompts, before):
            outcome.notes.append(f"{self._variant.id} has improved. To hold it to that: {{update}}")
        elif limit is not None:
            found.append(judge_own_shift(shift, limit, level))
        # Where activations are quantized, two sound passes differ as much as each does from bf16.
        noise = rule.decode_gap + ((accepted.kl or 0) if limit is None else 0)
        if found[0].verdict == "pass":
            found.append(judge_decoding(prompts, max(noise, 2 * (accepted.decode_gap or 0)), level))
        outcome.judgement = combine(found)

    def _own_shift_limit(self) -> float | None:
        limit = self._variant.budget.own_logprob
        cache = self._probe.engine.info.settings.get("kv_cache_dtype", "auto")
        return None if limit is None or limit == math.inf or "8" in cache else limit

    def _within_budget(self) -> tuple[DriftOutcome, Reference]:
        reference = self.reference()
        prompts = self._probe.measure(reference)
        variant = self._variant
        if prompts[0].forced:
            judgement = self._budget(prompts)
        elif (judgement := judge_text(prompts, unchanged=False)).verdict != "fail":
            judgement = Judgement("pass", "no budget applies without KL")
        if self._probe.engine.info.quantization is None and not variant.scheme.dtype:
            judgement = judge_distinct(prompts, variant.quantization) or judgement
        snapshot = Accepted.of(reference, self._probe.engine.provenance, prompts).text()
        within = judgement.verdict in ("pass", "inconclusive")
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
        return DriftOutcome(replace(judgement, reason=reason), prompts, can_update=False)


class _Unaccepted(InputError):
    pass
