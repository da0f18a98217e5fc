"""The value of the `drift` fixture."""

from collections.abc import Sequence
from functools import cached_property

import pytest
from syrupy.assertion import SnapshotAssertion

from quantgate.engines.engine import Engine
from quantgate.gates.drift_metrics import PromptDrift, drift_metrics, kl_by_tag
from quantgate.measure.drift import DriftProbe
from quantgate.measure.drift_check import DriftCheck, DriftOutcome, ReferenceUnusable
from quantgate.plugin.extension import assert_through, wants_update
from quantgate.plugin.items import checks_of, conclude, note_engine
from quantgate.plugin.places import command_with, snapshot_folder
from quantgate.plugin.run import Run
from quantgate.results.accepted import Accepted

_PROMPTS_KEPT = 5


class Drift:
    """Measured on first use. Public: `drift == snapshot` and `drift.metrics`."""

    def __init__(self, run: Run, item: pytest.Item, engine: Engine, workload: str) -> None:
        self._run, self._item, self._engine, self._workload = run, item, engine, workload
        self._check = checks_of(item)["drift"]

    @property
    def metrics(self) -> dict[str, float | None]:
        """The figures that `results.json` holds, such as `kl` and `top1_agreement`."""
        if "kl" not in self._check.metrics:
            try:
                self._describe(self._probe.measure(self._gate.reference()), None)
            except ReferenceUnusable:
                self._advise_recording()
                raise
        return dict(self._check.metrics)

    def __eq__(self, snapshot: object) -> bool:
        """True, or the test fails here with the whole story: pytest cuts a diff to a few lines."""
        __tracebackhide__ = True
        if not isinstance(snapshot, SnapshotAssertion):
            raise TypeError(
                "drift compares with syrupy's `snapshot`; for figures use drift.metrics"
            )
        try:
            outcome = self._gate.run(update=wants_update(snapshot, self._gate.slot))
        except ReferenceUnusable:
            self._advise_recording()
            raise
        self._describe(outcome.prompts, outcome.accepted)
        self._check.changes = outcome.changes
        update = command_with(self._run.config, "--snapshot-update")
        self._check.notes += [note.replace("{update}", update) for note in outcome.notes]
        verdict = outcome.judgement.verdict
        within = verdict in ("pass", "inconclusive")
        assert_through(
            snapshot, self._gate.slot, outcome.snapshot, within_limits=within, write=outcome.write
        )
        if verdict != "pass":
            self._check.details["next"] = self._next_step(outcome)
        conclude(self._item, self._check, outcome.judgement)
        return True

    def __repr__(self) -> str:
        return f"<Drift of {self._engine.variant.id} on {self._workload}>"

    @cached_property
    def _probe(self) -> DriftProbe:
        return self._run.drift_probe(self._engine, self._workload)

    @cached_property
    def _gate(self) -> DriftCheck:
        root = snapshot_folder(self._run.config)
        return DriftCheck(self._probe, root, self._workload, self._run.matrix.regression)

    def _describe(self, prompts: Sequence[PromptDrift], accepted: Accepted | None) -> None:
        check = self._check
        check.notes.clear()
        check.metrics.update(drift_metrics(prompts))
        note_engine(check, self._engine)
        check.details["kl_by_tag"] = kl_by_tag(prompts)
        before = {prompt.id: prompt.kl for prompt in accepted.prompts} if accepted else {}
        if accepted:
            check.metrics["accepted_kl"] = accepted.kl
        if check.metrics["kl"] is None:
            check.notes.append(
                f"{check.variant}: KL is unavailable, as the server gives no logprobs."
            )
        ranked = sorted(
            prompts, key=lambda p: (before.get(p.id, 0.0) - p.kl, -p.kl, p.first_divergence is None)
        )
        check.worst_prompts = [
            self._probe.exhibit(p, before.get(p.id)) for p in ranked[:_PROMPTS_KEPT]
        ]
        if (listed := len(self._run.prompts[self._workload])) > len(prompts):
            check.notes.append(
                f"Drift workload {self._workload!r} used the first {len(prompts)} of {listed} "
                "prompts; `max_prompts` sets how many."
            )

    def _advise_recording(self) -> None:
        variant, config = self._engine.variant, self._run.config
        more = ["--snapshot-update"]
        if not any(
            (v.engine, v.model, v.build) == (variant.engine, variant.model, variant.reference)
            for v in self._run.matrix.variants.values()
        ):
            more.append(f"--qg-quant={variant.reference}")
            more += [] if config.option.qg_quant else [f"--qg-quant={variant.quantization}"]
        if config.option.keyword:
            more += ["-k", ""]
        lead = f"To record the reference from {variant.reference} and accept the drift against it:"
        self._check.details["next"] = [lead, f"  {command_with(config, *more)}"]

    def _next_step(self, outcome: DriftOutcome) -> list[str]:
        variant, config = self._engine.variant, self._run.config
        if not outcome.can_update:
            if outcome.judgement.verdict == "invalid":
                return []
            return [
                "--snapshot-update never accepts drift over budget. If this much is acceptable, "
                f"raise it under [budget.{variant.quantization}] in the matrix file, then run:",
                f"  {command_with(config, '--snapshot-update')}",
            ]
        if variant.is_reference:
            lead = "If the change is intended, record the reference and accept each variant again:"
            return [lead, f"  {command_with(config, '--snapshot-update')}"]
        only = ["-k", self._item.name] if self._item.name.isascii() else []
        return ["To accept this drift:", f"  {command_with(config, '--snapshot-update', *only)}"]
