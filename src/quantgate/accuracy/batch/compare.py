"""Reads stored runs for `quantgate compare`: graded rows, lm-eval samples and greedy outputs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from quantgate.accuracy.batch.runs import stored_settings, why_mixed
from quantgate.accuracy.gates import Score, mean_score, mostly_empty
from quantgate.accuracy.tasks.base import Row, model_label, score_of
from quantgate.data.records import Record, read_records
from quantgate.errors import InputError, nearest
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


class NotComparable(InputError):
    """The two files cannot be paired, so the verdict is `invalid`."""


@dataclass
class Scores:
    """One set of items: a whole file, or one of lm-eval's filters."""

    by_id: dict[str, Score] = field(default_factory=dict)
    identity: dict[str, dict[str, str]] = field(default_factory=dict)
    models: set[str] = field(default_factory=set)
    # Every answer's score. With several runs, an item has several.
    answers: list[Score] = field(default_factory=list)
    runs: int = 1
    # Greedy runs repeat each other, so fewer of them show no less.
    is_greedy: bool = False

    def add(self, place: str, id_: object, score: Score, row: Row) -> None:
        self.models.add(model_label(row))
        if str(id_) in self.by_id:
            raise NotComparable(f"{place}: the id {id_!r} is there twice")
        self.by_id[str(id_)] = score
        self.answers.append(score)
        known = (key for key in _IDENTITY if row.get(key) is not None)
        self.identity[str(id_)] = {key: digest(" ".join(str(row[key]).split())) for key in known}


def read_scores(path: Path, metric: str | None) -> dict[str, Scores]:
    """Read a file's scores, keyed by lm-eval's filter name, or by "" for graded rows."""
    records = read_records(path, _COLUMNS)
    first = next(records, None)
    if first is None:
        raise NotComparable(f"{path} holds no rows")
    if "filtered_resps" in first.fields and "doc_id" in first.fields:
        return _lm_eval(chain([first], records), metric)
    if metric:
        raise InputError(f"--metric is for lm-eval's files, and {path} is not one")
    return {"": graded_scores(chain([first], records))}


def graded_scores(records: Iterable[Record]) -> Scores:
    scores = Scores()
    for place, row in records:
        outcome = str(row.get("outcome") or "").strip().lower()
        if outcome == "skipped":
            continue
        if outcome == "error" or row.get("error"):
            raise NotComparable(
                f"{place}: an error is no answer, right or wrong ({row.get('error')})"
            )
        if "correct" not in row and "score" not in row:
            raise InputError(f"{place} is not graded: pass --task, or run `quantgate score` first")
        id_ = row.get("problem_id", row.get("row_index"))
        if id_ in (None, ""):
            raise NotComparable(f"{place} has no problem_id to pair it by")
        value = _parse_score(place, score_of(row))
        if not outcome and "output" in row and _is_blank(row["output"]):
            outcome = "empty"
        outcome = outcome or {0.0: "wrong", 1.0: "correct"}.get(value, "scored")
        scores.add(place, str(id_).strip(), Score(value, outcome), row)
    return scores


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
        raise NotComparable(
            f"{lost[0]} is missing, though its meta file is there. Restore it, or remove both."
        )
    return files


def mean_of_runs(runs: dict[Path, Scores]) -> Scores:
    """Each item's mean score over several runs of one setup."""
    if problem := why_mixed({path: run.models for path, run in runs.items()}):
        raise NotComparable(f"{problem}. Move one of them to another folder.")
    (first_path, first), *rest = runs.items()
    for path, other in rest:
        check_same_items(first_path, first, path, other)
    means = {id_: mean_score([run.by_id[id_] for run in runs.values()]) for id_ in first.by_id}
    answers = [answer for run in runs.values() for answer in run.answers]
    is_greedy = stored_settings(first_path).get("temperature") == 0
    return Scores(means, first.identity, answers=answers, runs=len(runs), is_greedy=is_greedy)


def check_evidence(reference_path: Path, reference: Scores, new_path: Path, new: Scores) -> None:
    """Raise `NotComparable` unless the two could show a drop."""
    check_same_items(reference_path, reference, new_path, new)
    if new.runs < reference.runs and not reference.is_greedy:
        raise NotComparable(
            f"{new_path} holds {new.runs} of the {reference.runs} runs that {reference_path} has, "
            "so it can show less. Add runs with `generate --run-offset`, or compare two files."
        )
    if problem := mostly_empty(reference.answers):
        raise NotComparable(f"{problem} in {reference_path}. Find out why, and generate it again.")


def check_same_items(left_path: Path, left: Scores, right_path: Path, right: Scores) -> None:
    for path, ours, theirs in ((left_path, left, right), (right_path, right, left)):
        if only := sorted(ours.by_id.keys() - theirs.by_id.keys()):
            raise NotComparable(
                f"the items differ: {len(only)} are only in {path}, such as {only[0]!r}"
            )
    if not left.by_id:
        raise NotComparable(f"{left_path} holds no answered rows")
    for id_, known in left.identity.items():
        for key in known.keys() & right.identity[id_].keys():
            if known[key] != right.identity[id_][key]:
                raise NotComparable(
                    f"{id_!r} has another {key} in {right_path} than in {left_path}"
                )


def _lm_eval(records: Iterable[Record], metric: str | None) -> dict[str, Scores]:
    filters: dict[str, Scores] = {}
    for place, row in records:
        listed = row.get("metrics") or [key for key in ("exact_match", "acc") if key in row]
        name = metric or next(iter(listed), "")
        if name not in row or "doc_id" not in row:
            raise InputError(
                f"{place} has no metric {name!r}: pass --metric. {nearest(name, listed)}"
            )
        value = _parse_score(place, row[name])
        unparsed = row.get("filtered_resps") == ["[invalid]"]
        outcome = "correct" if value == 1 else "unparsed" if unparsed else "wrong"
        if "resps" in row and _is_blank(row["resps"]):
            outcome = "empty"
        scores = filters.setdefault(str(row.get("filter", "none")), Scores())
        scores.add(place, row["doc_id"], Score(value, outcome), row)
    return filters


def _is_blank(answer: object) -> bool:
    """Whether an answer holds no text. lm-eval nests its answers in lists."""
    if isinstance(answer, list):
        return bool(answer) and all(map(_is_blank, answer))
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
