"""The steps of the `production` preset, which compares a build with itself."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
from msgspec import structs

from quantgate.core.payloads import Metrics, ProductionPayload, UnlikelyToken
from quantgate.core.results import Check, Problem
from quantgate.core.rule import Gate
from quantgate.drift.production import gates
from quantgate.drift.production.accepted import AcceptedProduction
from quantgate.drift.production.gates import Findings
from quantgate.drift.production.measure import rescore, serve
from quantgate.drift.production.traffic import TrafficPlan
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.files import shown
from quantgate.steps import Comparison, Context, OwnSnapshot, Reload, Steps, failing
from quantgate.store.snapshots import changes

_EXAMPLES, _LEAD_TOKENS = 3, 12
# A run may be this much smaller than the one that was accepted.
_LEAST_SHARE = 0.75


_Baseline = OwnSnapshot[AcceptedProduction]


class ProductionDrift(Steps[_Baseline, Findings]):
    def __init__(self, context: Context, traffic: TrafficPlan, reload: Reload) -> None:
        super().__init__(context)
        self._traffic, self._reload = traffic, reload
        self._size = {
            "total_tokens": traffic.tokens,
            "max_length": traffic.max_length,
            "max_prompts": traffic.concurrency,
        }

    def load(self) -> _Baseline:
        context, file = self.context, self.context.file
        found = context.read_own(AcceptedProduction.read)
        if (stored := found.accepted) is None:
            return found
        smaller = [
            f"`{key}` {then:,} -> {self._size[key]:,}"
            for key, then in stored.size.items()
            if self._size.get(key, then) < _LEAST_SHARE * then and not context.update
        ]
        message = f"this run is smaller than that of {shown(file.own)}: {'; '.join(smaller)}."
        return _Baseline(
            stored, Problem("not_accepted", message) if smaller else None, stored.provenance
        )

    def measure(self, baseline: _Baseline) -> Findings:
        with self._as_served() as engine:
            served = serve(engine, self._traffic)
        # Scoring gets a fresh load, since a fault that load has brought on could reach it too.
        self.engine.unload()
        return Findings(rescore(self.engine, served, self._traffic.sampling), served.speculation)

    def compare(self, measurement: Findings, baseline: _Baseline) -> Comparison:
        return Comparison(self._gates(measurement, baseline.accepted), baseline.problem)

    def describe(self, check: Check, measurement: Findings, baseline: _Baseline) -> Check:
        found, failed = measurement, check.failed_gates
        faults = found.rescored.gaps if "served_gap" in failed else found.is_unlikely
        has_faults = failed & {"served_gap", "unlikely_tokens"}
        payload = ProductionPayload(
            condition=gates.condition_of(faults.astype(float), found.conditions)
            if has_faults
            else None,
            unlikely=[*self._examples(found)],
            sampling={
                k: getattr(self._traffic.sampling, k) for k in ("temperature", "top_p", "top_k")
            },
        )
        now = self.engine.provenance
        return structs.replace(
            check,
            payload=payload,
            metrics=self._metrics(found),
            changes=changes(baseline.provenance, now) if baseline.provenance else None,
            remedy=None if failing(self._gates(found, None)) else "accept",
        )

    def snapshot(self, measurement: Findings, baseline: _Baseline) -> Iterable[str]:
        rate = measurement.acceptance
        return AcceptedProduction(
            provenance=self.engine.provenance,
            size=self._size,
            unlikely_rate=float(measurement.is_unlikely.mean()),
            acceptance=(round(rate.value, 4), round(rate.standard_error, 4)) if rate else None,
            gaps=[(group, round(gap.value, 6)) for group, gap in measurement.gaps.items()],
        ).text()

    def _as_served(self) -> AbstractContextManager[Engine]:
        spec, variant = engine_spec(self.variant.engine), self.variant
        if spec.serving_changes is None:
            return nullcontext(self.engine)
        self.engine.unload()
        changed = {**variant.args, **spec.serving_changes(variant.args)}
        if spec.length_argument:  # An engine keeps a few tokens of its context for itself.
            changed[spec.length_argument] = self._traffic.max_length + 8
        # A user who serves with the prefix cache off has said so.
        changed |= {name: value for name, value in variant.args.items() if value is False}
        return self._reload(replace(variant, args=changed))

    def _gates(self, found: Findings, accepted: AcceptedProduction | None) -> list[Gate]:
        thresholds, info = self.context.thresholds, self.engine.info
        is_weight_only = self.variant.scheme.weight_only and (
            not info.format or info.format.is_weight_only
        )
        # Quantized activations and caches are rounded anew in each pass.
        usual = max(thresholds.max_noise_kl, 0 if is_weight_only else thresholds.budget.kl)
        is_same_device = accepted and accepted.provenance.get("device") == info.device
        gaps = dict(accepted.gaps) if accepted and is_same_device else {}
        return [
            *gates.gap_gates(found, usual, gaps, thresholds),
            gates.unlikely_gate(found, accepted.unlikely_rate if accepted else 0.0, thresholds),
            *gates.acceptance_gates(found, accepted, thresholds),
        ]

    def _examples(self, found: Findings) -> Iterable[UnlikelyToken]:
        rescored, decode = found.rescored, self.engine.tokenizer.decode
        for row, at in np.argwhere(found.is_unlikely)[:_EXAMPLES].tolist():
            *before, token = rescored.tokens[row, max(at - _LEAD_TOKENS, 0) : at + 1].tolist()
            logprob = round(float(rescored.logprobs[row, at]), 1)
            yield UnlikelyToken(decode(before), decode([token], special=True), logprob)

    def _metrics(self, found: Findings) -> Metrics:
        requests = found.rescored.requests
        cached = sum(one.cached_tokens for one in requests)
        return {
            "served_gap": found.gaps[""].value,
            "unlikely_tokens": int(found.is_unlikely.sum()),
            "acceptance_rate": found.acceptance.value if found.acceptance else None,
            "cache_hit_rate": cached / sum(one.prompt_tokens for one in requests),
            "generated_tokens": found.is_unlikely.size,
            "requests": len(requests),
            "concurrency": self._traffic.concurrency,
            "longest_context": int(found.conditions["length"].max()),
        }
