"""The steps of an accuracy check: what it asks, what it pairs and what it stores."""

import pytest
from support.data import science, sums, write_rows
from support.gated import run_checks

from quantgate import InputError


@pytest.fixture
def gate(project):
    """Runs the accuracy checks, with these arguments for nf4 and for bf16."""
    write_rows(project.path / "sums.jsonl", sums(300))

    def gate(nf4=None, bf16=None, task=None, budget=None, **options):
        variants = [
            {"engine": "solver", "quantization": name, "args": args or {}}
            for name, args in (("bf16", bf16), ("nf4", nf4))
        ]
        spec = {"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 16, **(task or {})}
        project.configure(variants, tasks=[spec], budget=budget or {})
        gate.checks = run_checks(project, "accuracy", **options)
        gate.last = gate.checks[-1]
        return {check.quantization: check.verdict for check in gate.checks}

    return gate


def wrong(count):
    return {"wrong": [*range(count)]}


def test_a_tolerated_drop_is_accepted_and_then_held_to(gate, project):
    budget = {"nf4": {"accuracy_drop": 0.15}}
    assert gate(update=True, nf4=wrong(15), budget=budget)["nf4"] == "pass"
    assert gate(nf4=wrong(35), budget=budget)["nf4"] == "fail"
    assert "against the accepted" in gate.last.reason
    assert gate(update=True, nf4=wrong(90), budget=budget)["nf4"] == "fail"


def test_a_subset_is_paired_on_its_own_items_and_cannot_shrink_a_snapshot(gate, project):
    gate(update=True, bf16=wrong(50), nf4=wrong(50))
    assert gate(limit=150, bf16=wrong(50), nf4=wrong(50))["nf4"] == "pass"
    assert gate.last.notes == ["gsm8k: compared on 150 of the reference's 300 items."]
    before = project.stored()
    assert gate(limit=150, update=True) == {"bf16": "invalid", "nf4": "invalid"}
    assert project.stored() == before


@pytest.mark.parametrize("change", [{"max_tokens": 20}, {"system": "Hurry"}, {"max_tokens": 5000}])
def test_other_settings_or_prompts_are_invalid(gate, change):
    gate(update=True)
    assert set(gate(task=change).values()) == {"invalid"}


def test_a_reference_that_scores_zero_decides_nothing(gate):
    dead = {"reply": "no"}
    assert gate(update=True, nf4=dead, bf16=dead) == {"bf16": "inconclusive", "nf4": "invalid"}
    found = gate(update=True, nf4=dead, bf16=dead, allow_inconclusive=True)
    assert set(found.values()) == {"inconclusive"}


def test_a_dead_run_does_not_replace_a_sound_reference(gate, project):
    gate(update=True)
    before = project.stored()
    assert gate(update=True, quant="bf16", bf16={"reply": "no"}) == {"bf16": "invalid"}
    assert project.stored() == before


def test_one_missing_reference_does_not_switch_the_translation_gate_off(gate, project):
    write_rows(project.path / "t.jsonl", [{"en": "One", "hi": "एक"}, {"en": "Two", "hi": ""}])
    gate(update=True, task={"name": "translation", "data": "t.jsonl", "tgt": "hi"})
    assert gate.checks[0].verdict == "invalid"
    assert "1 of 2 rows have no reference, such as en-hi_1" in gate.checks[0].reason


def test_a_suspect_is_confirmed_on_the_items_that_were_left_out(gate, project):
    gate(update=True)
    assert gate(limit=100, quant="nf4", nf4={"wrong": [*range(0, 300, 15)]})["nf4"] == "fail"
    assert "a second measurement, with 1 answer to each of 300 items" in gate.last.reason
    assert project.journal("asked") == ["100 0", "200 0"]


def test_a_sampled_suspect_is_confirmed_by_more_runs_as_one_cluster_an_item(gate, project):
    gate(update=True, task={"temperature": 1})
    gate(quant="nf4", nf4=wrong(7), task={"temperature": 1})
    assert project.journal("asked") == [f"300 {seed}" for seed in range(4)]
    # Seven items that fail four times are still seven items.
    assert gate.last.metrics["right_to_wrong"] == 7
    assert (gate.last.verdict, gate.last.gates[0].basis.runs) == ("pass", 4)


def test_gpqas_questions_reach_no_file(gate, project):
    write_rows(project.path / "q.jsonl", science(20))
    echo = {"echo": True}
    gate(
        update=True,
        bf16=echo,
        nf4=echo,
        task={"name": "gpqa", "data": "q.jsonl"},
        allow_inconclusive=True,
    )
    assert gate.last.metrics["items"] == 20
    files = [
        *(project.path / "snapshots").rglob("*.json*"),
        *project.path.glob("quantgate-*/**/*.json*"),
    ]
    assert not any(b"neutral atom" in f.read_bytes() for f in files)


def test_translations_with_no_references_are_held_to_their_accepted_likeness(gate, project):
    write_rows(project.path / "t.jsonl", [{"text": f"Line number {n}"} for n in range(30)])
    task = {"name": "translation", "data": "t.jsonl", "tgt": ["hi", "ta"], "max_drop": 0.12}
    gate(update=True, nf4={"reply": "Line number"}, task=task)
    assert {check.workload for check in gate.checks} == {
        "translation-en-hi",
        "translation-en-ta",
    }
    assert gate(nf4={"reply": "Line number"}, task=task)["nf4"] != "fail"
    assert gate(nf4={"reply": "Line"}, task=task)["nf4"] == "fail"
    assert gate(update=True, nf4={"reply": "?"}, task=task)["nf4"] == "fail"


def test_a_tasks_prompts_can_be_a_drift_workload_but_not_gpqas(project):
    write_rows(project.path / "sums.jsonl", sums(6))
    tasks = [{"name": "gsm8k", "data": "sums.jsonl"}]
    project.configure(tasks=tasks, drift={"name": "sums", "task": "gsm8k", "max_tokens": 4})
    assert run_checks(project, "drift", update=True)[-1].metrics["prompts"] == 6
    project.configure(drift={"task": "gpqa"})
    with pytest.raises(InputError, match="must not be published"):
        run_checks(project, "drift")


def test_a_build_that_was_never_accepted_is_invalid_and_can_still_fail(gate):
    gate(update=True, quant="bf16")
    assert (gate()["nf4"], gate.last.cause) == ("invalid", "not_accepted")
    assert gate(nf4=wrong(30))["nf4"] == "fail"
