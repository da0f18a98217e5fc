"""What a gate decides."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["pass", "fail", "inconclusive", "invalid", "skipped"]
_WORST_FIRST: tuple[Verdict, ...] = ("fail", "invalid", "inconclusive", "skipped", "pass")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    # One line, with the figure that decided it.
    reason: str


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index)


def combine(judgements: Iterable[Judgement]) -> Judgement:
    """The worst verdict, with the reason of every gate that reached it."""
    judged = list(judgements)
    verdict = worst(judgement.verdict for judgement in judged)
    return Judgement(verdict, "; ".join(j.reason for j in judged if j.verdict == verdict))
