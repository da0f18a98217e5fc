"""Compares a layer trace with the snapshot's, and says when it is no gate."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from quantgate.core.payloads import BlockShift
from quantgate.core.results import Problem
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.core.thresholds import Thresholds
from quantgate.drift.trace import Trace, Traced
from quantgate.steps import Comparison

# Stands in for an infinite limit, which JSON cannot hold.
_NO_LIMIT = 1e9
_CONFIG_DTYPE = re.compile(r"config\.(text_config\.)?(torch_)?dtype")


@dataclass(frozen=True)
class TracePair:
    """This run's trace and the snapshot's, each with the provenance of its build."""

    traced: Traced
    now: Mapping[str, str]
    stored: Trace | None
    then: Mapping[str, str]
    thresholds: Thresholds

    @property
    def blocks(self) -> list[BlockShift]:
        """How far each block has moved. Noise from other hardware is given twice the room."""
        thresholds, limit = self.thresholds, self.thresholds.layer_trace
        is_other_device = self.then.get("device") != self.now.get("device")
        if is_other_device and thresholds.source("layer_trace") != "user":
            limit *= thresholds.max_loss_factor
        return self.traced.shifts(self.stored, min(limit, _NO_LIMIT))

    @property
    def waiver(self) -> str | None:
        """Why the trace is expected to move, if it is."""
        if self.thresholds.source("layer_trace") == "user":
            return None
        if self.thresholds.own_logprob > Thresholds.own_logprob:
            return "you have raised `own_logprob`"
        # Loaded in another data type, weights that are not stored in bf16 are other weights.
        stored_as = {value for key, value in self.now.items() if _CONFIG_DTYPE.fullmatch(key)}
        is_recast = self.then.get("dtype") != self.now.get("dtype") and "bfloat16" not in stored_as
        return "its data type has changed" if is_recast else None

    def compare(self) -> Comparison:
        """The budget on the block that moved most, in multiples of its noise."""
        if self.stored is None or self.thresholds.layer_trace >= _NO_LIMIT:
            return Comparison([])
        gates, blocks = [], self.blocks
        if blocks and not self.waiver:
            is_users = self.thresholds.source("layer_trace") == "user"
            limits = Limits.budget(blocks[0].limit, "user" if is_users else "calibrated")
            largest = max(block.excess for block in blocks)
            gates.append(Gate("layer_trace", Estimate.exact(largest, len(blocks)), limits))
        cause = self.traced.error
        lost = self.traced.lost(self.stored) if self.traced.values else []
        if lost:
            cause = f"{len(lost)} of its blocks are no longer traced, such as {lost[0]}"
        if not cause:
            return Comparison(gates)
        message = f"the snapshot's layer trace cannot be checked: {cause}"
        return Comparison(gates, Problem("lost_trace", message))
