"""The code of users of the first release (ac342f5) runs: their tests, engine, matrix and options.

Everything under `v1/` was written by or for that release, and stays as it is for good.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from quantgate.cli.main import main

V1 = Path(__file__).with_name("v1")
OPTIONS = {
    line.split()[0]: line.split()[1:] for line in (V1 / "options.txt").read_text().splitlines()
}


@pytest.fixture
def gate(release, pytester):
    """Runs pytest in a copy of the stored project, and returns the checks that it made."""
    shutil.copy(V1 / "surface.py", pytester.path)

    def gate(*args):
        assert pytester.runpytest_inprocess(*args, "--qg-allow-inconclusive").ret == 0
        return json.loads(Path("quantgate-results/results.json").read_text())["checks"]

    return gate


def test_its_tests_keep_their_ids(gate):
    then = json.loads(Path("results/results.json").read_text())["checks"]
    now = gate("gates.py", "--qg-history=new", "--qg-accept-speed", "-k", "not accuracy")
    assert [c["id"] for c in now] == [c["id"] for c in then if c["kind"] != "accuracy"]


def test_its_fixtures_and_names_work(gate):
    gate("gates.py", "--snapshot-update", "-k", "accuracy")
    assert (
        len(gate("surface.py", "--qg-history=new", "--qg-accept-speed")) == 10 + 2
    )  # With those across tasks.


def test_an_engines_refusal_is_still_a_skip(gate):
    found = gate("gates.py", "-k", "drift", "--qg-quant=bf16,fp16", "--qg-allow-skips")
    assert [check["verdict"] for check in found] == ["pass", "skipped"]


def test_every_matrix_key_is_still_accepted(gate, pytester):
    shutil.copy(V1 / "every_key.toml", "quantgate.toml")
    pytester.makepyfile(test_it="def test_it(qg_variant): pass")
    # The drift workload's task is read only when it is run, so nothing is fetched.
    result = pytester.runpytest_inprocess("gates.py", "test_it.py", "--collect-only", "-q")
    assert result.ret == 0
    result.stdout.fnmatch_lines_random(
        [
            "*test_drift[[]transformers-model-gptq-all-pair]",
            "*test_accuracy[[]vllm-model-awq-translation-en-ta]",
            "*test_throughput[[]llamacpp-model-q3_k_m-serve-c2]",
        ]
    )


@pytest.mark.parametrize("command", OPTIONS)
def test_every_option_of_every_command_is_still_there(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(OPTIONS[command]) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_every_pytest_option_is_still_there(pytester):
    listed = set(re.findall(r"--qg-[\w-]+", pytester.runpytest_inprocess("--help").stdout.str()))
    assert {f"--qg-{option[2:]}" for option in OPTIONS["run"]} <= listed
