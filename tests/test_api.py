"""`quantgate.run`."""

import sys

import pytest

import quantgate


def test_a_script_records_and_gates_without_pytest(project):
    script = """
import sys, quantgate
assert not quantgate.run(kinds=["drift"]).ok
assert quantgate.run(kinds=["drift"], update=True).ok
results = quantgate.run()
assert results.ok and "pytest" not in sys.modules
for check in results.checks:
    print(check.quantization, check.kind, check.verdict)
"""
    assert project.pytester.run(sys.executable, "-c", script).outlines == [
        "bf16 drift pass",
        "bf16 speed measured",
        "nf4 drift pass",
        "nf4 speed measured",
    ]


def test_it_gives_the_checks_that_pytest_gives(project):
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    project.drift()
    by_pytest = project.results()["checks"]
    results = quantgate.run(kinds=["drift"])
    by_api = project.results()["checks"]
    assert (results.ok, results.exit_status) == (False, 1)
    assert [{**c, "next_steps": []} for c in by_api] == [{**c, "next_steps": []} for c in by_pytest]
    [gate] = [gate for gate in results.checks[1].gates if gate.name == "kl_regression"]
    assert (gate.verdict, gate.limit, gate.limit_source) == ("fail", 1.1, "default")
    assert gate.limit < gate.interval[0] < gate.value < gate.interval[1]


def test_options_are_the_commands(project):
    results = quantgate.run(
        project.path / "quantgate.toml",
        kinds="drift",
        update=True,
        quant="bf16",
        max_prompts=5,
        arg={"version": "new", "more": {"sizes": [1, 2], "on": True}},
        out=project.path / "elsewhere",
        strict=False,
    )
    [check] = results.checks
    assert (check.metrics["prompts"], check.provenance["version.scripted"]) == (5, "new")
    assert check.provenance["arg.more.sizes"] == "[1, 2]"
    assert (project.path / "elsewhere" / "results.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_prompt": 3}, "Did you mean 'max_prompts'"),
        ({"max_prompts": "few"}, "max_prompts takes int, not 'few'"),
        ({"strict": "no"}, "strict takes True or False"),
        ({"kinds": ["throughput"]}, "unknown kind 'throughput'"),
        ({"kinds": []}, "`kinds` is empty"),
        ({"kinds": ["accuracy"]}, "has no workload for accuracy"),
        ({"engine": "vlm"}, "unknown engine 'vlm'. Did you mean 'vllm'"),
        ({"engine": "transformers", "arg": "batchsize=2"}, "Did you mean 'batch_size'"),
        ({"arg": "threads"}, "arg takes KEY=VALUE"),
        ({"config": "gone.toml"}, "gone.toml: No such file"),
        ({"rounds": 0}, "rounds: Expected `int` >= 1"),
        ({"top_p": 7}, "top_p must be above 0 and at most 1, not 7.0"),
    ],
)
def test_bad_arguments_are_named_before_any_load(project, arguments, message):
    with pytest.raises(quantgate.InputError, match=message):
        quantgate.run(**arguments)
    assert not (project.path / "journal").exists()


@pytest.mark.parametrize(("options", "ok"), [({}, False), ({"allow_skips": True}, True)])
def test_skips_count_as_under_pytest(project, options, ok):
    project.configure({"bf16": {}, "nf4": {"fault": "unsupported@load"}})
    assert quantgate.run(kinds=["speed"], **options).ok is ok
    assert not quantgate.run(kinds=["speed"], quant="nf4").ok
