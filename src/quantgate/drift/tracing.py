"""The layer trace's part in a drift check: when it is taken, and when it is a gate."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

from msgspec import structs

from quantgate.drift.gates import trace_gate
from quantgate.drift.measure import trace_sample
from quantgate.drift.snapshot import Reference
from quantgate.drift.trace import Trace, Traced
from quantgate.drift.workload import Workload
from quantgate.engines.engine import Engine
from quantgate.engines.registry import ArgsChange, engine_spec
from quantgate.verdicts.check import BlockShift, Check, GateResult, first_beyond
from quantgate.verdicts.steps import Context
from quantgate.verdicts.thresholds import Thresholds

# Noise that was measured on other hardware is given this much more room.
OTHER_DEVICE = 2
# Stands in for an infinite limit, which JSON cannot hold.
_NO_LIMIT = 1e9
_CONFIG_DTYPE = re.compile(r"config\.(text_config\.)?(torch_)?dtype")


class Tracing:
    """`load` gives the check's engine, or with a change of arguments, a fresh load of it."""

    def __init__(
        self,
        context: Context,
        load: Callable[[ArgsChange | None], AbstractContextManager[Engine]],
    ) -> None:
        self._context, self._load, self._engine = context, load, context.engine
        self._is_wanted = False
        self._stored: Trace | None = None
        self._then: Mapping[str, str] = {}
        self.traced = Traced()

    def compare_with(self, stored: Trace | None, provenance: Mapping[str, str]) -> None:
        self._stored, self._then = stored, provenance

    def take(self, workload: Workload, reference: Reference, calibrate: bool) -> None:
        """Only if it is to be recorded, or there is one to compare it with."""
        engine, cache, asked = self._engine, self._context.cache, self._engine.variant.trace
        self._is_wanted = workload.is_traced and asked is not False
        change = None if engine.info.traces else engine_spec(engine.variant.engine).tracing_changes
        is_possible = engine.info.traces or (change and asked)
        if not (self._is_wanted and is_possible and (calibrate or self._stored)):
            return
        key = (self._context.workload, reference.hash)
        if (key, "trace", calibrate) not in cache:
            sample = trace_sample(engine, workload, reference)
            with self._load(change) as loaded:
                traced = Traced.of(loaded, sample, calibrate)
            repeats = [*traced.repeats, cache.pop((key, "other trace"), {})]
            cache[key, "trace", calibrate] = replace(traced, repeats=repeats)
        self.traced = cache[key, "trace", calibrate]

    def take_as_noise(self, workload: Workload, reference: Reference) -> None:
        """On a load with a harmless change, for the recording that follows."""
        engine, key = self._engine, (self._context.workload, reference.hash)
        if workload.is_traced and engine.variant.trace is not False and engine.info.traces:
            traced = Traced.of(engine, trace_sample(engine, workload, reference), calibrate=False)
            self._context.cache[key, "other trace"] = traced.values

    def gates(self) -> list[GateResult]:
        limits, traced = self._context.thresholds, self.traced
        if limits.layer_trace >= _NO_LIMIT or not self._stored:
            return []
        gates, problem = [], traced.error
        if (blocks := self._blocks()) and not self._waiver():
            is_users = limits.source("layer_trace") == "user"
            gates.append(trace_gate(blocks, "user" if is_users else "calibrated"))
        if traced.values and (lost := traced.lost(self._stored)):
            problem = f"{len(lost)} of its blocks are no longer traced, such as {lost[0]}"
        if problem:
            details = {"message": f"the snapshot's layer trace cannot be checked: {problem}"}
            gates.append(GateResult(name="layer_trace", verdict="inconclusive", details=details))
        return gates

    def describe(self, check: Check, is_shipped: bool) -> None:
        traced, is_recording = self.traced, self._context.update
        check.blocks = self._blocks()
        check.metrics["layer_trace"] = max((block.excess for block in check.blocks), default=None)
        if is_recording and traced.values:
            check.details["traced_blocks"] = [*traced.values]
        if is_recording and traced.silent:
            about = f"{len(traced.silent)} of its blocks, such as {traced.silent[0]}"
            check.details["trace"] = {"state": "partial", "about": about}
        elif first_beyond(check.blocks) and (waiver := self._waiver()):
            check.details["trace"] = {"state": "waived", "about": waiver}
        elif self._is_wanted and not check.blocks and (state := self._why_not(is_shipped)):
            check.details["trace"] = {"state": state, "about": traced.error}

    def _waiver(self) -> str | None:
        """Why the trace is expected to move, if it is."""
        limits, now = self._context.thresholds, self._engine.provenance
        if limits.source("layer_trace") == "user":
            return None
        if limits.own_logprob > Thresholds.own_logprob:
            return "you have raised `own_logprob`"
        # Loaded in another data type, weights that are not stored in bf16 are other weights.
        stored_as = {value for key, value in now.items() if _CONFIG_DTYPE.fullmatch(key)}
        is_recast = self._then.get("dtype") != now.get("dtype") and "bfloat16" not in stored_as
        return "its data type has changed" if is_recast else None

    def _blocks(self) -> list[BlockShift]:
        limits = self._context.thresholds
        is_same_device = self._then.get("device") == self._engine.provenance.get("device")
        room = 1 if is_same_device or limits.source("layer_trace") == "user" else OTHER_DEVICE
        limit = min(room * limits.layer_trace, _NO_LIMIT)
        return [structs.replace(block, limit=limit) for block in self.traced.shifts(self._stored)]

    def _why_not(self, is_shipped: bool) -> str | None:
        """Why there is no trace, where the user may expect one."""
        variant, is_recording = self._engine.variant, self._context.update
        can_reload = engine_spec(variant.engine).tracing_changes is not None
        if self.traced.error:
            return "error" if is_recording else None
        if self._engine.info.traces or (can_reload and variant.trace):
            is_missing = self._then and not (self._stored or is_recording or is_shipped)
            return "missing" if is_missing else None
        if can_reload:
            return "needs_load" if is_recording or self._stored else None
        return "unavailable" if variant.trace or self._stored else None
