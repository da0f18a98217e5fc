"""What a gate decides."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["pass", "fail", "inconclusive", "invalid", "skipped"]
WORST_FIRST: tuple[Verdict, ...] = ("fail", "invalid", "inconclusive", "skipped", "pass")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    # One line, with the figure that decided it.
    reason: str
    # The smallest regression that would have been caught.
    could_see: str = ""


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index)


def combine(judgements: Iterable[Judgement]) -> Judgement:
    """The worst verdict, with the reason of every gate that reached it."""
    judged = list(judgements)
    verdict = worst(judgement.verdict for judgement in judged)
    reasons = (j.reason for j in judged if j.verdict == verdict and j.reason)
    return Judgement(
        verdict, "; ".join(reasons), "; ".join(j.could_see for j in judged if j.could_see)
    )
