"""The speed gates. The scripted engine's clock is set by the test, so nothing here is timed."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest


def paced(seconds, **entry):
    return {"quantization": "bf16", "args": {"seconds": seconds}, **entry}


class TestHistory:
    @pytest.fixture
    def night(self, project):
        def night(seconds, *options, **args):
            variants = [{"quantization": "bf16", "args": {"seconds": seconds, **args}}]
            project.configure(
                variants,
                speed={
                    "history": "nights",
                    "min_runs": 3,
                    "metrics": ["output_tokens_per_second", "peak_memory_bytes"],
                },
            )
            night.result = project.speed(*options)
            return project.check("bf16", "speed")

        assert [night(s)["verdict"] for s in (1.0, 1.01, 0.99)] == ["inconclusive"] * 3
        return night

    def test_a_slowdown_fails_in_junit_until_it_is_accepted(self, night, project):
        assert "speed worse by" in night(1.0)["could_see"]
        for _ in range(4):  # However often it fails, it never becomes the baseline.
            check = night(1.5, "--junitxml=junit.xml", version="2")
            assert (check["verdict"], len(project.journal("load"))) == ("fail", 3)
        [failure] = ElementTree.parse(project.path / "junit.xml").iter("failure")
        assert "FAIL: speed: 50% worse than the last 4 runs" in failure.get("message")
        assert "version.scripted: 1 -> 2" in check["changes"]
        project.run(*shlex.split(check["details"]["next"][1])[1:]).assert_outcomes(passed=1)
        assert [night(s)["verdict"] for s in (1.5, 2.5)] == ["pass", "fail"]

    def test_a_slow_run_that_a_fresh_one_does_not_confirm_passes(self, night):
        check = night([1.5, 1.0])
        assert (check["verdict"], check["details"]["confirmations"]) == ("pass", [8.0])

    def test_memory_is_held_to_its_history_too(self, night):
        assert night(1.0, memory=2**22)["reason"].startswith("peak memory: 100% worse")

    def test_other_hardware_or_work_is_inconclusive(self, night):
        assert night(9.0, device="slide rule")["reason"].endswith(
            "3 earlier runs ran on other hardware"
        )
        assert night(9.0, "--qg-output-len=2")["reason"].endswith("4 earlier runs did other work")

    def test_what_histories_are_filed_under_never_changes(self, night):
        timing = night(1.0)["timing"]
        assert timing["work"] == "3e7a1eb4ac043bbd"
        assert re.fullmatch(r"abacus; \d+ cores of .+", timing["hardware"])

    def test_a_damaged_file_is_named_and_a_copy_counts_once(self, night, project):
        first, second, _ = sorted((project.path / "nights").iterdir())
        (project.path / "nights" / "results.json").write_bytes(first.read_bytes())
        (project.path / "nights" / "other.json").write_text(json.dumps({"benchmarks": []}))
        second.write_text("")
        check = night(1.0)
        assert "1 more runs" in check["reason"]
        [note] = check["notes"]
        assert f"{second.name} is damaged" in note


class TestPairs:
    def run(self, project, seconds, **tables):
        project.configure([paced(1.0), paced(seconds, name="new", speed_against="BF16")], **tables)
        project.speed("-k", "new")
        return project.check("bf16", "speed")

    def test_runs_alternate_in_fresh_processes(self, project, child_processes):
        check = self.run(project, 1.6)
        assert check["reason"].startswith("against bf16, speed: 60% worse in 5 pairs")
        order = "".join("B" if name.endswith("new") else "A" for name in project.journal("load"))
        assert (check["verdict"], order) == ("fail", "B" + "ABBAABBAAB")

    def test_the_same_speed_passes(self, project):
        assert self.run(project, 1.0)["verdict"] == "pass"

    def test_pairs_are_added_up_to_the_cap(self, project):
        check = self.run(project, [1, *[0.7, 1.5] * 4], speed={"max_pairs": 7})
        assert check["verdict"] == "inconclusive"
        assert len(check["details"]["pairs"]["scripted-tiny-bf16"]) == 7

    def test_an_unknown_baseline_is_a_usage_error(self, project):
        project.configure([paced(1), paced(1, name="new", speed_against="bf16+old")])
        assert "is compared with 'bf16+old', which the matrix" in project.speed().stderr.str()


@pytest.mark.parametrize(
    ("seconds", "verdict", "loads"), [(0.4, "pass", 2), (0.6, "pass", 12), (1.1, "fail", 12)]
)
def test_a_required_speedup_takes_pairs_unless_it_is_ample(project, seconds, verdict, loads):
    variants = [paced(1.0), paced(seconds, quantization="nf4")]
    project.configure(variants, budget={"nf4": {"min_speedup": 1.5}})
    project.speed()
    assert (project.verdicts("speed")["nf4"], len(project.journal("load"))) == (verdict, loads)


@pytest.mark.parametrize(("memory", "verdict"), [(2**29, "pass"), (2**31, "fail"), (0, "invalid")])
def test_a_limit_on_memory(project, memory, verdict):
    project.configure({"bf16": {"memory": memory}}, budget={"bf16": {"peak_memory_gib": 1}})
    project.speed()
    assert project.verdicts("speed") == {"bf16": verdict}


def test_the_engine_is_there_again_for_a_later_test(project):
    project.configure({"bf16": {}}, budget={"bf16": {"peak_memory_gib": 1e-6}})
    project.pytester.makepyfile(test_z="def test_it(engine): assert engine.generate(['Hi'])")
    project.run("benchmarks/test_throughput.py", "test_z.py").assert_outcomes(passed=1, failed=1)


def test_a_baseline_that_cannot_run_neither_hides_a_failure_nor_skips(project):
    old = {"quantization": "bf16", "args": {"fault": "unsupported@load"}}
    for budget, verdict in (({}, "invalid"), ({"peak_memory_gib": 1e-6}, "fail")):
        project.configure([old, paced(1, name="new", speed_against="bf16", budget=budget)])
        project.speed("-k", "new")
        assert project.verdicts("speed") == {"bf16": verdict}


def test_a_limit_that_no_workload_would_test_is_a_usage_error(project):
    project.configure(budget={"nf4": {"min_speedup": 2}}, throughput={"concurrency": 2})
    assert "no throughput workload runs on it" in project.speed().stderr.str()
