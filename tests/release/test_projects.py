"""A project goes on working after an upgrade, with the files that an earlier release wrote.

`v1/` is from release 0.1 (ac342f5) and `v0.2/` from 834e12f. What they wrote stays as it is for
good.
"""

import json
import re
import shlex
from pathlib import Path

import pytest

import quantgate
from quantgate.cli.main import main
from quantgate.speed.machine import Reading, Yardstick

both = pytest.mark.parametrize("release", ["v1", "v0.2"], indirect=True)
only_v2 = pytest.mark.parametrize("release", ["v0.2"], indirect=True)
# The task snapshots of 0.1 are from graders that have since been corrected.
TRUSTED = {"v1": ["drift", "speed"], "v0.2": ["drift", "speed", "accuracy"]}
WALL_CLOCK = ("harness_overhead", "load_seconds", "yardstick_")
REDEFINED_AFTER_V1 = ("prefill_tokens_per_second", "decode_tokens_per_second")
GENERATED = {
    "gsm8k_run0.jsonl": ["--task=gsm8k", "--limit=8"],
    "en-hi/outputs.jsonl": ["--task=translation"],
    "greedy.jsonl": ["--task=greedy", "--data=data/prompts.txt"],
    "health.jsonl": ["--task=health_literacy", "--data=data/health.json", "--name=health"],
}


def checks(folder="quantgate-results"):
    stored = json.loads(Path(folder, "results.json").read_text())
    return {(c["quantization"], c["kind"], c["workload"]): c for c in stored["checks"]}


def failed_gates(check):
    return {gate["name"] for gate in check["gates"] if gate["verdict"] == "fail"}


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture
def as_graded_then(monkeypatch):
    """Today's graders give the scripted answers the grades that those of 0.2 gave."""
    monkeypatch.setattr("quantgate.accuracy.tasks.reasoning.ReasoningTask.grader_version", 2)
    monkeypatch.setattr("quantgate.accuracy.tasks.own.EXTRACTING_VERSION", 2)


@both
@pytest.mark.usefixtures("as_graded_then")
def test_its_snapshots_give_the_same_verdicts_and_figures_and_are_left_alone(release):
    before = contents("snapshots")
    then = {key: old for key, old in checks("results").items() if old["kind"] in TRUSTED[release]}
    # What was inconclusive then is still so, and has to be allowed now.
    assert quantgate.run(
        kinds=TRUSTED[release], history="new", accept_speed=True, allow_inconclusive=True
    ).ok
    now, left_out = checks(), WALL_CLOCK + (REDEFINED_AFTER_V1 if release == "v1" else ())
    assert now.keys() == then.keys()
    for key, old in then.items():
        assert old.keys() - {"details"} <= now[key].keys()
        # Its timings had too short a history.
        for field in ("variant", "reference", "changes", *["verdict"] * (key[1] != "speed")):
            assert now[key][field] == old[field], (key, field)
        figures = {k: v for k, v in old["metrics"].items() if not k.startswith(left_out)}
        assert {name: now[key]["metrics"][name] for name in figures} == pytest.approx(figures)
    assert contents("snapshots") == before


@both
def test_its_drift_snapshots_still_catch_a_worse_build(release):
    [check] = quantgate.run(kinds=["drift"], quant="nf4", arg={"noise": 1.0}).checks
    assert "kl_regression" in check.failed_gates
    assert check.changes == ["arg.noise: unset -> 1.0"]


@only_v2
def test_scores_of_the_tasks_that_extract_an_answer_are_recorded_again(release):
    found = quantgate.run(kinds=["accuracy"], quant="nf4").checks
    stale = {check.workload for check in found if "the grading rules have changed" in check.reason}
    assert stale == {"gsm8k", "sums"}


@only_v2
@pytest.mark.usefixtures("as_graded_then")
def test_its_noise_trace_and_scores_fail_the_build_that_they_failed_then(release):
    before, worse = contents("snapshots"), {"noise": 1.0, "scale": 1.5, "wrong": 20}
    quantgate.run(kinds=["drift", "accuracy"], quant="nf4", arg=worse)
    then = {key: old for key, old in checks("red/worse").items() if old["kind"] != "speed"}
    assert checks().keys() == then.keys()
    for key, new in checks().items():
        assert (new["verdict"], failed_gates(new)) == (
            then[key]["verdict"],
            failed_gates(then[key]),
        )
    drift = "nf4", "drift", "default"
    now, was = (found[drift]["suspects"][0] for found in (checks(), then))
    assert (now["kind"], now["where"]) == (was["kind"], was["where"])
    assert contents("snapshots") == before


@only_v2
def test_its_tensors_and_accepted_files_still_show_what_changed(release):
    weights = Path("served/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    Path("served/generation_config.json").write_text('{"eos_token_id": 6}')
    [check] = quantgate.run(kinds=["drift"], quant="nf4").checks
    assert check.failed_gates == {"files"}
    assert "model.layers.1.mlp.down_proj.weight" in [one.where for one in check.suspects]


@pytest.mark.parametrize(
    "options", [{}, {"quant": "nf4"}, {"checkpoint": "tiny"}], ids=["all", "nf4", "checkpoint"]
)
def test_scores_of_a_corrected_grader_are_invalid_until_its_command_is_run(release, options):
    before = contents("snapshots")
    options = {**options, "allow_inconclusive": True}  # One of its tasks has eight items.
    found = quantgate.run(kinds=["accuracy"], **options).checks
    assert {check.verdict for check in found} == {"invalid"}
    assert all("the grading rules have changed" in check.reason for check in found)
    assert contents("snapshots") == before
    [command] = {str(check.next_steps[-1].run) for check in found}
    assert main(shlex.split(command)[1:]) == 0
    assert quantgate.run(kinds=["accuracy", "drift"], **options).ok


@both
def test_its_history_still_gates_speed_and_is_left_alone(release, monkeypatch):
    # The machine is as fast as on the last night, whatever this one is doing.
    last = json.loads(max(Path("history").iterdir()).read_text())["checks"][-1]
    reading = Reading(*(last["metrics"].get(f"yardstick_{name}", 1.0) for name in Reading._fields))
    monkeypatch.setattr(Yardstick, "read", lambda *_: reading)
    monkeypatch.setattr(Yardstick, "name", last["timing"].get("yardstick", "new"))

    def speed(**options):
        [check] = quantgate.run(kinds=["speed"], quant="nf4", **options).checks
        return check

    # A history is filed under the processor that made it, so it is given this machine's name.
    hardware = speed(history="unused").timing.hardware
    for file in Path("history").iterdir():
        file.write_text(re.sub(r'"beads; .*"', lambda _: json.dumps(hardware), file.read_text()))
    before = contents("history")
    assert speed(arg={"seconds": 2}).failed_gates == {"speed_step"}
    assert speed().verdict == "pass"
    assert contents("history").items() > before.items()


@both
def test_its_results_and_shards_are_reported_and_merged(release):
    assert main(["merge", "shards", "--out=merged"]) == 0
    assert len(checks("merged")) == 2
    outputs = ["--html=r.html", "--markdown=r.md", "--csv=r.csv"]
    assert main(["report", "history", "results", *outputs]) == 0
    assert len(Path("r.csv").read_text().splitlines()) == 1 + 3 * 2 + len(checks("results"))
    kl = checks("results")["nf4", "drift", "default"]["metrics"]["kl"]
    assert f"{kl:.4f}" in Path("r.html").read_text()


@both
@pytest.mark.parametrize("name", GENERATED)
def test_its_generation_files_resume(release, name):
    def stable(file):
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        return [{k: v for k, v in row.items() if not k.startswith("model")} for row in rows]

    file = Path("generated/nf4", name)
    whole, (*kept, _) = stable(file), file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(kept))
    for export in map(file.with_suffix, (".tsv", ".json")):  # They hold the row that was cut.
        export.unlink(missing_ok=True)
    assert main(["generate", "--quant=nf4", "--out=generated/nf4", *GENERATED[name]]) == 0
    assert file.read_bytes().startswith(b"".join(kept))
    assert [row.keys() for row in stable(file)] == [row.keys() for row in whole]
    assert stable(file)[-1]["n_tokens"] == whole[-1]["n_tokens"]


@both
def test_its_generation_files_are_scored_and_compared(release, capsys):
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
    found = json.loads(
        output("compare", "generated/bf16", "generated/nf4", "--json", "--allow-inconclusive")
    )
    assert found.keys() >= {"verdict", "right_to_wrong", "wrong_to_right", "p_value", "interval"}
    assert (found["n"], found["drop"]) == (8, 0)
    greedy = (f"generated/{name}/greedy.json" for name in ("bf16", "nf4"))
    assert json.loads(output("compare", *greedy, "--json"))["exact_match"] == "8/8"
