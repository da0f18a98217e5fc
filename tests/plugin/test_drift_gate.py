"""The drift gate under pytest: its outcomes, and the commands that it suggests."""

import json
import shlex
import shutil
from xml.etree import ElementTree

from msgspec import convert
from support.tiny import TEMPLATE, write_tokenizer
from support.vendor_configs import CONFIGS

from quantgate.core.results import NextStep


def follow_advice(project, quantization):
    """Run the last command that a check suggests."""
    step = convert(project.check(quantization)["next_steps"][-1], NextStep)
    return project.run(*shlex.split(str(step.run))[1:])


def test_a_failure_reads_in_order_and_its_command_works(project):
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8, "version": "2"}})
    result = project.drift("--junitxml=junit.xml")
    result.stdout.fnmatch_lines(
        [
            "FAIL: KL rose from the accepted 0.0*, * times as much (*the limit is 1.10)*",
            "Likely cause: noise (engine argument): changed from unset to 0.8.",
            "To confirm the cause:",
            "Other possible causes, the likeliest first:",
            "  scripted (version): changed from 1 to 2",
            "The prompts whose KL rose most:",
            "  q*: KL 0.* (was 0.*)",
            '    prompt  "Question *?"',
            '    bf16    "*"',
            '    nf4     "*"',
            '    The answers first differ at token *: "*" became "*". KL is highest*',
            "To run it again:",
            accept := "If the change is intended, accept it:",
        ]
    )
    [failure] = ElementTree.parse(project.path / "junit.xml").iter("failure")
    assert "FAIL: KL rose" in failure.get("message")
    command = result.outlines[result.outlines.index(accept) + 1]
    project.run(*shlex.split(command)[1:]).assert_outcomes(passed=1)
    project.drift().assert_outcomes(passed=2)


def test_too_few_prompts_are_inconclusive_and_fail_unless_that_is_allowed(project):
    project.write_prompts(["One?", "Two?"])
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    project.drift().assert_outcomes(passed=1, failed=1)
    result = project.drift("--qg-allow-inconclusive")
    result.assert_outcomes(passed=2, warnings=1)
    result.stdout.fnmatch_lines(
        ["inconclusive: *nf4, drift: KL rose*3 more prompts would decide it*"]
    )
    project.drift("--qg-allow-inconclusive", "--qg-strict").assert_outcomes(passed=1, failed=1)


def test_advice_replaces_the_runs_own_selection(project):
    project.record()
    project.configure({"nf4": {"noise": 0.8}})
    commands = [line for line in project.drift("-k", "nf4").outlines if line.startswith("  pytest")]
    assert {command.count(" -k ") for command in commands} == {1}


def test_a_quick_failure_is_accepted_by_a_whole_run(project):
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    result = project.drift("--qg-quick", "--qg-strict")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["This was a quick run: * It did not look at decoding*"])
    assert "leave out --quick" in project.drift("--qg-quick", "--snapshot-update").stderr.str()
    project.drift("--qg-quick")
    follow_advice(project, "nf4").assert_outcomes(passed=1)


def test_the_advice_for_a_new_checkpoint_records_its_reference_too(project):
    folder = shutil.copytree(project.model, project.path / "A")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = CONFIGS["ct-w4a16"][1]
    (folder / "config.json").write_text(json.dumps(config))
    assert project.drift("--qg-checkpoint=./A").ret == 1
    assert follow_advice(project, "w4a16").ret == 0
    assert project.verdicts() == {"bf16": "pass", "w4a16": "pass"}


def test_the_advice_for_a_checkpoints_own_files_accepts_them(project):
    project.configure([{"quantization": "bf16"}, {"quantization": "nf4", "checkpoint": "built"}])
    write_tokenizer(shutil.copytree(project.model, project.path / "built"), TEMPLATE + " ")
    assert project.drift("--snapshot-update").ret == 1
    assert follow_advice(project, "nf4").ret == 0
    assert project.drift().ret == 0
