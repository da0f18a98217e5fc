"""The accuracy gate, shared by pytest and `quantgate compare`. The item is the unit."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import ndtri

from quantgate.config.task_spec import AccuracyRule
from quantgate.verdicts.gate import Judgement
from quantgate.verdicts.statistics import Paired, paired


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
    is_suspect: bool


def mean_score(runs: Sequence[Score]) -> Score:
    return Score(math.fsum(run.value for run in runs) / len(runs), min(runs).outcome)


@dataclass(frozen=True)
class Standard:
    """The rule, as it applies to one comparison."""

    rule: AccuracyRule
    # The drop that the variant is allowed. The rule's own drops count from there.
    tolerated: float = 0.0
    # The test's share of the matrix's false alarms.
    level: float = 1.0

    @property
    def alpha(self) -> float:
        return min(self.rule.alpha, self.level)

    def is_beyond(self, found: Paired, alpha: float) -> bool:
        # The allowance is for rounding: 5 items of 500 are a whole point.
        return found.p_value < alpha and found.drop - self.tolerated >= self.rule.min_drop - 1e-12


def compare_scores(
    reference: Mapping[str, Score], new: Mapping[str, Score], standard: Standard
) -> Comparison:
    """Over the items of `new`, all of which `reference` must have."""
    ids = sorted(new)
    before = [reference[id_].value for id_ in ids]
    found = paired(before, [new[id_].value for id_ in ids], standard.tolerated)
    fall = {id_: reference[id_].value - new[id_].value for id_ in ids}
    fallen = sorted((id_ for id_ in ids if fall[id_] > 0), key=lambda id_: -fall[id_])
    causes = {
        "right_to_wrong": dict(Counter(new[id_].outcome for id_ in fallen)),
        "wrong_to_right": dict(Counter(reference[id_].outcome for id_ in ids if fall[id_] < 0)),
    }
    # Worth more data: it would fail as the only check, and is not overwhelming among many.
    suspect = standard.is_beyond(found, standard.rule.alpha) and not (
        standard.level >= standard.rule.alpha or found.p_value < standard.level / 10
    )
    return Comparison(_judge(found, before, standard), found, causes, fallen, suspect)


def blind_spot(reference: Sequence[float], standard: Standard) -> Judgement | None:
    """Set if a model that gets nothing right would not fail against this reference."""
    dead = paired(reference, [0.0] * len(reference), standard.tolerated)
    if standard.is_beyond(dead, standard.alpha):
        return None
    advice = "use an easier task or a higher max_tokens"
    if dead.reference > standard.tolerated + standard.rule.min_drop:
        needed = _flips_to_fail(standard.alpha) / (dead.reference - standard.tolerated)
        advice = f"it takes at least {max(1, math.ceil(needed) - dead.n)} more items"
    return Judgement(
        "inconclusive",
        f"the reference scores {dead.reference:.1%} on {dead.n} items, too little to tell a dead "
        f"model from it: {advice}",
        "nothing, however large the drop",
    )


def _judge(found: Paired, reference: Sequence[float], standard: Standard) -> Judgement:
    low, high = found.interval
    figure = (
        f"{found.new:.1%} against {found.reference:.1%} on {found.n} items: a drop of "
        f"{100 * found.drop:.1f} points [{100 * low:.1f}, {100 * high:.1f}]"
        + (f" where {100 * standard.tolerated:g} are tolerated" if standard.tolerated else "")
        + f", p = {found.p_value:.2g}"
    )
    could_see = f"a drop of {100 * _smallest_seen(found, standard):.1f} points"
    if standard.is_beyond(found, standard.alpha):
        return Judgement("fail", figure, could_see)
    if blind := blind_spot(reference, standard):
        return blind
    most = standard.tolerated + standard.rule.max_drop
    if standard.is_beyond(found, standard.rule.alpha):
        doubt = f"Alone that would fail, but this matrix takes p < {standard.alpha:.2g}"
        more = _items_to_fail(found, standard)
    elif high >= most:
        doubt = f"A drop of {100 * most:g} points is not ruled out"
        more = min(_items_to_fail(found, standard), _items_to_pass(found, most))
    else:
        return Judgement("pass", figure, could_see)
    reason = (
        f"{figure}. {doubt}: about {max(1, math.ceil(more) - found.n)} more items would decide it"
    )
    return Judgement("inconclusive", reason, could_see)


def _smallest_seen(found: Paired, standard: Standard) -> float:
    """The drop that would fail four times in five, at this run's noise."""
    by_noise = float(ndtri(1 - standard.alpha) + ndtri(0.8)) * found.standard_error
    by_count = _flips_to_fail(standard.alpha) / found.n
    return min(standard.tolerated + max(standard.rule.min_drop, by_noise, by_count), 1.0)


def _flips_to_fail(alpha: float) -> int:
    """With none the other way."""
    return math.floor(-math.log2(alpha)) + 1


def _items_to_fail(found: Paired, standard: Standard) -> float:
    """If the flips keep their rates."""
    over = found.drop - standard.tolerated
    if over <= 0 or over < standard.rule.min_drop - 1e-12:
        return math.inf
    by_noise = found.n * (float(ndtri(1 - standard.alpha)) * found.standard_error / over) ** 2
    return max(by_noise, _flips_to_fail(standard.alpha) / over)


def _items_to_pass(found: Paired, most: float) -> float:
    high = found.interval[1]
    if found.right_to_wrong + found.wrong_to_right == 0:
        # With no flips the width falls as 1/n, not as its root.
        return found.n * high / max(1 - high, 1e-9) * (1 / most - 1)
    return found.n * ((high - found.drop) / max(most - found.drop, 1e-4)) ** 2
