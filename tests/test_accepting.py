"""An update says what it accepts, and accepts a worse build only when it is told to."""

import json
import random
import shutil
from pathlib import Path

import pytest
from support.data import sums, write_rows
from support.project import git

import quantgate
from quantgate.cli.main import main

SOUND, WORSE = {"bf16": {}, "nf4": {"noise": 0.3}}, {"bf16": {}, "nf4": {"noise": 0.45}}
NF4 = Path("snapshots/scripted/tiny/default/nf4.json")


def update(kind="drift", **options):
    results = quantgate.run(kinds=[kind], update=True, **options)
    return {check.quantization: check for check in results.checks}


@pytest.fixture
def recorded(project):
    project.configure(SOUND)
    kl = update()["nf4"].metrics["kl"]
    return kl, project.stored()


def test_a_rise_in_kl_is_refused_and_then_accepted_with_both_figures(project, recorded):
    kl, stored = recorded
    project.configure(WORSE)
    check = update()["nf4"]
    assert (check.verdict, check.failed_gates) == ("fail", {"kl_regression"})
    assert f"KL rose from the accepted {kl:.4f}" in check.reason
    assert "--accept-regression" in check.next_steps[-1].run.command
    assert project.stored() == stored

    check = update(accept_regression=True)["nf4"]
    assert check.update == "stored"
    assert f"KL {kl:.4g} -> {check.metrics['kl']:.4g}" in check.notes[0]
    assert quantgate.run(kinds=["drift"]).ok


@pytest.mark.parametrize("change", ["prompt added", "fewer tokens"])
def test_a_new_reference_does_not_hide_the_rise(project, recorded, change):
    drift = {"prompts": "prompts.jsonl", "max_tokens": 10 if change == "fewer tokens" else 12}
    project.configure(WORSE, drift=[drift])
    if change == "prompt added":
        with Path("prompts.jsonl").open("a") as file:
            file.write('\n{"id": "new", "prompt": "One more"}\n')
    checks = update()
    assert (checks["bf16"].update, checks["nf4"].failed_gates) == ("stored", {"kl_regression"})


def test_a_build_that_has_changed_and_is_no_worse_needs_no_option(project, recorded):
    project.configure({**SOUND, "nf4": {"noise": 0.3, "noise_seed": "another"}})
    assert not quantgate.run(kinds=["drift"]).ok
    assert update()["nf4"].update == "stored"


def test_a_reference_that_has_drifted_is_refused(project, recorded):
    project.configure({**SOUND, "bf16": {"noise": 1}})
    checks = update()
    assert (checks["bf16"].verdict, checks["nf4"].verdict) == ("fail", "invalid")
    assert "--accept-regression" in checks["bf16"].next_steps[-1].run.command
    assert project.stored() == recorded[1]
    assert update(accept_regression=True, quant="bf16")["bf16"].update == "stored"


@pytest.mark.parametrize("build", ["bf16", "nf4"])
def test_a_fall_in_accuracy_is_refused_even_within_the_budget(project, build):
    def configure(**args):
        project.configure(
            [
                {"engine": "solver", "quantization": name, "args": args if name == build else {}}
                for name in ("bf16", "nf4")
            ],
            tasks=[{"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 12}],
            budget={"nf4": {"accuracy_drop": 0.3}},
        )

    write_rows(Path("sums.jsonl"), sums(200))
    configure()
    update("accuracy")
    stored = project.stored()
    configure(wrong=[*range(30)])
    assert (update("accuracy")[build].verdict, project.stored()) == ("fail", stored)
    check = update("accuracy", accept_regression=True)[build]
    assert (check.update, check.updated) == ("stored", "score 1.0 -> 0.85")


def test_the_option_is_refused_without_an_update(project):
    with pytest.raises(quantgate.InputError, match="add --snapshot-update"):
        quantgate.run(accept_regression=True)


@pytest.mark.parametrize("lost", ["snapshots", "snapshots/scripted"])
def test_git_or_the_list_remembers_a_whole_folder(project, recorded, lost):
    if lost == "snapshots":
        git("init", "-q")
        git("add", "snapshots")
        git("commit", "-qm", "Record")
    shutil.rmtree(lost)
    assert {check.verdict for check in update().values()} == {"invalid"}
    assert {check.update for check in update(accept_regression=True).values()} == {"stored"}


def test_a_new_build_needs_no_option(project, recorded):
    project.configure({**SOUND, "int8": {}})
    assert update()["int8"].update == "stored"


def test_a_file_of_the_users_in_the_lists_place_is_kept(project):
    Path("snapshots").mkdir()
    Path("snapshots/recorded.txt").write_text("mine")
    assert "is not overwritten" in update()["bf16"].reason
    assert (Path("snapshots/recorded.txt").read_text(), project.stored()) == ("mine", {})


@pytest.mark.parametrize("kind", ["drift", "accuracy"])
def test_a_build_is_not_accepted_once_the_models_weights_have_changed(project, kind):
    write_rows(Path("sums.jsonl"), sums(80))
    tasks = [{"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 12}]
    entry = {"engine": "solver", "quantization": ["bf16", "nf4"], "budget": {"kl": 99}}
    project.configure([entry], tasks=tasks)
    update(kind, quant="bf16")
    weights = project.model / "model.safetensors"
    before = weights.read_text()
    weights.write_text(before + "moved")
    check = update(kind, quant="nf4")["nf4"]
    assert (check.verdict, "have changed since bf16 was" in check.reason) == ("invalid", True)
    weights.write_text(before)
    assert update(kind, quant="nf4")["nf4"].update == "stored"


LOSSES = {
    "delete": Path.unlink,
    "empty": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:200]),
}


@pytest.mark.parametrize("seed", range(12))
def test_no_sequence_of_a_worse_build_a_lost_file_and_plain_updates_is_green(project, seed):
    rng, builds = random.Random(seed), {"bf16": {}, "nf4": {"noise": 0.3}}
    write_rows(Path("sums.jsonl"), sums(100))

    def configure():
        project.configure(
            [{"engine": "solver", "quantization": q, "args": args} for q, args in builds.items()],
            tasks=[{"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 12}],
            # Only the snapshots stand in the way.
            budget={"nf4": {"kl": 99, "accuracy_drop": 0.9}},
            throughput=[],
        )

    configure()
    assert quantgate.run(update=True).ok
    build, kind = rng.choice([*builds]), rng.choice(["drift", "accuracy"])
    builds[build] = builds[build] | {"noise": 0.7} if kind == "drift" else {"wrong": [*range(30)]}
    configure()
    for _ in range(3):
        files = sorted(Path("snapshots").rglob("*.json"))
        own = [file for file in files if file.stem == build]
        rng.choice([*LOSSES.values()])(rng.choice(rng.choice([own or files, files])))
        quantgate.run(
            update=True,
            quant=rng.choice([None, "bf16", "nf4"]),
            kinds=rng.choice([None, ["drift"], ["accuracy"]]),
        )
        assert not quantgate.run(update=True).ok
        assert not quantgate.run().ok


class TestAgainstACommit:
    @pytest.fixture(autouse=True)
    def _committed(self, recorded):
        git("init", "-q")
        git("add", "snapshots")
        git("commit", "-qm", "Record")

    def report(self, capsys, *more):
        capsys.readouterr()
        assert main(["report", "quantgate-results", "--base=HEAD", *more]) == 0
        return capsys.readouterr().out.replace("\\", "").splitlines()

    def test_both_figures_lead_the_diff_and_the_summary(self, project, recorded, capsys):
        project.configure(WORSE)
        was, now = recorded[0], update(accept_regression=True)["nf4"].metrics["kl"]
        assert now > 2 * was
        top = git("diff", str(NF4)).splitlines()[:20]
        assert {f'-  "kl": {was:.4g},', f'+  "kl": {now:.4g},'} <= {*top}
        lines = self.report(capsys)
        assert lines[2] == "### Snapshots that have changed since HEAD"
        assert lines[4].startswith(f"- scripted/tiny/default/nf4.json: KL {was:.4g} -> {now:.4g}")
        self.report(capsys, "--html=r.html")
        assert f"KL {was:.4g} -&gt; {now:.4g}" in Path("r.html").read_text()

    def test_an_edited_summary_does_not_hide_it(self, project, recorded, capsys):
        old = json.loads(NF4.read_text())["summary"]
        project.configure(WORSE)
        update(accept_regression=True)
        NF4.write_text(json.dumps(json.loads(NF4.read_text()) | {"summary": old}))
        assert "times as much" in self.report(capsys)[4]

    def test_no_change_a_removed_file_and_a_new_one(self, capsys):
        assert self.report(capsys)[4] == "- None."
        NF4.rename(NF4.with_name("int8.json"))
        removed, new = self.report(capsys)[4:6]
        assert removed.endswith("nf4.json is removed")
        assert "int8.json is new: KL 0." in new

    def test_a_folder_without_snapshots_is_not_taken_for_no_change(self, capsys):
        assert "There are no snapshots in typo" in self.report(capsys, "--snapshots=typo")[4]

    @pytest.mark.parametrize("revision", ["typo", "--output=file"])
    def test_an_unknown_revision_is_refused(self, capsys, revision):
        assert main(["report", "quantgate-results", f"--base={revision}"]) == 2
        assert f"cannot read the snapshots at {revision!r}" in capsys.readouterr().err


def test_a_rise_that_too_few_prompts_leave_in_doubt_is_refused_too(project):
    project.write_prompts(["One?", "Two?", "Three?", "Four?"])
    project.configure(SOUND, budget={"nf4": {"kl": 9}})
    update()
    project.configure({**SOUND, "nf4": {"noise": 0.5}}, budget={"nf4": {"kl": 9}})
    check = update()["nf4"]
    assert (check.verdict, check.update) == ("inconclusive", "refused")
    assert "--accept-regression" in check.next_steps[-1].run.command
    assert update(accept_regression=True)["nf4"].update == "stored"


def test_a_reference_cannot_slide_down_by_steps_that_are_each_in_doubt(project):
    def record(wrong, **options):
        entry = {"engine": "solver", "quantization": "bf16", "args": {"wrong": [*range(wrong)]}}
        project.configure(
            [entry], tasks=[{"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 12}]
        )
        return update("accuracy", **options)["bf16"]

    write_rows(Path("sums.jsonl"), sums(100))
    record(0)
    check = record(6)
    assert (check.verdict, check.update) == ("inconclusive", "refused")
    assert "--accept-regression" in check.next_steps[-1].run.command
    assert record(6, accept_regression=True).update == "stored"


@pytest.mark.parametrize("change", ["prompt added", "more tokens"])
def test_a_change_of_the_workload_does_not_hide_a_broken_reference(project, recorded, change):
    drift = {"prompts": "prompts.jsonl", "max_tokens": 13 if change == "more tokens" else 12}
    project.configure({"bf16": {"noise": 3}}, drift=[drift])
    project.write_prompts([f"Question {n}?" for n in range(13 if "prompt" in change else 12)])
    check = update()["bf16"]
    assert (check.verdict, project.stored()) == ("fail", recorded[1])
    assert "--accept-regression" in check.next_steps[-1].run.command


def test_an_update_with_no_prompt_in_common_needs_the_option(project, recorded):
    Path("prompts.jsonl").write_text(Path("prompts.jsonl").read_text().replace('"q', '"p'))
    assert "add --accept-regression" in update()["bf16"].reason
    assert update(accept_regression=True, quant="bf16")["bf16"].update == "stored"
    assert "add --accept-regression" in update()["nf4"].reason


@pytest.mark.parametrize("change", ["row added", "fewer tokens", "all new"])
def test_a_change_of_the_task_does_not_hide_a_fall(project, change):
    def configure(rows, max_tokens=12, **args):
        write_rows(Path("sums.jsonl"), rows)
        task = {"name": "gsm8k", "data": "sums.jsonl", "max_tokens": max_tokens}
        project.configure(
            [{"engine": "solver", "quantization": "bf16", "args": args}], tasks=[task]
        )

    configure(sums(300))
    update("accuracy")
    stored = project.stored()
    rows = {"row added": sums(301), "all new": sums(600)[300:]}.get(change, sums(300))
    configure(rows, 11 if change == "fewer tokens" else 12, wrong=[*range(0, 600, 3)])
    check = update("accuracy")["bf16"]
    assert (check.verdict, project.stored()) == ("invalid" if "new" in change else "fail", stored)
