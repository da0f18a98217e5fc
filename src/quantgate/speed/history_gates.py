"""The speed gates against earlier runs: a sudden slowdown, and a gradual one.

The unit of evidence is the run, and all times are in logarithms. An epoch is the runs since one
accepted change, oldest first.

# Speed against the history

A timing is compared with earlier ones of the same build, workload and hardware. If there are none,
the history is taken to be lost, and the check is `invalid`. Timings that were `fail` or `invalid`
never count.

**`speed_step`** compares a timing with the last 20 runs:

1. It takes the mean round's time over the usual time.
2. It divides that by the slowdown which [the machine](metrics.md#the-machine) explains, by a
   regression of this build's history on the machine's speed. On a noisy machine, rounds are added
   until their ratio to the machine's speed is known to 2%, up to 36 rounds or a minute.
3. What is left fails if it is beyond both `min_change` and the history's prediction interval. It
   passes if that interval rules out twice `min_change`. The further the machine is from its usual
   speed, the wider the interval.

If a slower timing does not pass, the engine is loaded and timed twice more, and the mean of the two
fastest counts. The timings are `confirm_after` seconds apart, because a shared host can slow an
engine for a while in ways that the machine's measured speed does not show.

A timing that neither passes nor fails is `inconclusive`. It is `measured` instead in two cases,
unless it took twice as long as predicted:

- The history has under five runs, or is noisy and has under 20.
- The machine was `min_change` off its usual speed, or the GPU was slowed. The third such run in a
  row is `inconclusive`.

On a machine that is far slower than in any earlier run, a build may slow down by up to the cube of
the machine's factor without failing. That run joins the history, unless the build has changed too.
If all the builds of a model slow down together, the reference too, and none has changed, the run
names the machine as the likely cause.

**`speed_creep`** has the same limits, for the last ten runs against the first ten. Its figure is
never more than this run's own change from those first ten.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from scipy.special import stdtrit

from quantgate.core.payloads import HistoryBasis
from quantgate.core.rule import POWER, Estimate, Gate, GateResult, Limits, finite
from quantgate.core.thresholds import Thresholds
from quantgate.speed.prediction import (
    MOST_SENSITIVE,
    Predictor,
    RunCost,
    pooled_deviation,
    without_outliers,
)

_CREEP_RUNS = 10
# The runs of one night are alike, so confirmations never make a test laxer than this.
_LAXEST_LEVEL = 0.06
# The level of the upper bound, which has to rule out the largest acceptable loss.
_PASS_LEVEL = 0.05
# A run that takes this many times as long as predicted is never green, however little is known.
_NEVER_GREEN = 2.0
# With too few runs to show their noise, it takes this factor to fail.
_GROSS = 3.0


def runs_known(epochs: Sequence[Sequence[object]]) -> int:
    """How much history there is. Each accepted change takes up one run."""
    return 1 + sum(len(epoch) - 1 for epoch in epochs if epoch) if epochs[-1] else 0


def history_gates(
    epochs: Sequence[Sequence[RunCost]],
    runs: Sequence[RunCost],
    thresholds: Thresholds,
    on_cpu: bool = True,
    may_wait: bool = False,
    gpu_is_slowed: bool = False,
) -> list[Gate]:
    """The step and the creep, for `runs`, which are this check's.

    With `may_wait`, a gate that a disturbed machine leaves undecided is `measured`. Nothing fails
    if `gpu_is_slowed`, since nothing says by how much.
    """
    max_loss = thresholds.max_loss_factor * thresholds.min_change
    limits, known = Limits(0.0, max_loss, thresholds.source("min_change")), runs_known(epochs)
    too_few = Estimate(None, sample_size=known, min_sample_size=thresholds.repeats.min_runs)
    if not known:
        return [Gate("speed_step", too_few, limits, must_decide=False)]
    predictor = Predictor(epochs, on_cpu, thresholds)
    tonight = _counted(sorted(runs, key=predictor.adjusted), thresholds)
    is_gross = predictor.adjusted(tonight) - predictor.usual >= math.log(_NEVER_GREEN)
    if known < thresholds.repeats.min_runs and not is_gross:
        return [Gate("speed_step", too_few, limits, must_decide=False)]

    is_known = known >= thresholds.repeats.min_runs
    step = _step(predictor, tonight, thresholds) if is_known else _gross_step(predictor, tonight)
    creep = _creep(epochs[-1], predictor, tonight, thresholds)
    if gpu_is_slowed:
        step, creep = replace(step, low=-math.inf), creep and replace(creep, low=-math.inf)
    least = math.log1p(thresholds.min_change)
    is_off = gpu_is_slowed or any(abs(predictor.machine_slowdown(run)) >= least for run in runs)
    # A noisy machine needs a longer history. It has until the window is full.
    is_short = known < thresholds.repeats.window and predictor.noise > thresholds.min_change / 4
    must_decide = is_gross or not (is_short or (is_off and may_wait))
    basis = _basis(step, predictor, tonight, len(runs), max_loss, is_off)
    gates = [Gate("speed_step", step.converted(math.expm1), limits, "", "", basis, must_decide)]
    if creep:
        gates.append(replace(gates[0], name="speed_creep", estimate=creep.converted(math.expm1)))
    return gates


def wants_another_run(gates: Iterable[GateResult], runs: int, thresholds: Thresholds) -> bool:
    """Whether to load and time the build again. A run that looks slow is confirmed."""
    is_slow = any(
        g.verdict == "fail" or (g.verdict != "pass" and (g.value or 0) > 0) for g in gates
    )
    return is_slow and runs <= thresholds.repeats.confirmations


def _counted(fastest_first: Sequence[RunCost], thresholds: Thresholds) -> RunCost:
    """The mean of a check's runs. Once all the confirmations are in, the slowest is left out."""
    is_complete = len(fastest_first) > max(thresholds.repeats.confirmations, 1)
    own, machines = zip(*fastest_first[: -1 if is_complete else None], strict=True)
    return RunCost(statistics.fmean(own), [*map(statistics.fmean, zip(*machines, strict=True))])


def _step(predictor: Predictor, run: RunCost, thresholds: Thresholds) -> Estimate:
    """The change from the usual time, within the prediction interval for tonight's machine."""
    level, value = _level_of_one_run(thresholds), predictor.adjusted(run) - predictor.usual
    least, most = predictor.unseen_slowdown(run)
    below = max(predictor.margin(level, run), math.log1p(thresholds.min_change)) + most
    high = value + predictor.margin(_PASS_LEVEL, run) - least
    if predictor.machine_slowdown(run) > 0:  # A slower machine has not made the build faster.
        high = min(high, run.own - predictor.usual + predictor.margin(_PASS_LEVEL))
    return Estimate(
        value,
        low=value - below,
        high=high,
        sample_size=predictor.runs,
        min_detectable=below + predictor.margin(1 - POWER, run),
    )


def _level_of_one_run(thresholds: Thresholds) -> float:
    """The significance level for one run, given that most of a check's runs must be slow."""
    runs = 1 + thresholds.repeats.confirmations
    needed = runs // 2 + 1
    level = math.pow(thresholds.levels["speed"] / math.comb(runs, needed), 1 / needed)
    return min(level, _LAXEST_LEVEL)


def _gross_step(predictor: Predictor, run: RunCost) -> Estimate:
    """Too few runs show no noise, so nothing passes, and only a gross slowdown fails."""
    allowed = math.log(_GROSS) + MOST_SENSITIVE * max(predictor.machine_slowdown(run), 0)
    low = run.own - predictor.usual - allowed
    return Estimate(predictor.adjusted(run) - predictor.usual, low, sample_size=predictor.runs)


def _basis(
    step: Estimate, predictor: Predictor, run: RunCost, runs: int, max_loss: float, is_off: bool
) -> HistoryBasis:
    value = step.value or 0.0
    to_fail, to_pass = value - step.low, math.log1p(max_loss) - (step.high - value)
    return HistoryBasis(
        runs,
        measured=math.expm1(run.own - predictor.usual),
        machine=math.expm1(predictor.machine_slowdown(run)),
        allowed_for=math.expm1(run.own - predictor.adjusted(run)),
        fails_above=finite(math.expm1(to_fail)),
        passes_up_to=math.expm1(min(to_pass, to_fail)) if math.isfinite(to_pass) else None,
        is_disturbed=is_off,
    )


def _creep(
    epoch: Sequence[RunCost], predictor: Predictor, run: RunCost, thresholds: Thresholds
) -> Estimate | None:
    """The window follows a slow decline, so the last runs are also compared with the first."""
    costs = [predictor.adjusted(one) for one in epoch if not any(predictor.unseen_slowdown(one))]
    size = min(_CREEP_RUNS, (len(costs) + 1) // 2)
    if size < thresholds.repeats.min_runs:
        return None
    first, last = (without_outliers(part, thresholds) for part in (costs[:size], costs[1 - size :]))
    now, (least, most) = predictor.adjusted(run), predictor.unseen_slowdown(run)
    # Capped, or a slower run would widen the interval and could pass. That is a step, not a creep.
    last.append(min(now, statistics.fmean(last)))
    start, freedom = statistics.fmean(first), len(first) + len(last) - 2
    change = statistics.fmean(last) - start
    error = pooled_deviation([first, last]) * math.sqrt(1 / len(first) + 1 / len(last))
    # This run must be slow too, or a fix could never turn the gate green.
    by_noise = change - float(stdtrit(freedom, 1 - thresholds.levels["speed"])) * error
    by_size = min(change, now - most - start) - math.log1p(thresholds.min_change)
    return Estimate(
        min(change, now - start),
        low=min(by_noise, by_size),
        high=min(change, now - least - start) + float(stdtrit(freedom, 1 - _PASS_LEVEL)) * error,
        sample_size=len(last),
    )
