"""The promises made to users of the first release (ac342f5): their files open, their code runs.

Everything under `v1/` was written by or for that release, and stays as it is for good. These tests
use the public surface alone.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from quantgate.cli.main import main
from quantgate.speed.metrics import REVISIONS

V1 = Path(__file__).with_name("v1")
OPTIONS = {
    line.split()[0]: line.split()[1:] for line in (V1 / "options.txt").read_text().splitlines()
}
WALL_CLOCK = ("harness_overhead", "load_seconds")
GENERATED = {
    "gsm8k_run0.jsonl": ["--task=gsm8k", "--limit=8"],
    "en-hi/outputs.jsonl": ["--task=translation"],
    "greedy.jsonl": ["--task=greedy", "--data=data/prompts.txt"],
    "health.jsonl": ["--task=health_literacy", "--data=data/health.json", "--name=health"],
}


@pytest.fixture
def gate(pytester, monkeypatch, tiny_tokenizer):
    """Runs pytest in a copy of the stored project, and returns the checks that it made."""
    shutil.copytree(V1 / "project", pytester.path, dirs_exist_ok=True)
    shutil.copy(V1 / "surface.py", pytester.path)
    pytester.makeini("[pytest]\naddopts = --import-mode=importlib -p no:hypothesispytest")
    monkeypatch.syspath_prepend(pytester.path / "site")
    monkeypatch.setenv("PYTHONPATH", str(pytester.path / "site"))

    def gate(*args, status=0):
        assert pytester.runpytest_inprocess(*args).ret == status
        return checks("quantgate-results")

    return gate


def checks(folder):
    stored = json.loads(Path(folder, "results.json").read_text())
    return {(c["quantization"], c["kind"], c["workload"]): c for c in stored["checks"]}


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_its_snapshots_give_the_same_verdicts_and_figures_and_are_left_alone(gate):
    before, then = contents("snapshots"), checks("results")
    now = gate("gates.py", "--qg-history=unused")
    assert now.keys() == then.keys()
    for key, old in then.items():
        assert old.keys() <= now[key].keys()
        for field in ("id", "variant", "reference", "verdict", "changes"):
            assert now[key][field] == old[field], (key, field)
        figures = {k: v for k, v in old["metrics"].items() if k not in (*WALL_CLOCK, *REVISIONS)}
        assert {name: now[key]["metrics"][name] for name in figures} == pytest.approx(figures)
    assert contents("snapshots") == before


def test_its_snapshots_still_catch_a_worse_build(gate):
    worse = ["--qg-quant=nf4", "--qg-arg=noise=1.0", "--qg-arg=wrong=20"]
    found = gate("gates.py", "-k", "drift or gsm8k", *worse, status=1)
    assert [check["verdict"] for check in found.values()] == ["fail", "fail"]


def test_its_scores_are_paired_with_those_of_its_own_grader_until_recorded_again(gate):
    # Its grader took the last of two boxes. Today's takes them as one answer, which is wrong.
    engine = Path("site/abacus.py")
    hedge = (
        r'text = ("\\boxed{-1},\\boxed{%s}" if first % 2 else "%s") % text'
        + "\n        tokens = (*"
    )
    engine.write_text(engine.read_text().replace("tokens = (*", hedge))
    for check in gate("gates.py", "-k", "gsm8k").values():
        assert (check["verdict"], check["metrics"]["score"]) == ("pass", 1)
        assert "grade" in " ".join(check["notes"])
    gate("gates.py", "-k", "gsm8k", "--snapshot-update")
    for check in gate("gates.py", "-k", "gsm8k").values():
        assert (check["verdict"], check["metrics"]["score"]) == ("pass", 0.5)
        assert "grade" not in " ".join(check["notes"])


def test_its_history_still_gates_speed(gate):
    def speed(*args, **status):
        [check] = gate("gates.py", "-k", "throughput and nf4", *args, **status).values()
        return check

    # A history is filed under the processor that made it, so it is given this machine's name.
    hardware = speed("--qg-history=unused")["timing"]["hardware"]
    for file in Path("history").iterdir():
        file.write_text(re.sub(r'"beads; .*"', lambda _: json.dumps(hardware), file.read_text()))
    assert speed("--qg-arg=seconds=1.5", status=1)["verdict"] == "fail"
    assert speed()["verdict"] == "pass"


def test_its_results_and_shards_are_reported_and_merged(gate):
    assert main(["merge", "shards", "--out=merged"]) == 0
    assert len(checks("merged")) == 2
    outputs = ["--html=r.html", "--markdown=r.md", "--csv=r.csv"]
    assert main(["report", "history", "results", *outputs]) == 0
    assert len(Path("r.csv").read_text().splitlines()) == 1 + 3 * 2 + len(checks("results"))
    assert f"{checks('results')['nf4', 'drift', 'default']['metrics']['kl']:.4f}" in (
        Path("r.html").read_text()
    )


@pytest.mark.parametrize("name", GENERATED)
def test_its_generation_files_resume(gate, name):
    def stable(file):
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        return [{k: v for k, v in row.items() if not k.startswith("model")} for row in rows]

    file = Path("generated/nf4", name)
    whole, (*kept, _) = stable(file), file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(kept))
    assert main(["generate", "--quant=nf4", "--out=generated/nf4", *GENERATED[name]]) == 0
    assert file.read_bytes().startswith(b"".join(kept))
    assert [row.keys() for row in stable(file)] == [row.keys() for row in whole]
    assert stable(file)[-1]["n_tokens"] == whole[-1]["n_tokens"]


def test_its_generation_files_are_scored_and_compared(gate, capsys):
    def output(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    graded = output("score", "--task=gsm8k", "generated/nf4/gsm8k_run0.jsonl").splitlines()
    assert [json.loads(line)["outcome"] for line in graded] == ["correct"] * 8
    references = "--references=generated/bf16/en-hi/outputs.tsv"
    graded = output("score", "--task=translation", references, "generated/nf4/en-hi/outputs.tsv")
    assert [json.loads(line)["score"] for line in graded.splitlines()] == [1] * 8
    graded = output("score", "--task=health_literacy", "generated/nf4/health.jsonl")
    assert json.loads(graded)["outcome"] == "unparsed"
    found = json.loads(output("compare", "generated/bf16", "generated/nf4", "--json"))
    assert found.keys() >= {"verdict", "right_to_wrong", "wrong_to_right", "p_value", "interval"}
    assert (found["n"], found["drop"]) == (8, 0)
    greedy = (f"generated/{name}/greedy.json" for name in ("bf16", "nf4"))
    assert json.loads(output("compare", *greedy, "--json"))["exact_match"] == "8/8"


def test_its_fixtures_and_names_work(gate):
    assert len(gate("surface.py", "--qg-history=unused")) == 10


def test_an_engines_refusal_is_still_a_skip(gate):
    found = gate("gates.py", "-k", "drift", "--qg-quant=bf16,fp16")
    assert [check["verdict"] for check in found.values()] == ["pass", "skipped"]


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
