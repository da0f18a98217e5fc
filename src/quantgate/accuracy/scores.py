"""The scores that the accuracy gates compare: one for each item, on each of a task's metrics."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from quantgate.accuracy.snapshot import ItemScores
from quantgate.accuracy.tasks.metrics import AGREEMENTS, GOLD_PROBABILITY, RIGHT_CALL, is_perplexity


class Score(NamedTuple):
    """One item's score. Several runs of it count as their mean."""

    value: float
    # The outcome of its worst run.
    outcome: str
    # What the value is a mean over, such as the words of a text.
    weight: float = 1.0
    # In classification: the gold class and the chosen one.
    labels: tuple[int, ...] = ()


# By item id.
Column = dict[str, Score]


def mean_score(runs: Sequence[Score]) -> Score:
    return min(runs)._replace(value=math.fsum(run.value for run in runs) / len(runs))


def run_scores(items: Sequence[ItemScores]) -> list[Score]:
    """The score of every answer, over all items and runs. With named metrics, its outcome alone."""
    return [
        score
        for item in items
        for score in map(Score, item.scores or [0.0] * len(item.outcomes), item.outcomes)
    ]


def mostly_empty(answers: Iterable[Score]) -> str | None:
    """Why these answers cannot be a reference, if over half are empty and wrong for it."""
    empty = [answer.outcome == "empty" and not answer.value for answer in answers]
    if 2 * sum(empty) <= len(empty):
        return None
    return f"{sum(empty)} of the reference's {len(empty)} answers are empty"


def named_score(
    value: float, outcome: str, weight: float = 1.0, labels: Sequence[int] = ()
) -> Score:
    """An answer's score on one metric, with its outcome on that metric alone."""
    if outcome in ("correct", "scored"):
        outcome = {0.0: "wrong", 1.0: "correct"}.get(value, "scored")
    return Score(value, outcome, weight, tuple(labels))


@dataclass
class ScoreTable:
    # A task with one score has it under "". An item need not have every metric.
    metrics: dict[str, Column] = field(default_factory=dict)
    lower_is_better: set[str] = field(default_factory=set)
    # By id: the subtask of each item of a group, and the mean number of tokens in its answers.
    parts: dict[str, str] = field(default_factory=dict)
    lengths: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, items: Iterable[ItemScores], lower_is_better: Iterable[str] = ()) -> Self:
        table = cls(lower_is_better={*lower_is_better})
        for item in items:
            if item.scores:
                runs = [*map(Score, item.scores, item.outcomes)]
                table.metrics.setdefault("", {})[item.id] = mean_score(runs)
            outcome = min(item.outcomes, key=lambda one: one in ("correct", "scored"))
            for name, value in item.metrics.items():
                score = named_score(value, outcome, item.weights.get(name, 1.0), item.labels)
                table.metrics.setdefault(name, {})[item.id] = score
            if item.part:
                table.parts[item.id] = item.part
            if item.tokens is not None:
                table.lengths[item.id] = item.tokens
        return table

    def is_share(self, metric: str) -> bool:
        """Whether it goes from 0 to 1 and higher is better, so that a drop is in points."""
        is_bounded = all(0 <= score.value <= 1 for score in self.metrics[metric].values())
        return is_bounded and metric not in self.lower_is_better and not is_perplexity(metric)

    def ids_by_part(self, metric: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for id_ in self.metrics[metric]:
            found.setdefault(self.parts.get(id_, ""), []).append(id_)
        return found

    def leading_metrics(self, shares: Sequence[str]) -> dict[str, str]:
        """By subtask, the one of `shares` that stands for it. Empty if it has none.

        That is the first, unless it is under half of the best, as a strict match often is.
        """
        means: dict[str, dict[str, float]] = {}
        further = (*AGREEMENTS, GOLD_PROBABILITY, RIGHT_CALL)
        for metric in (name for name in shares if name not in further):
            for part, ids in self.ids_by_part(metric).items():
                values = [self.metrics[metric][id_].value for id_ in ids]
                means.setdefault(part, {})[metric] = math.fsum(values) / len(values)
        return {
            part: next(name for name, mean in found.items() if 2 * mean >= max(found.values()))
            for part, found in means.items()
        }
