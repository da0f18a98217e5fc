"""The verdicts of the real gates on bare figures, for the replay and the simulations."""

import numpy as np
from support.timings import interleaved

from quantgate import Completion
from quantgate.accuracy.drop import DropTest, compare_scores
from quantgate.accuracy.scores import Score
from quantgate.drift.gates import judge
from quantgate.drift.limits import Baseline
from quantgate.drift.metrics import Divergence, PromptDrift
from quantgate.drift.noise import Noise
from quantgate.drift.snapshot import Accepted, AcceptedPrompt
from quantgate.speed.history_gates import Run, yardstick_gates
from quantgate.speed.paired_gates import Costs, slowdown_gate
from quantgate.verdicts.check import overall, worst
from quantgate.verdicts.thresholds import (
    POOLED_WEIGHT,
    SINGLE_TEST_LEVELS,
    Thresholds,
    share_false_alarms,
)

__all__ = ["interleaved", "worst"]

ALONE = SINGLE_TEST_LEVELS
# 20 drift checks, 20 timings against history and five tasks on two builds, all of them quantized.
NIGHT = share_false_alarms(
    {"drift": 20 * 3, "speed": 20 * 2, "accuracy": 2 * (5 + POOLED_WEIGHT) * 2}, 0.01
)


def drift(rows, noise, is_weight_only, levels):
    """Each row has a prompt's tokens, accepted KL, KL, own shift, decoded tokens and decode gap."""
    answer = Completion(tokens=(5,), finish_reason="length", text="text")
    prompts, accepted = [], []
    for number, (tokens, accepted_kl, kl, shift, decoded, gap) in enumerate(rows):
        even, gaps = np.full(int(tokens), 1 / tokens), np.full(int(decoded), gap / decoded)
        forced = Divergence(kl * even, even, even > 0)
        prompts.append(
            PromptDrift(str(number), (), answer, answer, forced, shift * even, gaps, gaps, 20)
        )
        accepted.append(
            AcceptedPrompt(str(number), accepted_kl / tokens, 1, None, "", [0.0] * len(even))
        )
    baseline = Baseline(
        accepted=Accepted("", {}, noise["decode_gap"], accepted),
        noise={"": Noise(**noise)},
        decode_gaps={"": noise["decode_gap"]},
        is_weight_only=is_weight_only,
    )
    return overall(
        judge(prompts, baseline, Thresholds(kl=0.5 if is_weight_only else 0.15, levels=levels))
    )


def accuracy(items, down, up, step, tolerated, level):
    """Of a reference that has three quarters right, some items fall by `step` and some rise."""
    before = [0] * up + [1] * round(0.75 * items)
    before += [0] * (items - len(before))
    now = [step] * up + [1 - step] * down + before[up + down :]
    sides = ({str(at): Score(one, "") for at, one in enumerate(side)} for side in (before, now))
    test = DropTest(Thresholds(levels={"accuracy": level}), tolerated)
    return compare_scores(*sides, test).gate.verdict


def pairs(costs):
    return slowdown_gate(Costs(costs), Thresholds(max_pairs=max(40, *map(len, costs)))).verdict


def history(past, tonight, levels):
    """Each run is the cost of a round, followed by those of the yardstick's parts."""
    past, tonight = ([Run(run[0], tuple(run[1:])) for run in runs] for runs in (past, tonight))
    return overall(yardstick_gates([past], tonight, True, Thresholds(levels=levels)))
