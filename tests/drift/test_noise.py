"""Limits from the noise that recording measures."""

import json
import math

import pytest
from support.noisy import Gpu, NoisyProject

from quantgate import EngineError
from quantgate.config.settings import RunOptions
from quantgate.core.rule import RED

QUIET = {"kl": (0.05, 0.05), "jitter": 0.0005}


def recorded(folder, gpu, *arguments, **tables):
    project = NoisyProject(folder, gpu, *arguments, **tables)
    assert [check.update for check in project.run(update=True)] == ["stored"] * 2
    return project


def gate(check, name):
    return next((found for found in check.gates if found.name == name), None)


@pytest.mark.parametrize("seed", range(2))
def test_a_gpus_noise_passes_and_a_doubled_kl_fails(tmp_path, seed):
    project = recorded(tmp_path, Gpu(seed))
    assert {check.verdict for _ in range(3) for check in project.run()} == {"pass"}
    project.gpu.worse = 2
    assert [check.verdict for check in project.run()] == ["pass", "fail"]


def test_the_default_limits_would_fail_on_that_noise_and_an_update_adds_it(tmp_path):
    project = recorded(tmp_path, Gpu())
    files = sorted(tmp_path.glob("snapshots/**/*.json"))
    for file in files:
        stored = json.loads(file.read_bytes())
        del stored["noise"]
        file.write_text(json.dumps(stored))
    checks = project.run()
    assert [check.verdict for check in checks] == ["fail", "fail"]
    project.runner.options = RunOptions(accept_regression=True)
    project.run(update=True)
    assert [check.verdict for check in project.run()] == ["pass", "pass"]


def test_recording_takes_one_more_load_of_a_quantized_build_and_gating_none(tmp_path):
    project = recorded(tmp_path, Gpu(), drift={"max_prompts": 8, "max_tokens": 16})
    project.run()
    assert [(variant.quantization, variant.args) for variant in project.gpu.loads] == [
        ("bf16", {}),
        ("w4a16", {"max_num_seqs": 13, "enforce_eager": True}),
        ("w4a16", {}),
        ("bf16", {}),
        ("w4a16", {}),
    ]


@pytest.mark.parametrize("quantization", ["w4a16", "fp8"])
def test_a_quiet_build_gets_a_tighter_limit_on_its_own_hardware_alone(tmp_path, quantization):
    project = recorded(tmp_path, Gpu(**QUIET), quantization)
    own = gate(project.run()[1], "own_logprobs")
    assert (own.verdict, own.limit_source, own.limit < 0.03) == ("pass", "calibrated", True)
    project.gpu.device = "B200"
    check = project.run()[1]
    own = gate(check, "own_logprobs")
    assert (own and (own.limit, own.limit_source)) == {"w4a16": (0.045, "default")}.get(
        quantization
    )
    assert "measured on other hardware" in check.notes[-1]


def test_a_harmless_change_that_alters_nothing_sets_no_limit(tmp_path):
    check = recorded(tmp_path, Gpu(kl=(0.05, 0.05), jitter=0)).run()[1]
    assert {found.limit_source for found in check.gates} == {"default"}
    [accepted] = tmp_path.glob("snapshots/**/w4a16.json")
    assert json.loads(accepted.read_bytes())["noise"][""]["sources"] == []


def test_without_other_kernels_no_limit_is_tightened_and_a_note_says_why(tmp_path):
    def fail_when_eager(args):
        if args.get("enforce_eager"):
            raise EngineError("out of memory\nand its log")

    project = NoisyProject(tmp_path, Gpu(**QUIET, on_load=fail_when_eager))
    check = project.run(update=True)[1]
    assert check.verdict == "pass"
    assert any(note.endswith("may stay at their defaults: out of memory") for note in check.notes)
    assert gate(project.run()[1], "own_logprobs").limit == 0.045


def test_the_users_limits_win(tmp_path):
    limits = {
        "regression": {"ratio": 1.02, "min_rise": 0},
        "budget": {"w4a16": {"own_logprob": 0.01, "kl": 0.2}},
    }
    check = recorded(tmp_path, Gpu(), **limits).run()[1]
    found = {g.name: g.limit for g in check.gates if g.limit_source == "user"}
    assert found == {"kl_budget": 0.2, "kl_regression": 1.02, "own_logprobs": 0.01}
    assert "your limit is 0.01)" in check.reason


def test_a_reference_whose_noise_blinds_its_gate_says_so(tmp_path):
    """The quantized build's KL is a mean over many tokens, which still shows a doubling."""
    project = NoisyProject(tmp_path, Gpu(kl=(0.2, 0.2), jitter=0.15))
    assert project.run(update=True)[0].update == "refused"
    project.runner.options = RunOptions(failing_verdicts=frozenset(RED))
    project.run(update=True)
    reference, quantized = project.run()
    assert (reference.verdict, quantized.verdict) == ("inconclusive", "pass")
    assert "a KL of 0.04 from its own snapshot cannot be ruled out" in reference.reason
    project.gpu.worse = 2
    assert "kl_regression" in project.run()[1].failed_gates


def test_a_decode_gap_that_noise_does_not_explain_needs_a_quantized_cache_or_activations(
    project, record, run
):
    project.configure({"bf16": {}, "nf4": {"decode_noise": 0.6}})
    check = run(update=True)["nf4"]
    assert (check.failed_gates, check.remedy) == ({"decode_gap"}, "raise_decode_gap")
    builds = {"bf16": {}, "int8": {"decode_noise": 0.6}, "nf4": {}}
    project.configure(builds, budget={"int8": {"kl": 0.5}})
    _, faulty, sound = record().values()
    assert ("which its noise does not explain" in faulty.notes[0], sound.notes) == (True, [])
    check = run(quant="int8")["int8"]
    assert ("decode_gap", "calibrated") in {(gate.name, gate.limit_source) for gate in check.gates}


def test_a_rise_under_min_rise_is_not_called_no_worse(project, record, run):
    tables = {"regression": {"min_rise": 1.0}, "budget": {"nf4": {"own_logprob": math.inf}}}
    project.configure(**tables)
    record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}}, **tables)
    check = run(quant="nf4")["nf4"]
    assert (check.verdict, "up from the accepted" in check.reason) == ("pass", True)


def test_a_build_too_noisy_for_sound_runs_to_pass_is_refused_and_its_advice_mends_it(tmp_path):
    gpu = Gpu(kl=(0.02, 0.2), jitter=0.0005)
    check = NoisyProject(tmp_path, gpu).run(update=True)[1]
    assert (check.update, gate(check, "power").verdict) == ("refused", "inconclusive")
    ratio = gate(check, "power").basis.wider_limit
    assert f"`ratio = {ratio:g}`" in check.reason
    recorded(tmp_path / "wider", gpu, regression={"ratio": ratio})
