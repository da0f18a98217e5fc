"""From a matrix file and options to tasks."""

import re
import subprocess
import sys

import pytest
import tomli_w

from quantgate import InputError
from quantgate.accuracy.tasks.registry import matrix_tasks
from quantgate.config.matrix import load_matrix
from quantgate.config.selection import Selection, TaskOptions

PAIRS = {"name": "translation", "data": "org/pairs", "tgt": ["hi", "Tamil"]}
OWN = {"name": "mine", "data": "org/mine", "template": "{q}", "scorer": "exact"}


@pytest.fixture
def load(tmp_path):
    def load(*tasks, drift=({},), options=()):
        variants = [{"model": "org/m", "quantization": "bf16"}]
        matrix = {"variants": variants, "tasks": tasks, "drift": drift}
        (tmp_path / "m.toml").write_text(tomli_w.dumps(matrix))
        selection = Selection(tasks=TaskOptions(*options))
        return matrix_tasks(load_matrix(tmp_path / "m.toml", selection))

    return load


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([{"name": "gsm8k", "shot": 1}], "key 'shot' in tasks #1. Did you mean 'shots'?"),
        ([OWN, {"name": "gsm8k", "limit": 0}], "tasks #2, limit: Expected `int` >= 1"),
        ([{"limit": 1}], "missing required field `name`"),
        ([{"name": ["a"]}], "tasks #1, name: Expected `str`"),
        ([{"name": "gsm8"}], "task 'gsm8': it is not built in. Did you mean 'gsm8k'?"),
        ([{"name": "a", "task": "own"}], "task 'a': 'own' is not a built-in task"),
        ([{**PAIRS, "shots": 1}], "`shots` does not apply to it"),
        ([{**PAIRS, "tgt": "en"}], "two different languages"),
        ([{"name": "health_literacy"}], "it needs `data`"),
        ([{**OWN, "template_file": "t"}], "`template` or `template_file`, not both"),
        ([{**OWN, "scorer": "exakt"}], "Did you mean 'exact'?"),
        ([OWN, {**OWN, "name": "Mine"}], "two tasks have one name"),
        ([{**OWN, "name": "Default"}], "a task and a drift workload are both named 'default'"),
    ],
)
def test_mistakes_name_the_file_and_the_place(load, tasks, message):
    with pytest.raises(InputError, match=rf"m\.toml: .*{re.escape(message)}"):
        load(*tasks)


def test_a_table_is_one_task_for_each_language_pair(load):
    found = load({**PAIRS, "shots": 0, "data_config": "{src}-{tgt}"})
    assert {name: task.spec.data_config for name, task in found.selected.items()} == {
        "translation-en-hi": "en-hi",
        "translation-en-ta": "en-ta",
    }


def test_tasks_that_are_left_out_are_counted_and_their_files_are_not_needed(load):
    found = load({**PAIRS, "data": "gone.txt"}, OWN, options=[["mine"]])
    assert (list(found.selected), found.count) == (["mine"], 3)


def test_paths_are_relative_to_the_file_or_to_where_the_option_was_typed(load, tmp_path):
    options = [[], {"template_file": "t.txt"}, tmp_path / "sub"]
    spec = load({**OWN, "scorer": "s.py:f"}, options=options).selected["mine"].spec
    assert (spec.template, spec.template_file) == (None, str(tmp_path / "sub" / "t.txt"))
    assert spec.scorer == f"{tmp_path}/s.py:f"


def test_a_drift_workload_names_one_public_task(load):
    found = load(PAIRS, drift=[{"task": "translation-en-ta"}])
    assert found.for_drift["default"].spec.tgt == "ta"
    for name, message in [("translation", "such as 'translation-en-hi'"), ("gpqa", "published")]:
        with pytest.raises(InputError, match=message):
            load(PAIRS, drift=[{"task": name}])


def test_importing_every_task_loads_no_heavy_library():
    code = "import sys, quantgate.accuracy.tasks.registry; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"datasets", "math_verify", "numpy", "sacrebleu", "scipy", "torch"}.isdisjoint(loaded)
