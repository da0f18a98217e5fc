import pytest
from support.data import science, sums, write_rows


@pytest.fixture
def gate(project):
    """Runs the accuracy benchmark, with these arguments for nf4 and for bf16."""
    write_rows(project.path / "sums.jsonl", sums(300))

    def gate(*options, nf4=None, bf16=None, task=None, **tables):
        variants = [
            {"engine": "solver", "quantization": name, "args": args or {}}
            for name, args in (("bf16", bf16), ("nf4", nf4))
        ]
        spec = {"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 16, **(task or {})}
        project.configure(variants, tasks=[spec], **tables)
        gate.result = project.run("benchmarks/test_accuracy.py", *options)
        return project.verdicts("accuracy")

    return gate


def wrong(count):
    return {"wrong": [*range(count)]}


def test_a_drop_fails_with_its_flips_and_is_never_accepted(gate, project):
    assert gate("--snapshot-update") == {"bf16": "pass", "nf4": "pass"}
    before = project.stored()
    assert b"What is" not in b"".join(before.values())
    assert gate("--snapshot-update", nf4=wrong(30))["nf4"] == "fail"
    gate.result.stdout.fnmatch_lines(
        [
            "FAIL: 90.0% against 100.0% on 300 items: a drop of 10.0 points*",
            "  right to wrong: 30 (30 wrong)",
            "This check could have seen: a drop of * points.",
            "*set `accuracy_drop` under [[]budget.nf4]*",
        ]
    )
    assert project.stored() == before


def test_a_tolerated_drop_is_accepted_and_then_held_to(gate, project):
    budget = {"nf4": {"accuracy_drop": 0.15}}
    assert gate("--snapshot-update", nf4=wrong(15), budget=budget)["nf4"] == "pass"
    assert gate(nf4=wrong(35), budget=budget)["nf4"] == "fail"
    assert project.check("nf4", "accuracy")["reason"].startswith("against its accepted scores")
    assert gate("--snapshot-update", nf4=wrong(90), budget=budget)["nf4"] == "fail"


def test_a_subset_is_paired_on_its_own_items_and_cannot_shrink_a_snapshot(gate, project):
    gate("--snapshot-update", bf16=wrong(50), nf4=wrong(50))
    assert gate("--qg-limit=150", bf16=wrong(50), nf4=wrong(50))["nf4"] == "pass"
    gate.result.stdout.fnmatch_lines(["*paired on the same 150 of the reference's 300 items."])
    before = project.stored()
    assert gate("--qg-limit=150", "--snapshot-update") == {"bf16": "invalid", "nf4": "invalid"}
    assert project.stored() == before


@pytest.mark.parametrize("change", [{"max_tokens": 20}, {"system": "Hurry"}, {"max_tokens": 5000}])
def test_other_settings_or_prompts_are_invalid(gate, change):
    gate("--snapshot-update")
    assert set(gate(task=change).values()) == {"invalid"}


def test_a_reference_that_scores_zero_decides_nothing(gate):
    dead = {"reply": "no"}
    assert set(gate("--snapshot-update", nf4=dead, bf16=dead).values()) == {"inconclusive"}


def test_a_dead_run_does_not_replace_a_sound_reference(gate, project):
    gate("--snapshot-update")
    before = project.stored()
    assert gate("--snapshot-update", "-k", "bf16", bf16={"reply": "no"}) == {"bf16": "invalid"}
    assert project.stored() == before


def test_one_missing_reference_does_not_switch_the_translation_gate_off(gate, project):
    write_rows(project.path / "t.jsonl", [{"en": "One", "hi": "एक"}, {"en": "Two", "hi": ""}])
    gate("--snapshot-update", task={"name": "translation", "data": "t.jsonl", "tgt": "hi"})
    gate.result.stdout.fnmatch_lines(["INVALID: *1 of 2 rows have no reference, such as en-hi_1*"])


def test_the_matrixs_level_does_not_change_with_the_selection(gate, project):
    """Seven flips give p = 0.008: a failure alone, but not among several tests."""
    gate("--snapshot-update")
    reasons = set()
    for options in ([], ["-k", "nf4"], ["--qg-quant=nf4"]):
        assert gate(*options, nf4=wrong(7))["nf4"] == "inconclusive"
        reasons.add(project.check("nf4", "accuracy")["reason"])
    [reason] = reasons
    assert "this matrix takes p < 0.003: about" in reason
    assert gate(nf4=wrong(7), false_alarms=1)["nf4"] == "fail"


def test_a_suspect_is_confirmed_on_the_items_that_were_left_out(gate, project):
    gate("--snapshot-update")
    assert gate("--qg-limit=100", "-k", "nf4", nf4={"wrong": [*range(0, 300, 15)]})["nf4"] == "fail"
    assert "a second look, with 1 runs of 300 items" in project.check("nf4", "accuracy")["reason"]
    assert project.journal("asked") == ["100 0", "200 0"]


def test_a_sampled_suspect_is_confirmed_by_more_runs_as_one_cluster_an_item(gate, project):
    gate("--snapshot-update", task={"temperature": 1})
    gate("-k", "nf4", nf4=wrong(7), task={"temperature": 1})
    assert project.journal("asked") == [f"300 {seed}" for seed in range(4)]
    # Seven items that fail four times are still seven items.
    assert project.check("nf4", "accuracy")["metrics"]["right_to_wrong"] == 7
    assert project.verdicts("accuracy") == {"nf4": "inconclusive"}


def test_gpqas_questions_reach_no_file(gate, project):
    write_rows(project.path / "q.jsonl", science(20))
    echo = {"echo": True}
    gate("--snapshot-update", bf16=echo, nf4=echo, task={"name": "gpqa", "data": "q.jsonl"})
    assert project.check("nf4", "accuracy")["metrics"]["items"] == 20
    files = [
        *(project.path / "snapshots").rglob("*.json*"),
        *project.path.glob("quantgate-*/**/*.json*"),
    ]
    assert not any(b"neutral atom" in f.read_bytes() for f in files)


def test_translations_with_no_references_are_held_to_their_accepted_likeness(gate, project):
    write_rows(project.path / "t.jsonl", [{"text": f"Line number {n}"} for n in range(30)])
    task = {"name": "translation", "data": "t.jsonl", "tgt": ["hi", "ta"]}
    gate("--snapshot-update", nf4={"reply": "Line number"}, task=task)
    assert {c["workload"] for c in project.results()["checks"]} == {
        "translation-en-hi",
        "translation-en-ta",
    }
    assert gate(nf4={"reply": "Line number"}, task=task)["nf4"] != "fail"
    assert gate(nf4={"reply": "Line"}, task=task)["nf4"] == "fail"
    assert gate("--snapshot-update", nf4={"reply": "?"}, task=task)["nf4"] == "fail"


def test_a_tasks_prompts_can_be_a_drift_workload_but_not_gpqas(project):
    write_rows(project.path / "sums.jsonl", sums(6))
    tasks = [{"name": "gsm8k", "data": "sums.jsonl"}]
    project.configure(tasks=tasks, drift={"name": "sums", "task": "gsm8k", "max_tokens": 4})
    project.record()
    assert project.check("nf4")["metrics"]["prompts"] == 6
    project.configure(drift={"task": "gpqa"})
    assert "must not be published" in project.drift().stderr.str()
