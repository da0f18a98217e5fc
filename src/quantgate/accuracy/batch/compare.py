"""Reads graded rows for `quantgate compare`, and checks that two sets of them can be paired."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from quantgate.accuracy.batch.outputs import setting_changes, stored_settings, why_mixed
from quantgate.accuracy.scores import Score, ScoreTable, mean_score, mostly_empty, named_score
from quantgate.accuracy.tasks.base import model_label, score_of
from quantgate.config.sampling import Sampling
from quantgate.data.layouts import Row
from quantgate.data.records import Record, read_records
from quantgate.errors import InputError
from quantgate.files import digest

_COLUMNS = ("problem_id", "correct", "score", "outcome", "error", "question", "gold_answer")
# Where both files have one of these columns, an item must have the same value in each.
_IDENTITY = (
    "question",
    "gold_answer",
    "input",
    "reference",
    "input_text",
    "gold_label",
    "doc_hash",
    "target_hash",
)
# A run's rows, or its meta file.
_RUN_FILE = re.compile(r"((.+)_run\d+)(?:\.jsonl|_meta\.json)")


class NotPaired(InputError):
    """The two files cannot be paired, so the verdict is `invalid`."""


@dataclass
class Scores:
    """One side of a comparison."""

    table: ScoreTable = field(default_factory=ScoreTable)
    # By id, a hash of each column that says which item it is.
    identity: dict[str, dict[str, str]] = field(default_factory=dict)
    models: set[str] = field(default_factory=set)
    # The `grader` of its rows. Empty for rows that do not say.
    graders: set[str] = field(default_factory=set)
    # Every answer's score. With several runs, an item has several.
    answers: list[Score] = field(default_factory=list)
    # The metrics that give an item no score of its own.
    unjudged: set[str] = field(default_factory=set)
    runs: int = 1
    # What it was generated with. Empty if there is no meta file.
    settings: Mapping[str, Any] = field(default_factory=dict)

    def add(
        self, place: str, id_: object, scores: Mapping[str, Score], row: Row, part: str
    ) -> None:
        key, table = str(id_), self.table
        for metric, score in scores.items():
            if key in table.metrics.setdefault(metric, {}):
                raise NotPaired(f"{place}: the id {id_!r} is there twice")
            table.metrics[metric][key] = score
        if key in self.identity:
            return
        self.answers.append(next(iter(scores.values())))
        self.models.add(model_label(row))
        self.graders.add(str(row.get("grader") or ""))
        known = (name for name in _IDENTITY if row.get(name) is not None)
        self.identity[key] = {name: digest(" ".join(str(row[name]).split())) for name in known}
        if part:
            table.parts[key] = part
        if type(tokens := row.get("n_tokens")) is int and tokens >= 0:
            table.lengths[key] = tokens


def read_graded(path: Path) -> Scores:
    scores = graded_scores(read_records(path, _COLUMNS))
    if not scores.identity:
        raise NotPaired(f"{path} holds no answered rows")
    return replace(scores, settings=stored_settings(path))


def graded_scores(records: Iterable[Record]) -> Scores:
    scores = Scores()
    for place, row in records:
        outcome = str(row.get("outcome") or "").strip().lower()
        if outcome == "skipped":
            continue
        if outcome == "error" or row.get("error"):
            raise NotPaired(
                f"{place}: it holds an error in place of an answer ({row.get('error')})"
            )
        is_named = isinstance(row.get("metrics"), dict) and row["metrics"] and outcome
        if "correct" not in row and "score" not in row and not is_named:
            raise InputError(f"{place} is not graded: pass --task, or run `quantgate score` first")
        id_ = row.get("problem_id", row.get("row_index"))
        if id_ in (None, ""):
            raise NotPaired(f"{place} has no problem_id to pair it by")
        if is_named:
            found = _named_scores(place, row, outcome)
            scores.table.lower_is_better.update(row.get("lower_is_better", ()))
        else:
            value = _parse_score(place, score_of(row))
            if not outcome and "output" in row and is_blank(row["output"]):
                outcome = "empty"
            found = {"": Score(value, outcome) if outcome else named_score(value, "scored")}
        scores.add(
            place, str(id_).strip(), found, row, str(row.get("subtask", "")) if is_named else ""
        )
    return scores


def _named_scores(place: str, row: Row, outcome: str) -> dict[str, Score]:
    found = {}
    for name, value in row["metrics"].items():
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise InputError(f"{place}: the metric {name!r} must be a number, not {value!r}")
        weight = row.get("weights", {}).get(name, 1.0)
        found[name] = named_score(value, outcome, weight, row.get("labels", ()))
    return found


def run_files(folder: Path, task: str | None) -> list[Path]:
    """The `TASK_runN.jsonl` files of one task."""
    tasks: dict[str, set[Path]] = {}
    for path in sorted(folder.iterdir()):
        if match := _RUN_FILE.fullmatch(path.name):
            tasks.setdefault(match[2], set()).add(folder / f"{match[1]}.jsonl")
    if not tasks:
        raise InputError(f"{folder} holds no TASK_runN.jsonl")
    if task not in tasks and len(tasks) > 1:
        raise InputError(f"{folder} holds runs of {', '.join(tasks)}: choose one with --task")
    files = sorted(tasks.get(task or "") or next(iter(tasks.values())))
    if lost := [file for file in files if not file.exists()]:
        raise NotPaired(
            f"{lost[0]} is missing, though its meta file is there. Restore it, or remove both."
        )
    return files


def mean_of_runs(runs: dict[Path, Scores]) -> Scores:
    """Each item's mean score over several runs of one setup."""
    if problem := why_mixed({path: run.models for path, run in runs.items()}):
        raise NotPaired(f"{problem}. Move one of them to another folder.")
    (first_path, first), *rest = runs.items()
    for path, other in rest:
        check_same_items(first_path, first, path, other)
    tables = [run.table for run in runs.values()]
    means = {
        metric: {id_: mean_score([t.metrics[metric][id_] for t in tables]) for id_ in column}
        for metric, column in first.table.metrics.items()
    }
    timed = (id_ for id_ in first.table.lengths if all(id_ in t.lengths for t in tables))
    lengths = {id_: fmean(t.lengths[id_] for t in tables) for id_ in timed}
    return replace(
        first,
        table=replace(first.table, metrics=means, lengths=lengths),
        answers=[answer for run in runs.values() for answer in run.answers],
        runs=len(runs),
        settings=stored_settings(first_path),
    )


def check_evidence(reference_path: Path, reference: Scores, new_path: Path, new: Scores) -> None:
    """Raise `NotPaired` unless the two could show a drop."""
    check_same_items(reference_path, reference, new_path, new)
    check_same_sampling(reference.settings, new.settings)
    # Greedy runs repeat each other, so fewer of them show no less.
    if new.runs < reference.runs and reference.settings.get("temperature") != 0:
        raise NotPaired(
            f"{new_path} holds {new.runs} of the {reference.runs} runs that {reference_path} has, "
            "so its score is less certain. Add runs with `generate --run-offset`, or compare two "
            "files."
        )
    if problem := mostly_empty(reference.answers):
        raise NotPaired(f"{problem} in {reference_path}. Find out why, and generate it again.")


def check_same_sampling(reference: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Raise `NotPaired` if the settings of two runs show that they chose tokens in other ways."""
    keys = {key.name for key in fields(Sampling)} - {"seed"}
    known = {key: value for key, value in new.items() if key in keys and key in reference}
    if changed := setting_changes(reference, known):
        raise NotPaired(
            f"the two were generated with other settings ({'; '.join(changed)}), which can hide a "
            "drop or make one. Generate them with the same."
        )


def check_same_items(left_path: Path, left: Scores, right_path: Path, right: Scores) -> None:
    for path, ours, theirs in ((left_path, left, right), (right_path, right, left)):
        if only := sorted(ours.identity.keys() - theirs.identity.keys()):
            raise NotPaired(
                f"the items differ: {len(only)} are only in {path}, such as {only[0]!r}"
            )
    if not left.identity:
        raise NotPaired(f"{left_path} holds no answered rows")
    for metric, column in left.table.metrics.items():
        if lost := sorted(column.keys() - right.table.metrics.get(metric, {}).keys()):
            raise NotPaired(
                f"{right_path} lacks {metric or 'a score'} for {len(lost)} items of {left_path}, "
                f"such as {lost[0]!r}. To compare on another metric, pass --metric or --filter."
            )
    for id_, known in left.identity.items():
        for key in known.keys() & right.identity[id_].keys():
            if known[key] != right.identity[id_][key]:
                raise NotPaired(f"{id_!r} has another {key} in {right_path} than in {left_path}")


def is_blank(answer: object) -> bool:
    """Whether an answer holds no text. lm-eval nests its answers in lists."""
    if isinstance(answer, list):
        return bool(answer) and all(map(is_blank, answer))
    return answer is None or not str(answer).strip()


def _parse_score(place: str, value: Any) -> float:
    words = {"true": 1.0, "false": 0.0}
    try:
        number = words.get(value.strip().lower(), value) if isinstance(value, str) else value
        if 0 <= float(number) <= 1:
            return float(number)
    except (TypeError, ValueError, OverflowError):
        pass
    advice = ". Score it with --references." if value is None else ""
    raise InputError(f"{place}: a score must be true, false or from 0 to 1, not {value!r}{advice}")
