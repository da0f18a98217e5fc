"""What `quantgate check` accepts as targets, and what it keeps between calls."""

import json
import shutil
from pathlib import Path

import pytest
from support.data import sums, write_rows

import quantgate
from quantgate.checkpoints.origin import base_model
from quantgate.checkpoints.served_files import compare_files
from quantgate.cli.main import main
from quantgate.config.settings import Settings
from quantgate.data.tokenizer import Tokenizer
from quantgate.progress import silent
from quantgate.standalone.targets import as_options, matrix_of

FP8 = {"quantization_config": {"quant_method": "fp8"}}


def checkpoint(name, card=None, **config):
    folder = shutil.copytree("tiny", name)
    Path(folder, "config.json").write_text(json.dumps(FP8 | config))
    if card:
        Path(folder, "README.md").write_text(f"---\n{card}\n---\n", "utf-8")
    return str(Path(folder).absolute())


def checked(**options):
    return quantgate.check(
        "tiny", quant="nf4", engine="scripted", reference_engine="scripted", **options
    )


@pytest.mark.parametrize(
    ("card", "config", "expected"),
    [
        ("base_model: org/model", {"_name_or_path": "org/model"}, "org/model"),
        ("base_model: org/base", {"_name_or_path": "org/model"}, None),
        ("base_model:\n- org/model\nbase_model_relation: quantized", {}, "org/model"),
        ("base_model: org/base\nbase_model_relation: finetune", {}, None),
        ("base_model: [org/a, org/b]", {}, None),
        ("base_model: [", {"_name_or_path": "org/model"}, "org/model"),
        (None, {"_name_or_path": "/another/machine/model"}, None),
    ],
)
def test_the_base_model_is_read_from_the_card_or_the_config(project, card, config, expected):
    assert base_model(checkpoint("c", card, **config), silent) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["unnamed"], "name that with --model"),
        (["a", "b"], "made from different models: a from org/a and b from org/b"),
        (["tiny"], "tiny is not quantized"),
        (["a", "--quant=nf4"], "--quant builds from one unquantized model"),
        (["./missing"], "there is nothing at"),
        (["http://127.0.0.1:9/v1"], "with --model"),
        (["a", "--model=tiny", "--engine=openai"], "openai loads no files"),
        (["http://[::1/v1", "--model=tiny"], "needs the argument base_url"),
        (["a", "--card=prompts.jsonl"], "prompts.jsonl is not overwritten"),
    ],
)
def test_what_cannot_be_checked_is_refused_before_any_load(project, words, message, capsys):
    checkpoint("unnamed")
    for name in "ab":
        checkpoint(name, f"base_model: org/{name}")
    assert main(["check", *words]) == 2
    assert message in capsys.readouterr().err
    assert project.results()["exit_status"]


def test_the_reference_is_run_once_until_its_weights_or_the_prompts_change(project):
    def loads():
        Path("journal").write_text("")
        assert checked().ok
        return sum(name.endswith("bf16") for name in project.journal("load"))

    Path("tiny/model.safetensors").write_text(str(project.path))
    assert [loads(), loads()] == [1, 0]
    Path("tiny/model.safetensors").write_text(f"{project.path}, trained further")
    assert loads() == 1
    project.write_prompts([f"Another {number}?" for number in range(12)])
    assert loads() == 1
    assert not Path("snapshots").exists()


def test_a_task_adds_accuracy(project):
    write_rows(Path("sums.jsonl"), sums(200))
    entries = [{"quantization": "bf16"}, {"quantization": "nf4", "args": {"wrong": [*range(60)]}}]
    tasks = [{"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 12}]
    project.configure([{"engine": "solver", **entry} for entry in entries], tasks=tasks)
    results = quantgate.check(
        "tiny", quant="nf4", engine="solver", reference_engine="solver", task="gsm8k"
    )
    assert {c.kind: c.verdict for c in results.checks} == {"drift": "pass", "accuracy": "fail"}


def test_an_option_that_a_check_does_not_use_is_refused(project):
    with pytest.raises(quantgate.InputError, match="history is an option of `run`"):
        checked(history="nights")


@pytest.mark.parametrize(("noise", "verdict"), [(0.01, "pass"), (0.3, "fail")])
def test_a_run_may_compare_one_engines_bf16_with_anothers(project, noise, verdict):
    entry = {"engine": "solver", "quantization": "bf16", "reference_engine": "scripted"}
    project.configure([{**entry, "args": {"noise": noise}}])
    reference, other = quantgate.run(kinds=["drift"], update=True).checks
    assert (reference.engine, reference.is_reference, other.verdict) == ("scripted", True, verdict)
    assert quantgate.run(kinds=["drift"]).ok == (verdict == "pass")


@pytest.mark.parametrize(
    ("config", "wrong"),
    [
        ({"rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"}}, []),
        ({"rope_parameters": {"rope_theta": 1000.0}}, ["rope_theta"]),
        (
            {"rope_theta": 10000, "rope_scaling": {"type": "yarn", "factor": 4}},
            ["factor", "rope_type"],
        ),
    ],
)
def test_a_checkpoints_constants_are_the_models(project, tiny_tokenizer, config, wrong):
    found = compare_files(Tokenizer(project.model), Path(checkpoint("c", **config)), [])
    assert [one.where for one in found] == [f"rope_parameters.{key}" for key in wrong]


def test_a_card_that_has_been_edited_is_kept(project):
    assert [checked(card="card.md").ok for _ in range(2)] == [True, True]
    Path("card.md").write_text(edited := Path("card.md").read_text() + "Our own words.")
    with pytest.raises(quantgate.InputError, match="is not overwritten"):
        checked(card="card.md")
    assert Path("card.md").read_text() == edited


def test_a_password_in_the_url_is_not_shown(project, capsys):
    assert main(["check", "http://bob:S3cr!t@127.0.0.1:9/v1", "--model=tiny"]) == 2
    assert "S3cr" not in capsys.readouterr().err + str(project.results())


def test_other_variants_of_the_project_do_not_decide_how_targets_run(project):
    server = {"engine": "openai", "quantization": "fp8", "args": {"base_url": "http://127.0.0.1:9"}}
    other = {"engine": "transformers", "model": "org/other", "quantization": "fp8"}
    project.configure([server, other | {"budget": {"kl": 9}}])
    sources = [checkpoint("one/final"), checkpoint("two/final")]
    settings = as_options(sources, Settings.at({"model": ["tiny"]}, project.path), silent)
    _, *builds = matrix_of(settings)[0].variants.values()
    assert [(one.engine, one.name, one.budget.user_limits) for one in builds] == [
        ("transformers", name, {}) for name in ("one-final", "two-final")
    ]
