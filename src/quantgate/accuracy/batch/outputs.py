"""Output files: rows with a meta file. Resumes and grades them, and says which may be averaged.

# Generation files

`NAME_meta.json`, of the format `quantgate-generation`, holds each run's settings. Every JSON Lines
row has `problem_id`, `n_tokens` and `finish_reason`, and for a reasoning model its
`reasoning_marks`.

- `TASK_runN.jsonl`, from run 0: `question`, `gold_answer`, `model`, `quantization`, `output`,
  `time_seconds`, `tokens_per_second` and `batch_wall_seconds`. `time_seconds` is the batch's time
  divided evenly, so it is no latency. `score` adds `extracted`, `correct`, `outcome` and `grader`.
- For `tool_calls`: `question`, `schemas`, `gold_calls`, `output`, and `calls`, which is null if
  they do not parse.
- For lm-eval: `subtask`, `doc_id`, `outcome`, `metrics` with any `weights`, `labels` and
  `lower_is_better`, and `output` or `loglikelihoods`.
- `SRC-TGT/outputs.tsv`: `model_path`, `input`, `input_token_length`, `output`,
  `output_token_length` and `meta`. `outputs.jsonl` beside it is verbatim.
- For health literacy, `MODEL_INPUT_TIME.jsonl` or `--name`: `row_index`, `doc_id`, `gold_label`,
  `source_lang`, `summary_text`, `input_text`, `subclaims`, `prediction` and `generated_text`.
- `greedy.json`: `{NAME: {"text": ..., "token_ids": [...] or null}}`.
- The comparison of two of those: `label`, `prompts`, `exact_match` (as `"3/12"`),
  `mean_prefix_kept`, and `detail`, whose rows have `prompt`, `exact`, `common_prefix_chars` and
  `ref_chars`. If it does not pass, also `verdict` and `reason`.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from quantgate.accuracy.tasks.base import MARKS, Task
from quantgate.config.variant import portable_name
from quantgate.data.layouts import Row
from quantgate.data.stored import damaged, read_stored
from quantgate.data.thinking import unopened_mark
from quantgate.errors import InputError, trying_to
from quantgate.files import shown
from quantgate.ownership import Output
from quantgate.store.snapshots import changes

FORMAT, VERSION = "quantgate-generation", 1
ELSEWHERE = "Choose another --out."
_OWN_TO_A_RUN = ("run", "seed")


class Meta(msgspec.Struct, kw_only=True):
    """How a run was made. It is stored as `NAME_meta.json`, beside the rows."""

    format: str = FORMAT
    version: int = VERSION
    quantgate: str
    started: str
    finished: str | None = None
    rows: int
    # Everything that affects the answers. A run resumes only if these are unchanged.
    settings: dict[str, Any]
    # For the record: versions, device and engine arguments.
    provenance: dict[str, str]

    @classmethod
    def read(cls, rows: Path) -> Self:
        return read_stored(meta_path(rows), cls, FORMAT, VERSION)

    def write(self, rows: Path) -> None:
        text = msgspec.json.format(msgspec.json.encode(self), indent=1).decode()
        Output.GENERATION.write(meta_path(rows), text + "\n")


def meta_path(rows: Path) -> Path:
    return rows.with_name(f"{rows.stem}_meta.json")


def check_resumable(path: Path, settings: dict[str, Any]) -> Meta | None:
    """The meta file of the rows in `path`, if any. Raises if it disagrees with `settings`."""
    if not path.exists() or not path.stat().st_size:
        Output.GENERATION.check_replaceable(meta_path(path))
        return None
    if not meta_path(path).exists():
        raise InputError(
            f"{shown(path)} exists with no meta file, and is not overwritten. {ELSEWHERE}"
        )
    meta = Meta.read(path)
    if changed := setting_changes(meta.settings, settings):
        raise InputError(
            f"{shown(path)} was made with other settings ({'; '.join(changed)}). {ELSEWHERE}"
        )
    return meta


def setting_changes(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """Describe each of `settings` that has another value in a meta file."""
    # Through JSON, so that a tuple equals the list that it was stored as.
    now = msgspec.json.decode(msgspec.json.encode(settings))
    return changes({key: stored.get(key) for key in now}, now)


def append_text(path: Path, text: str) -> None:
    """Add to a file, and wait until it is on the disk."""
    with trying_to(f"write {path}"), path.open("ab") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())


def keep_whole_rows(path: Path, ids: Sequence[str]) -> int:
    """Drop a last line that was cut short, and count the rest. Other damage is an error.

    A file that is missing is created.
    """
    count = size = 0
    with trying_to(f"write {path}"), path.open("a+b") as file:
        file.seek(0)
        for line in file:
            if not line.endswith(b"\n"):
                break
            try:
                in_place = msgspec.json.decode(line)["problem_id"] == ids[count]
            except (msgspec.DecodeError, LookupError, TypeError):
                in_place = False
            if not in_place:
                raise damaged(path, f"line {count + 1} is not the row that belongs there")
            count, size = count + 1, size + len(line)
        file.truncate(size)
    return count


class Peers:
    """Output files that answer the same prompts. They are examined together, at most once."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = [*dict.fromkeys(paths)]
        self._marks: list[str | None] = []

    def mark_left_open(self, task: Task) -> str | None:
        self._marks = self._marks or [_mark_left_open(task, self._paths)]
        return self._marks[0]


def graded_rows(
    task: Task, path: Path, peers: Peers | None = None, references: Mapping[str, str] | None = None
) -> Iterator[Row]:
    """Grade an output file, which is one of `peers`. `references` are by `problem_id`."""
    opened = partial((peers or Peers([path])).mark_left_open, task)
    row = None
    for record in task.read_outputs(path):
        row = record.fields
        if row.get("finish_reason") == "length" and not row.get(MARKS) and opened():
            row[MARKS] = ["", opened()]
        id_ = str(row.get("problem_id"))
        if references and id_ in references:
            row["reference"] = references[id_]
        count = row.get("n_tokens", row.get("output_token_length"))
        # In a CSV or TSV file, the token count is text.
        if isinstance(count, str) and count.strip().isdecimal() and len(count) < 12:
            row["n_tokens"] = int(count)
        yield task.grade(record)
    if row is None:
        raise InputError(f"{path} holds no rows")


def reference_answers(task: Task, path: Path) -> dict[str, str]:
    """Read the reference's answers to the items that have no gold answer, by `problem_id`."""
    rows = graded_rows(task, path) if task.falls_back_on_reference else ()
    found = ((row, task.reference_answer(row)) for row in rows if row["outcome"] != "error")
    return {str(row["problem_id"]): answer for row, answer in found if answer is not None}


def _mark_left_open(task: Task, paths: Sequence[Path]) -> str | None:
    """The mark that ends the reasoning, if these rows show that their prompts had opened it.

    For files that do not say so themselves. Most finished answers in one of them must show it.
    """
    for path in paths:
        rows = (record.fields for record in task.read_outputs(path))
        finished = (row for row in rows if row.get("finish_reason") not in ("length", "error"))
        marks = Counter(unopened_mark(str(row.get(task.graded_columns[0]))) for row in finished)
        if 2 * marks[None] <= marks.total() and marks.total():
            return next(mark for mark, _ in marks.most_common() if mark)
    return None


def unfinished(path: Path, rows: int) -> str | None:
    """A warning, if the run that wrote `path` meant it to have more rows."""
    with suppress(InputError):  # There is no meta file, or it is another tool's.
        planned = Meta.read(path).rows
        if rows < planned:
            return f"{path} has {rows} of its {planned} rows: its run did not finish."
    return None


def stored_settings(rows: Path) -> dict[str, Any]:
    """The settings in an output file's meta file. Empty if there is none, or another tool's."""
    with suppress(InputError):
        return Meta.read(rows).settings
    return {}


def conflict(stored: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """Why two runs may not be averaged, going by the settings that are known for both."""
    shared = {key: other[key] for key in other if key in stored and key not in _OWN_TO_A_RUN}
    if changed := setting_changes(stored, shared):
        return f"their settings differ ({'; '.join(changed)})"
    if "seed" in stored and stored["seed"] == other.get("seed") and stored.get("temperature"):
        return f"both are sampled with seed {stored['seed']}, so one repeats the other"
    return None


def why_mixed(models: Mapping[Path, set[str]]) -> str | None:
    """Why these files may not be averaged. `models` has the labels in each file's rows."""
    settings = {path: stored_settings(path) for path in models}
    # Each is compared with the first, the first that has settings, and the first with its seed.
    firsts: dict[object, Path] = {}
    pairs = (
        (firsts.setdefault(kind, path), path)
        for path, own in settings.items()
        for kind in ("any", *(["described", repr(own.get("seed"))] if own else []))
    )
    for left, right in (pair for pair in pairs if pair[0] != pair[1]):
        ours, theirs = models[left], models[right]
        if settings[left] and settings[right]:
            # The meta files identify the weights, whose folder may differ between machines.
            ours, theirs = ({*map(portable_name, labels)} for labels in (ours, theirs))
        if ours != theirs:
            return (
                f"{shown(left)} is from {min(ours, default='no model')} and {shown(right)} from "
                f"{min(theirs, default='no model')}, so they are not runs of one build"
            )
        if problem := conflict(settings[left], settings[right]):
            return f"{shown(left)} and {shown(right)} cannot be averaged: {problem}"
    return None


def unchecked_note(files: Sequence[Path]) -> str | None:
    """A warning for a mean over files of which only some say what they were made with."""
    unknown = [file for file in files if not stored_settings(file)]
    if not 0 < len(unknown) < len(files):
        return None
    return (
        f"{shown(unknown[0])} is averaged with the other runs unchecked: "
        f"{meta_path(unknown[0]).name} is missing or cannot be read."
    )
