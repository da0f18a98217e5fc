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


def test_two_spellings_of_one_checkpoint_are_refused_and_two_checkpoints_both_run(load):
    with pytest.raises(InputError, match="checkpoint is given twice for nf4"):
        load(entry(), checkpoint=["nf4=org/a", "NF4=org/b"])
    for quant in ([], ["nf4"]):
        variants = load(entry(), checkpoint=["nf4=org/a", "nf4=org/b"], quant=quant).variants
        builds = {variant.build: variant.checkpoint for variant in variants.values()}
        assert builds == {"nf4+a": "org/a", "nf4+b": "org/b"}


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


def test_a_checkpoint_that_would_lose_its_budget_is_an_idle_limit(load):
    [idle] = load(OWN, quant=["int8"], checkpoint=["int8=org/mine"]).idle_limits
    assert "transformers-m-int8 has the default budget" in idle


@pytest.mark.parametrize(("quant", "is_idle"), [("nf4", False), ("fp8", True)])
def test_a_file_with_no_variants_may_hold_the_budgets_of_other_runs(load, quant, is_idle):
    text = "[budget.nf4]\nkl = 0.1\n[budget.int8]\nkl = 0.1"
    assert bool(load(text, model=["org/m"], quant=[quant]).idle_limits) is is_idle


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"budget": {"awq": {"kl": 0.1}}}, "awq] matches no build.* The builds are bf16"),
        ({"speed": {"metrics": ["goodput"]}}, "lists goodput, on which no workload"),
    ],
)
def test_a_limit_that_has_no_effect_is_refused(project, tables, cause):
    project.configure({"bf16": {}}, **tables)
    assert project.speed().ret == pytest.ExitCode.USAGE_ERROR
    with pytest.raises(InputError, match=cause):
        quantgate.run()


@pytest.mark.parametrize("name", ["Quantgate.toml", ".quantgate.toml", "quantgate.toml.txt"])
def test_a_misnamed_matrix_is_not_passed_over(tmp_path, name):
    (tmp_path / name).write_text(entry())
    with pytest.raises(InputError, match=r"is not read: rename it to quantgate\.toml"):
        Settings.at({}, tmp_path).matrix(detect_label)


def test_a_warning_is_shown_everywhere(project, capsys, caplog):
    own = [{"quantization": "bf16"}, {"quantization": "nf4", "budget": {"kl": 0.1}}]
    project.configure(own)
    text = "has the default budget"
    result = project.speed("--qg-shard=1/1", "--qg-quant=int8")
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"Warning: quantgate.toml: *int8 {text}*"])
    for words in (["merge", "quantgate-results", "--out=all"], ["report", "all"]):
        capsys.readouterr()
        assert main(words) == 0
        assert text in capsys.readouterr().out
    assert text in quantgate.run(kinds=["speed"], quant="int8").warnings[0]
    assert text in caplog.text
