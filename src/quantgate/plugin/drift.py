"""The value of the `drift` fixture."""

from collections.abc import Sequence
from functools import cached_property

from quantgate.drift.accepted import Accepted
from quantgate.drift.check import DriftCheck
from quantgate.drift.measure import DriftProbe
from quantgate.drift.metrics import PromptDrift, drift_metrics, kl_by_tag
from quantgate.plugin.items import note_engine
from quantgate.plugin.snapshot_gate import SnapshotGate
from quantgate.store.snapshots import Outcome, Slot

_PROMPTS_KEPT = 5


class Drift(SnapshotGate):
    kind = "drift"

    def _slot(self) -> Slot:
        return self._gate.slot

    def _measure(self) -> None:
        self._describe(self._probe.measure(self._gate.reference()), None)

    def _judge(self, update: bool) -> Outcome:
        outcome = self._gate.run(update)
        self._describe(outcome.prompts, outcome.accepted)
        self._check.metrics["own_logprob_shift"] = outcome.own_shift
        return outcome

    def _over_limit(self) -> str:
        return (
            "--snapshot-update never accepts drift over budget. If this much is acceptable, raise "
            f"it under [budget.{self._engine.variant.quantization}] in the matrix file"
        )

    @cached_property
    def _probe(self) -> DriftProbe:
        return self._run.drift_probe(self._engine, self._workload)

    @cached_property
    def _gate(self) -> DriftCheck:
        run, rule = self._run, self._run.matrix.regression
        return DriftCheck(self._probe, run.snapshots, self._workload, rule, run.levels["drift"])

    def _describe(self, prompts: Sequence[PromptDrift], accepted: Accepted | None) -> None:
        check = self._check
        check.metrics.update(drift_metrics(prompts))
        note_engine(check, self._engine)
        check.details["kl_by_tag"] = kl_by_tag(prompts)
        before = {prompt.id: prompt.kl for prompt in accepted.prompts} if accepted else {}
        if accepted:
            check.metrics["accepted_kl"] = accepted.kl
        if check.metrics["kl"] is None:
            check.notes.append(f"{check.variant}: KL is unavailable, as there are no logprobs.")
        ranked = sorted(
            prompts, key=lambda p: (-_rise(p, before), -p.kl, p.first_divergence is None)
        )
        check.worst_prompts = [
            self._probe.exhibit(p, before.get(p.id)) for p in ranked[:_PROMPTS_KEPT]
        ]
        if (listed := len(self._run.prompts(self._workload))) > len(prompts):
            check.notes.append(
                f"Drift workload {self._workload!r} used the first {len(prompts)} of {listed} "
                "prompts; `max_prompts` sets how many."
            )


def _rise(prompt: PromptDrift, accepted: dict[str, float]) -> float:
    """Nothing, for a change that is only noise: those prompts are ranked by their KL."""
    rise = prompt.kl - accepted.get(prompt.id, 0.0)
    return rise if rise > 0.1 * prompt.kl else 0.0
