"""A task's scores: as a snapshot holds them, without the questions, and as gates compare them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from msgspec import Meta, Struct, structs, to_builtins

from quantgate.accuracy.tasks.metrics import AGREEMENTS, GOLD_PROBABILITY, RIGHT_CALL, is_perplexity
from quantgate.data.stored import compact, damaged
from quantgate.files import digest
from quantgate.store.migrations import FormatName, read_migrated
from quantgate.store.snapshots import Summary, WorkloadFingerprint, document, summary_of

REFERENCE: FormatName = "quantgate-task-reference"
ACCEPTED: FormatName = "quantgate-task-accepted"


class ItemScores(Struct, frozen=True, omit_defaults=True):
    id: str
    # Of the prompt's token ids and the gold answer.
    hash: str
    # One of each for every run. An item with named `metrics` has no `scores`.
    scores: list[Annotated[float, Meta(ge=0, le=1)]]
    outcomes: Annotated[list[str], Meta(min_length=1)]
    # The reference's answer, kept only where the data has none to score against.
    output: str | None = None
    # Means over the runs: the tokens in an answer, and each metric with any weight other than 1.
    tokens: Annotated[float, Meta(ge=0)] | None = None
    metrics: dict[str, float] = {}
    weights: dict[str, Annotated[float, Meta(ge=0)]] = {}
    # For F1 and MCC: the gold class and the chosen one.
    labels: tuple[int, ...] = ()
    # Its subtask, in a group.
    part: str = ""


class TaskScores(Struct, frozen=True):
    # Its `prompts` are left empty: each item carries its own hash.
    fingerprint: WorkloadFingerprint
    # In an accepted file, a hash of the reference's items.
    reference: str | None
    provenance: dict[str, str]
    items: list[ItemScores]

    @classmethod
    def read(cls, path: Path, name: FormatName) -> Self:
        stored = read_migrated(path, cls, name)
        if len({item.id for item in stored.items}) != len(stored.items) or not stored.items:
            raise damaged(path, "its items are missing or repeated")
        if any(len(i.scores) != (0 if i.metrics else len(i.outcomes)) for i in stored.items):
            raise damaged(path, "its scores and outcomes do not line up")
        return stored

    @property
    def hash(self) -> str:
        """The hash by which an accepted snapshot names its reference."""
        return digest(to_builtins([self.fingerprint, self.items]))

    def lost_runs(self, runs: int) -> str | None:
        """The difference, if `runs` sampled runs are fewer than it holds, and so can see less."""
        stored = len(self.items[0].outcomes)
        is_sampled = self.fingerprint.sampling.get("temperature")
        return f"runs: {stored} -> {runs}" if is_sampled and runs < stored else None

    @property
    def summary(self) -> Summary:
        """It has the mean of each metric over the items."""
        means = {
            name or "score": math.fsum(score.value for score in column.values()) / len(column)
            for name, column in ScoreTable.of(self.items).metrics.items()
        }
        return summary_of({**means, "items": len(self.items)}, self.provenance)

    def text(self, name: FormatName) -> Iterator[str]:
        head = {"summary": self.summary, **structs.asdict(self)}
        del head["items"]
        return document(name, head, "items", map(compact, self.items))

    def differences(self, fingerprint: WorkloadFingerprint, hashes: dict[str, str]) -> list[str]:
        """Why a run is not comparable with this. It may have fewer items, but no others."""
        stored = {item.id: item.hash for item in self.items if item.id in hashes}
        ours = structs.replace(self.fingerprint, prompts=stored)
        return ours.differences(structs.replace(fingerprint, prompts=hashes))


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
