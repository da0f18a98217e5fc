"""A variant's scores on a task, held to the reference's and to those that were accepted."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from quantgate.accuracy.gates import (
    Comparison,
    Score,
    Standard,
    blind_spot,
    compare_scores,
    mean_score,
)
from quantgate.accuracy.measure import AccuracyProbe
from quantgate.accuracy.snapshot import ACCEPTED, REFERENCE, ItemScores, TaskScores
from quantgate.config.task_spec import AccuracyRule
from quantgate.data.stored import Damaged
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

# A translation that shares less chrF++ than this with the reference's is no translation.
_LEAST_LIKENESS = 0.1


@dataclass
class AccuracyOutcome(Outcome):
    comparison: Comparison | None = None


class AccuracyCheck:
    def __init__(self, probe: AccuracyProbe, root: Path, rule: AccuracyRule, level: float) -> None:
        self._probe = probe
        self._variant = variant = probe.engine.variant
        self._to_accepted = Standard(rule, 0.0, level)
        self._to_reference = Standard(rule, variant.budget.accuracy_drop, level)
        self.slot = slot(root, variant, probe.task.spec.name, variant.build)
        self._reference_slot = slot(root, variant, probe.task.spec.name, variant.reference)

    def run(self, update: bool) -> AccuracyOutcome:
        if self._variant.is_reference and update:
            return self._record_reference()
        reference = self._reference()
        if update:
            stored = replaceable(self.slot.own, lambda path: TaskScores.read(path, ACCEPTED))
            if stored and stored.reference == _hash(reference):
                self._refuse_to_cut(stored)
        scores = self._probe.scores(_stand_ins(reference), keep_outputs=False)
        outcome = self._against_reference(reference, scores)
        outcome.snapshot = self._snapshot(scores, _hash(reference)).text(ACCEPTED)
        if self._variant.is_reference:
            outcome.changes = changes(reference.provenance, self._probe.engine.provenance)
        elif outcome.judgement.verdict == "fail":
            outcome.can_update = False
        elif update:
            outcome.write = True
            if self._probe.lacks_references:
                outcome.judgement = Judgement(
                    "pass", "accepted its likeness to the reference's outputs"
                )
        if not self._variant.is_reference and not update:
            self._hold_to_accepted(outcome, reference, scores)
        return outcome

    def _reference(self) -> TaskScores:
        path, reference = read_reference(
            self._reference_slot, lambda p: TaskScores.read(p, REFERENCE)
        )
        if differences := self._differences(reference):
            raise ReferenceUnusable.not_comparable(path, differences)
        return reference

    def _record_reference(self) -> AccuracyOutcome:
        probe = self._probe
        stored = replaceable(self.slot.own, lambda path: TaskScores.read(path, REFERENCE))
        scores = probe.scores(
            probe.own_outputs() if probe.lacks_references else {}, keep_outputs=True
        )
        stored = stored if stored and not self._differences(stored) else None
        if stored:
            self._refuse_to_cut(stored)
        means = _values(scores)
        blind = blind_spot(means, self._to_accepted)
        if blind and stored and not blind_spot(_values(stored.items), self._to_accepted):
            raise InputError(
                f"{blind.reason.partition(':')[0]}. It would replace {shown(self.slot.own)}, which "
                "can. Find out what broke, or move the file away."
            )
        recorded = Judgement(
            "pass", f"recorded the reference: {sum(means) / len(means):.1%} on {len(means)} items"
        )
        snapshot = self._snapshot(scores, None).text(REFERENCE)
        return AccuracyOutcome(blind or recorded, snapshot=snapshot, write=True)

    def _refuse_to_cut(self, stored: TaskScores) -> None:
        if len(stored.items) > len(self._probe.hashes):
            raise InputError(
                f"{shown(self.slot.own)} holds {len(stored.items)} items, and this run would cut "
                f"it down to {len(self._probe.hashes)}. Run them all, or move the file away."
            )

    def _against_reference(
        self, reference: TaskScores, scores: Sequence[ItemScores]
    ) -> AccuracyOutcome:
        comparison = compare_scores(_means(reference.items), _means(scores), self._to_reference)
        if not self._probe.lacks_references:
            comparison = self._confirmed(comparison, reference, reference, self._to_reference)
        judgement = comparison.judgement
        likeness = comparison.statistics.new
        if (
            self._probe.lacks_references
            and likeness < _LEAST_LIKENESS * comparison.statistics.reference
        ):
            reason = f"chrF++ {100 * likeness:.1f} against the reference's own outputs"
            judgement = Judgement("fail", f"{reason}: they have next to nothing in common")
        elif self._probe.lacks_references and comparison.fallen:
            # The reference scores 100 against itself, which harmless noise is enough to lower.
            judgement = Judgement(
                "inconclusive",
                f"chrF++ {100 * comparison.statistics.new:.1f} against the reference's own "
                "outputs, which shows likeness and not quality: only a fall from an accepted "
                "figure can fail",
            )
        outcome = AccuracyOutcome(judgement, comparison=comparison)
        if (paired := comparison.statistics.n) < len(reference.items):
            outcome.notes.append(
                f"{self._probe.task.spec.name}: paired on the same {paired} of the "
                f"reference's {len(reference.items)} items."
            )
        return outcome

    def _hold_to_accepted(
        self, outcome: AccuracyOutcome, reference: TaskScores, scores: Sequence[ItemScores]
    ) -> None:
        """The reference gates a variant with no accepted file. One that is there counts too."""
        path = self.slot.existing
        if path is None:
            if self._probe.lacks_references:  # Then nothing else would gate it.
                missing = Judgement("invalid", f"no accepted snapshot at {shown(self.slot.own)}.")
                outcome.judgement = combine([outcome.judgement, missing])
            return
        try:
            accepted = TaskScores.read(path, ACCEPTED)
            if accepted.reference != _hash(reference):
                raise Damaged(f"{shown(path)} was accepted against another reference.")
        except InputError as error:
            outcome.judgement = combine([outcome.judgement, Judgement("invalid", str(error))])
            outcome.can_update &= isinstance(error, Damaged)
            return
        outcome.changes = changes(accepted.provenance, self._probe.engine.provenance)
        before = _means(accepted.items)
        shared = {id_: score for id_, score in _means(scores).items() if id_ in before}
        if len(shared) < len(scores):
            outcome.notes.append(
                f"{shown(path)} holds only {len(shared)} of these {len(scores)} items. "
                "To be held to them all: {update}"
            )
        if not shared:
            return
        comparison = compare_scores(before, shared, self._to_accepted)
        comparison = self._confirmed(comparison, accepted, reference, self._to_accepted)
        found = comparison.judgement
        judgement = replace(found, reason=f"against its accepted scores, {found.reason}")
        alarming = found.verdict == "fail" or (comparison.is_suspect and found.verdict != "pass")
        if (self._probe.lacks_references or alarming) and outcome.judgement.verdict != "fail":
            outcome.judgement, outcome.comparison = judgement, comparison

    def _confirmed(
        self, first: Comparison, stored: TaskScores, reference: TaskScores, standard: Standard
    ) -> Comparison:
        """A suspect is judged again on more items or runs, where there are any to be had."""
        wider = self._probe.widened(len(stored.items)) if first.is_suspect else None
        if wider is None:
            return first
        with closing(wider.task):
            scores = wider.scores(_stand_ins(reference), keep_outputs=False)
        known = {item.id: item.hash for item in stored.items}
        same = [item for item in scores if known.get(item.id) == item.hash]
        second = compare_scores(_means(stored.items), _means(same), standard)
        reason = (
            f"{second.judgement.reason} (a second look, with {wider.task.spec.runs} runs of "
            f"{len(same)} items; the first gave p = {first.statistics.p_value:.2g})"
        )
        return replace(second, judgement=replace(second.judgement, reason=reason))

    def _differences(self, stored: TaskScores) -> list[str]:
        return stored.differences(self._probe.fingerprint, self._probe.hashes)

    def _snapshot(self, scores: list[ItemScores], reference: str | None) -> TaskScores:
        return TaskScores(self._probe.fingerprint, reference, self._probe.engine.provenance, scores)


def _means(items: Sequence[ItemScores]) -> dict[str, Score]:
    return {item.id: mean_score([*map(Score, item.scores, item.outcomes)]) for item in items}


def _values(items: Sequence[ItemScores]) -> list[float]:
    return [score.value for score in _means(items).values()]


def _stand_ins(reference: TaskScores) -> dict[str, str]:
    return {item.id: item.output for item in reference.items if item.output is not None}


def _hash(reference: TaskScores) -> str:
    return digest(msgspec.to_builtins([reference.fingerprint, reference.items]))
