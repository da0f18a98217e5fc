"""lm-eval's tasks as gates, on a scripted engine. `tests/real` checks their scores."""

import sys

import pytest
from scipy.special import softmax
from support import harness
from support.data import read_rows
from support.gated import run_checks

from quantgate.cli.main import main

pytest.importorskip("lm_eval")
NUMBER = [{"function": "regex", "regex_pattern": "(\\d+)"}, {"function": "take_first"}]


def write_sums(folder, name, terms, **config):
    harness.write_task(
        folder,
        name,
        "generate",
        [{"sum": f"{n}+7", "total": str(n + 7)} for n in terms],
        **{
            "doc_to_text": "What is {{sum}}?",
            "doc_to_target": "total",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 40},
            "filter_list": [{"name": "number", "filter": NUMBER}],
            **config,
        },
    )


@pytest.fixture
def gate(project):
    write_sums(project.path, "sums", range(100))

    def gate(update=False, name="sums", nf4=None, bf16=None, allowed=False, **keys):
        variants = [
            {"engine": "solver", "quantization": quantization, "args": args or {}}
            for quantization, args in (("bf16", bf16), ("nf4", nf4))
        ]
        spec = {"task": f"lm_eval:{name}", "include_path": "tasks", **keys}
        project.configure(variants, tasks=[spec])
        return run_checks(project, "accuracy", update=update, allow_inconclusive=allowed)[-1]

    return gate


def test_a_drop_fails_and_names_its_metric_and_the_same_holds_for_stored_rows(gate):
    assert gate(update=True).verdict == "pass"
    check = gate(nf4={"wrong": [*range(15)]})
    assert (check.verdict, check.metrics["lm_eval:exact_match,number"]) == ("fail", 0.85)
    assert "exact_match,number" in check.reason
    for name in ("bf16", "nf4"):
        assert main(["generate", "--task=lm_eval:sums", f"--quant={name}", f"--out={name}"]) == 0
    assert [main(["compare", "bf16", name]) for name in ("bf16", "nf4")] == [0, 1]


def test_a_collapse_of_one_subtask_fails_its_group(gate, project):
    write_sums(project.path, "many", range(100, 1700))
    write_sums(project.path, "few", range(14))
    harness.write_group(project.path, "both", ["many", "few"])
    check = gate(update=True, name="both", nf4={"wrong": [*range(14)]})
    assert [(g.group, g.verdict) for g in check.gates] == [
        ("exact_match,number", "pass"),
        ("few, exact_match,number", "fail"),
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"version": 2}},
        {"metric_list": [{"metric": "exact_match", "ignore_case": True}]},
        {"doc_to_text": "Add {{sum}}"},
        {"num_fewshot": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_task_is_not_paired_with_its_old_scores(gate, project, change):
    gate(update=True, limit=5)
    write_sums(project.path, "sums", range(100), **change)
    assert gate(limit=5).verdict == "invalid"


def test_stop_strings_and_filters_see_the_reply_and_not_the_reasoning(gate, project):
    (project.model / "chat_template.jinja").write_text("{{ messages[0].content }}{# <think> #}")
    thinks, rambles = {"thinking": "<think>1\n2</think>"}, {"thinking": "<think>" + "7 " * 30}
    check = gate(update=True, chat=True, bf16=thinks, nf4=rambles)
    assert (check.metrics["reference_score"], check.metrics["score"]) == (1, 0)
    assert check.payload.flips.right_to_wrong == {"truncated": 100}


def test_perplexity_fails_when_it_rises(gate, project):
    harness.write_tasks(project.path)
    assert gate(update=True, name="local_text", nf4={"noise": 0}).verdict == "pass"
    check = gate(name="local_text", nf4={"noise": 3})
    assert (check.verdict, check.gates[0].name) == ("fail", "accuracy_drop")
    assert "word_perplexity" in check.reason


def test_the_gold_probability_is_that_of_the_labelled_choice(gate, project):
    harness.write_tasks(project.path)
    gate(update=True, name="local_choice", limit=4, allowed=True)
    [file] = project.path.glob("quantgate-results/outputs/*nf4/*.jsonl")
    for label, row in enumerate(read_rows(file)):
        expected = softmax(row["loglikelihoods"])[label]
        assert row["metrics"]["gold_probability"] == pytest.approx(expected, rel=1e-6, abs=0)


def test_running_generated_code_takes_an_opt_in(gate, project, monkeypatch):
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")
    write_sums(project.path, "sums", range(100), unsafe_code=True)
    check = gate(update=True)
    assert "set `confirm_run_unsafe_code = true`" in check.reason
    assert (check.verdict, project.journal("asked")) == ("invalid", [])
    assert gate(update=True, confirm_run_unsafe_code=True).verdict == "pass"


def test_without_lm_eval_the_check_is_red_and_says_what_to_install(gate, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    check = gate(update=True)
    assert check.verdict == "invalid"
    assert "quantgate[lm-eval]" in check.reason
