"""Finds, while a task is recorded, that it is too noisy for sound nights to pass.

A recording can pass by luck. So what is judged here is the noise alone, and not the drop that this
one run happens to show.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from scipy.special import ndtri

from quantgate.accuracy.drop import MetricComparison
from quantgate.core.payloads import PowerBasis
from quantgate.core.rule import Gate
from quantgate.core.statistics import TWO_SIDED, Flipped, fewest_steady_items

# The advice leaves this much room, since the next recording measures the noise afresh.
_MARGIN = 1.15


def power_gates(
    comparisons: Iterable[MetricComparison], sampled_runs: int | None, noise_scale: float = 1.0
) -> list[Gate]:
    """The `power` gate of the noisiest metric. There is none if no metric is a share.

    `sampled_runs` is None for a greedy task. `noise_scale` multiplies each standard error, where
    the comparisons are of fewer runs than a night has.
    """
    # A subtask never has to pass, and a harmless change hardly moves a metric such as perplexity.
    shares = (one for one in comparisons if one.falls and not one.part)
    gates = [_power(one, sampled_runs, noise_scale) for one in shares if one.gate.limits.max_loss]
    return sorted(gates, key=lambda gate: gate.limits.max_loss - (gate.estimate.value or 0.0))[:1]


def _power(one: MetricComparison, sampled_runs: int | None, noise_scale: float) -> Gate:
    """A sound night is the true drop plus noise, up to the level at which the gate would fail."""
    found, test, max_loss = one.statistics, one.test, one.gate.limits.max_loss
    error, (_, steady) = (
        noise_scale * found.standard_error,
        Flipped(0, 0, found.items).tango_interval(),
    )
    by_chance = float(ndtri(1 - test.alpha)) * error
    width = max(float(ndtri(1 - TWO_SIDED)) * error, steady)
    true_drop = min(max(found.drop, 0.0), test.tolerated)
    reach, room = true_drop + by_chance + width, max_loss - true_drop
    needed_size = needed_runs = None
    if room > 0:
        growth = (_MARGIN * (by_chance + float(ndtri(1 - TWO_SIDED)) * error) / room) ** 2
        needed_size = max(
            math.ceil(growth * found.items), fewest_steady_items(room), found.items + 1
        )
        # However many runs there are, a few items cannot rule out that some other item falls.
        if sampled_runs and by_chance and _MARGIN * steady < room:
            growth = max(growth, (_MARGIN * by_chance / (room - steady)) ** 2)
            needed_runs = math.ceil(growth * sampled_runs)
    wider = reach + (_MARGIN - 1) * (by_chance + width)
    can_widen = wider <= test.most_on(found.baseline)
    basis = PowerBasis(
        sample_size=found.items,
        needed_size=needed_size,
        needed_runs=needed_runs,
        wider_limit=math.ceil(100 * (wider - test.tolerated)) / 100 if can_widen else None,
    )
    return replace(Gate.of_power(reach, max_loss, basis), group=one.gate.group)
