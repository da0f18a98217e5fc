"""Rows for tests: small ones of our own, and public data sets where they are at hand."""

import json
import os
from contextlib import closing
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest

from quantgate.accuracy.tasks.own import OwnTask
from quantgate.accuracy.tasks.registry import BUILT_IN
from quantgate.data.records import Record


def public(*parts):
    """A path under $QUANTGATE_TEST_DATA."""
    root = os.environ.get("QUANTGATE_TEST_DATA")
    if not root:
        pytest.skip("QUANTGATE_TEST_DATA does not name the folder of public data sets")
    return Path(root, *parts)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def sums(count):
    """In GSM8K's schema."""
    return [{"question": f"What is {n}+7?", "answer": f"#### {n + 7}"} for n in range(count)]


def science(count):
    """In GPQA's schema."""
    return [
        {
            "Question": f"A neutral atom has {n} protons. How many electrons has it?",
            "Correct Answer": f"[{n}]",
            **{f"Incorrect Answer {k}": f"[{n + k}]" for k in (1, 2, 3)},
        }
        for n in range(1, count + 1)
    ]


def task(name, **keys):
    task_type = BUILT_IN.get(name, OwnTask)
    return task_type(task_type.spec_type(name=name, **keys))


def grade(grader, output, gold, **row):
    return grader.grade(Record("here", {"output": output, "gold_answer": gold, **row}))


def installed(name, pattern):
    try:
        return sorted(metadata.distribution(name).locate_file("").glob(pattern))
    except metadata.PackageNotFoundError:
        pytest.skip(f"{name} is not installed: `tox -e test` has it")


def graded_endings(name):
    """Each row of a set of model-labelled endings, with its `outcome` by today's graders."""
    rows = read_rows(Path(__file__).parents[1] / "accuracy" / "tasks" / "endings" / f"{name}.jsonl")
    with closing(task("math500")) as math500:
        graders = {"gsm8k": task("gsm8k"), "gpqa": task("gpqa"), "math500": math500}
        for row in rows:
            if "source" in row:
                row |= _public_rows(row["source"])[row["line"] - 1]
            yield row | grade(graders[row["task"]], row["output"], row["gold_answer"])


@cache
def _public_rows(source):
    return read_rows(public(source))
