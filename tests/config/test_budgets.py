"""A limit that the user set is in force, or else the user is told."""

import pytest

import quantgate
from quantgate import InputError
from quantgate.accuracy.tasks.registry import matrix_tasks
from quantgate.checkpoints.fetch import detect_label
from quantgate.cli.main import main
from quantgate.config.settings import Settings


def entry(quantization="nf4", more="", model="org/m"):
    return f'[[variants]]\nmodel = "{model}"\nquantization = "{quantization}"\n{more}\n'


OWN = entry("bf16") + entry(more="budget = {kl = 0.01, top1_agreement = 0.9}")


@pytest.fixture
def load(tmp_path):
    def load(text, **given):
        (tmp_path / "quantgate.toml").write_text(text)
        return Settings.at(given, tmp_path).matrix(detect_label)

    return load


def budget(matrix, quantization="nf4"):
    [found] = [v.budget for v in matrix.variants.values() if v.quantization == quantization]
    return found


@pytest.mark.parametrize("other", ["NF4", "bnb_nf4", '" nf4"'])
def test_two_spellings_of_one_budget_are_refused(load, other):
    with pytest.raises(InputError, match=r"\[budget] is given twice for nf4, as 'nf4' and as"):
        load(entry() + f"[budget.nf4]\nkl = 0.01\n[budget.{other}]\ntop1_agreement = 0.5")


def test_two_spellings_of_one_checkpoint_are_refused_but_a_repeat_overrides(load):
    with pytest.raises(InputError, match="checkpoint is given twice for nf4"):
        load(entry(), checkpoint=["nf4=org/a", "NF4=org/b"])
    [variant] = load(entry(), checkpoint=["nf4=org/a", "nf4=org/b"]).variants.values()
    assert variant.checkpoint == "org/b"


@pytest.mark.parametrize("name", ["serve-c2", "Serve-C2"])
def test_a_workload_cannot_replace_a_concurrency_level(load, name):
    serving = '[[throughput]]\nname = "serve"\nconcurrency = 2\nmax_seconds = {ttft_p50 = 1}\n'
    with pytest.raises(InputError, match=f"two throughput workloads are named '{name}'"):
        load(f'{entry()}{serving}[[throughput]]\nname = "{name}"')


def test_a_task_cannot_replace_a_language_pair(load):
    pairs = '[[tasks]]\nname = "translation"\ndata = "org/d"\ntgt = ["hi", "ta"]\n'
    matrix = load(f'{entry()}{pairs}[[tasks]]\nname = "translation-en-hi"\ntask = "gsm8k"')
    with pytest.raises(InputError, match="two tasks are named 'translation-en-hi'"):
        matrix_tasks(matrix)


@pytest.mark.parametrize(
    "given",
    [
        {"model": ["org/other"]},
        {"engine": ["vllm"]},
        {"quant": ["BNB_NF4"]},
        {"checkpoint": ["nf4=org/built"]},
        {"model": ["org/other"], "engine": ["vllm"], "quant": ["nf4"], "checkpoint": ["nf4=a/b"]},
    ],
    ids="+".join,
)
def test_an_entrys_own_budget_outlasts_the_options(load, given):
    matrix = load(OWN + "[budget.nf4]\nkl = 0.3\naccuracy_drop = 0.1", **given)
    assert budget(matrix).user_limits == {"kl": 0.01, "top1_agreement": 0.9, "accuracy_drop": 0.1}
    assert not matrix.warnings


def test_a_new_engine_takes_the_budget_of_the_same_model(load):
    text = entry(more='engine = "vllm"\nbudget = {kl = 0.001}', model="org/n") + OWN
    assert budget(load(text, engine=["vllm"], model=["org/m"])).kl == 0.01


def test_a_new_model_takes_the_strictest_of_the_listed_models(load):
    text = entry(more="budget = {kl = 0.9, min_speedup = 2}", model="org/n") + OWN
    found = budget(load(text, model=["org/other"]))
    assert found.user_limits == {"kl": 0.01, "top1_agreement": 0.9, "min_speedup": 2}


def test_another_quantization_takes_its_own_budget_and_says_so(load):
    matrix = load(OWN, quant=["int8"])
    assert budget(matrix, "int8").kl == 0.15
    [warning] = matrix.warnings
    assert "transformers-m-int8 has the default budget" in warning
    assert not load(OWN + "[budget.int8]\nkl = 0.1", quant=["int8"]).warnings


def test_the_budget_of_a_deselected_variant_is_no_cause_for_warning(load):
    assert not load(OWN + "[budget.nf4]\nkl = 0.1", quant=["bf16"]).warnings


def test_a_budget_that_matches_nothing_is_a_warning_everywhere(project, capsys, caplog):
    project.configure({"bf16": {}}, budget={"awq": {"kl": 0.1}})
    text = "matches no variant"
    result = project.speed("--qg-shard=1/1", "--qg-strict")
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"Warning: quantgate.toml: [[]budget.awq] {text}*"])
    assert text in project.results()["warnings"][0]
    for words in (["merge", "quantgate-results", "--out=all"], ["report", "all"]):
        capsys.readouterr()
        assert main(words) == 0
        assert text in capsys.readouterr().out
    assert text in quantgate.run(kinds=["speed"]).warnings[0]
    assert text in caplog.text
