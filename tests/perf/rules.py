"""The verdicts of the real gates on bare figures, for the replay and the simulations."""

import numpy as np
from support.timings import interleaved

from quantgate import Completion
from quantgate.accuracy.drop import DropTest, compare_scores
from quantgate.accuracy.scores import Score
from quantgate.config.variant import Budget
from quantgate.core.rule import decide, worst
from quantgate.core.thresholds import (
    POOLED_WEIGHT,
    SINGLE_TEST_LEVELS,
    Thresholds,
    share_false_alarms,
)
from quantgate.drift.accepted import Accepted, AcceptedPrompt
from quantgate.drift.gates import compare
from quantgate.drift.kl import Divergence
from quantgate.drift.limits import Baseline
from quantgate.drift.metrics import PromptDrift
from quantgate.drift.noise import Noise
from quantgate.speed.paired_gates import PairTest

__all__ = ["interleaved", "worst"]

ALONE = SINGLE_TEST_LEVELS
# 20 drift checks, 20 timings against history and five tasks on two builds, all of them quantized.
TESTS = {"drift": 20 * 3, "speed": 20 * 2, "accuracy": 2 * (5 + POOLED_WEIGHT) * 2}
NIGHT = share_false_alarms(TESTS, 0.01)


def overall(gates):
    return worst(decide(gate).verdict for gate in gates)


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
            AcceptedPrompt(str(number), accepted_kl / tokens, 1, None, "", [0.0] * len(even), 20)
        )
    baseline = Baseline(
        accepted=Accepted("", {}, noise["decode_gap"], accepted),
        noise={"": Noise(**noise)},
        decode_gaps={"": noise["decode_gap"]},
        is_weight_only=is_weight_only,
    )
    budget = Budget(kl=0.5 if is_weight_only else 0.15)
    return overall(compare(prompts, baseline, Thresholds(budget=budget, levels=levels)).gates)


def accuracy(items, down, up, step, tolerated, level):
    """Of a reference that has three quarters right, some items fall by `step` and some rise."""
    before = [0] * up + [1] * round(0.75 * items)
    before += [0] * (items - len(before))
    now = [step] * up + [1 - step] * down + before[up + down :]
    sides = ({str(at): Score(one, "") for at, one in enumerate(side)} for side in (before, now))
    test = DropTest(Thresholds(levels={"accuracy": level}), tolerated=tolerated)
    return compare_scores(*sides, test).verdict


def pairs(costs):
    return overall([PairTest(costs, Thresholds(), max(40, *map(len, costs)), True).slowdown()])
