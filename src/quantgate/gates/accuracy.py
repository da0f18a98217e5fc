"""The accuracy gate, shared by pytest and `quantgate compare`. The item is the unit."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantgate.gates.paired import Paired, paired
from quantgate.gates.verdict import Judgement
from quantgate.matrix.task_spec import AccuracyRule


class Score(NamedTuple):
    """One item. Several runs of it are one mean."""

    value: float
    # Its worst run's.
    outcome: str


@dataclass(frozen=True)
class Comparison:
    judgement: Judgement
    statistics: Paired
    # The outcome on the worse side of each flip, counted.
    causes: dict[str, dict[str, int]]
    # The ids of the items that fell, the furthest first.
    fallen: list[str]


def mean_score(runs: Sequence[Score]) -> Score:
    return Score(math.fsum(run.value for run in runs) / len(runs), min(runs).outcome)


def compare_scores(
    reference: Mapping[str, Score], new: Mapping[str, Score], rule: AccuracyRule
) -> Comparison:
    """Over the items of `new`, all of which `reference` must have."""
    ids = sorted(new)
    before = [reference[id_].value for id_ in ids]
    found = paired(before, [new[id_].value for id_ in ids])
    fall = {id_: reference[id_].value - new[id_].value for id_ in ids}
    fallen = sorted((id_ for id_ in ids if fall[id_] > 0), key=lambda id_: -fall[id_])
    causes = {
        "right_to_wrong": dict(Counter(new[id_].outcome for id_ in fallen)),
        "wrong_to_right": dict(Counter(reference[id_].outcome for id_ in ids if fall[id_] < 0)),
    }
    return Comparison(_judge(found, before, rule), found, causes, fallen)


def blind_spot(reference: Sequence[float], rule: AccuracyRule) -> Judgement | None:
    """Set if a model that gets nothing right would not fail against this reference."""
    dead = paired(reference, [0.0] * len(reference))
    if _has_failed(dead, rule):
        return None
    return Judgement(
        "inconclusive",
        f"the reference scores {dead.reference:.1%} on {dead.n} items, too little to tell a dead "
        "model from it: use more items, an easier task or a higher max_tokens",
    )


def _has_failed(found: Paired, rule: AccuracyRule) -> bool:
    # The allowance is for rounding: 5 items of 500 are a whole point.
    return found.p_value < rule.alpha and found.drop >= rule.min_drop - 1e-12


def _judge(found: Paired, reference: Sequence[float], rule: AccuracyRule) -> Judgement:
    low, high = found.interval
    figure = (
        f"{found.new:.1%} against {found.reference:.1%} on {found.n} items: a drop of "
        f"{100 * found.drop:.1f} points [{100 * low:.1f}, {100 * high:.1f}], "
        f"p = {found.p_value:.2g}"
    )
    if _has_failed(found, rule):
        return Judgement("fail", figure)
    if blind := blind_spot(reference, rule):
        return blind
    if high < rule.max_drop:
        return Judgement("pass", figure)
    return Judgement(
        "inconclusive",
        f"{figure}. A drop of {100 * rule.max_drop:g} points is not ruled out: "
        f"about {_more_items(found, rule)} more items would decide it",
    )


def _more_items(found: Paired, rule: AccuracyRule) -> int:
    """Until the interval clears `max_drop` or clears zero, if the flips keep their rates."""
    low, high = found.interval
    shrinks = (
        [(high - found.drop) / (rule.max_drop - found.drop)] if found.drop < rule.max_drop else []
    )
    if found.drop >= rule.min_drop and found.drop > 0:
        # 2.33 / 1.96: failing takes 99% on one side, where the interval has 97.5%.
        shrinks.append(1.19 * (found.drop - low) / found.drop)
    if found.right_to_wrong + found.wrong_to_right == 0:
        # With no flips the width falls as 1/n, not as its root.
        return max(1, math.ceil(found.n * high / (1 - high) * (1 / rule.max_drop - 1)) - found.n)
    return max(1, math.ceil(found.n * min(shrinks) ** 2) - found.n)
