"""Reads what lm-eval writes with `--log_samples`: one task's file, or a folder of them."""

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantgate.accuracy.batch.compare import NotPaired, Scores, is_blank
from quantgate.accuracy.scores import named_score
from quantgate.accuracy.tasks.metrics import is_usually_lower_better, metric_name, read_metric
from quantgate.data.layouts import Row
from quantgate.data.records import read_records
from quantgate.errors import InputError, nearest
from quantgate.files import read_json_object

_FILE = re.compile(r"samples_(.+?)(?:_(\d{4}-\d\d-\d\dT[\d.-]+))?\.jsonl")
# For files from before lm-eval listed each row's metrics.
_USUAL_METRICS = ("exact_match", "acc", "acc_norm", "perplexity", "word_perplexity")
_COLUMNS = ("doc_id",)


class MetricChoice(NamedTuple):
    """The metrics that `--metric` and `--filter` select."""

    metric: str | None = None
    filter: str | None = None

    def includes(self, name: str) -> bool:
        metric, _, filter_name = name.partition(",")
        return self.metric in (None, metric, name) and self.filter in (None, filter_name or "none")


def is_samples(path: Path) -> bool:
    if path.is_dir():
        return any(_FILE.fullmatch(file.name) for file in path.rglob("samples_*.jsonl"))
    first = next(read_records(path, _COLUMNS), None)
    return bool(first and {"filtered_resps", "doc_id"} <= first.fields.keys())


def read_samples(path: Path, choice: MetricChoice, warn: Callable[[str], None]) -> Scores:
    """Read the items' scores from a file or a folder. A folder's tasks make one table."""
    scores, offered = Scores(), set[str]()
    for task, file in (_newest_files(path, warn) if path.is_dir() else {"": path}).items():
        directions = _directions(file)
        rows, passes = 0, Counter[str]()
        for rows, (place, row) in enumerate(read_records(file, _COLUMNS), 1):  # noqa: B007
            if "doc_id" not in row:
                raise InputError(f"{place} has no doc_id, so it is not one of lm-eval's samples")
            # Older versions name no filter, and write all the items once for each.
            passes[str(row["doc_id"])] += 1
            number = passes[str(row["doc_id"])]
            filter_name = str(row.get("filter", f"filter-{number}" if number > 1 else "none"))
            listed = [*map(str, row.get("metrics") or (m for m in _USUAL_METRICS if m in row))]
            if choice.metric and choice.metric in row and choice.metric not in listed:
                listed.append(choice.metric)
            for metric in listed:
                name = metric_name(metric, filter_name)
                offered.add(name)
                if choice.includes(name):
                    _add(scores, place, task, row, name)
                    if not directions.get(metric, not is_usually_lower_better(metric)):
                        scores.table.lower_is_better.add(name)
        if not rows:
            raise NotPaired(f"{file} holds no rows")
    if not scores.table.metrics and scores.unjudged:
        raise NotPaired(f"in {path}, no item has a score on {', '.join(sorted(scores.unjudged))}")
    if not scores.table.metrics:
        wanted = choice.metric or choice.filter or "acc"
        what = "filter" if choice.filter and not choice.metric else "metric"
        raise InputError(f"{path} has no {what} {wanted!r}. {nearest(wanted, offered)}")
    return scores


def _add(scores: Scores, place: str, task: str, row: Row, name: str) -> None:
    metric = name.partition(",")[0]
    if metric not in row:
        raise InputError(f"{place} lists the metric {metric!r}, and has no value for it")
    is_text = metric in ("bleu", "chrf", "chrf++", "ter")
    logged = row[metric] if is_text else _as_numbers(row[metric])
    if logged is None:
        raise NotPaired(f"{place}: {metric} is null, which is no score")
    reading = read_metric(name, logged)
    if reading is None:
        scores.unjudged.add(name)
        return
    if not math.isfinite(reading.value):
        raise NotPaired(f"{place}: {metric} is {reading.value}, which is no score")
    outcome = "scored"
    if "resps" in row and is_blank(row["resps"]):
        outcome = "empty"
    elif row.get("filtered_resps") == ["[invalid]"]:
        outcome = "unparsed"
    id_ = f"{task}/{row['doc_id']}" if task else row["doc_id"]
    score = named_score(reading.value, outcome, reading.weight, reading.labels)
    scores.add(place, id_, {name: score}, row, task)


def _as_numbers(logged: object) -> object:
    """A value may have been logged as text, as NumPy's booleans once were."""
    if isinstance(logged, list):
        return [*map(_as_numbers, logged)]
    if isinstance(logged, str):
        with suppress(ValueError):
            return float({"true": "1", "false": "0"}.get(logged.strip().lower(), logged))
    return logged


def _newest_files(folder: Path, warn: Callable[[str], None]) -> dict[str, Path]:
    """The newest file of each task. lm-eval adds each run's files to those that are there."""
    found: dict[str, list[Path]] = {}
    for file in sorted(folder.rglob("samples_*.jsonl"), key=lambda file: file.name):
        if match := _FILE.fullmatch(file.name):
            found.setdefault(match[1], []).append(file)
    for task, files in found.items():
        places = sorted({file.parent for file in files})
        if len(places) > 1:
            raise InputError(f"{task} is in both {places[0]} and {places[1]}: name one of them")
        if len(files) > 1:
            warn(f"{folder} has {len(files)} runs of {task}. The last is used: {files[-1].name}")
    return {task: files[-1] for task, files in found.items()}


def _directions(samples: Path) -> dict[str, bool]:
    """`higher_is_better` by metric, from the results file of the same run if it is there."""
    match = _FILE.fullmatch(samples.name)
    if not match:
        return {}
    results = samples.with_name(f"results_{match[2]}.json")
    document = read_json_object(results)
    try:
        stated = document.get("higher_is_better", {}).get(match[1], {})
        return {metric: value for metric, value in stated.items() if isinstance(value, bool)}
    except AttributeError:
        raise InputError(f"{results} is not one of lm-eval's results files") from None
