import json

import pytest


def test_figures_add_up_and_reach_every_output(project):
    project.configure({"bf16": {"delay": 0.02}, "nf4": {}})
    result = project.speed("--benchmark-json=bench.json", "--qg-rounds=4", "--qg-warmup=2")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(
        ["build *tokens/s *vs bf16*verdict", "scripted-tiny-bf16 * 1.00x *measured: speed"]
    )
    bf16, nf4 = (project.check(name, "speed") for name in ("bf16", "nf4"))
    metrics = nf4["metrics"]
    seconds = metrics["round_seconds"]
    assert metrics["output_tokens_per_second"] == pytest.approx(2 * 4 / seconds)
    assert metrics["total_tokens_per_second"] == pytest.approx(2 * 12 / seconds)
    assert metrics["requests_per_second"] == pytest.approx(2 / seconds)
    assert metrics["relative_speed"] == pytest.approx(bf16["metrics"]["round_seconds"] / seconds)
    assert (metrics["weight_bytes"], metrics["peak_memory_bytes"]) == (2**20, 2**21)

    saved = json.loads((project.path / "bench.json").read_text())
    assert saved["benchmarks"][1]["stats"]["data"] == pytest.approx(nf4["payload"]["round_seconds"])
    assert saved["benchmarks"][1]["extra_info"]["relative_speed"] == metrics["relative_speed"]
    assert saved["machine_info"]["quantgate"]["scripted-tiny-nf4"] == {
        "device": "abacus",
        "versions": {"scripted": "1"},
    }
    assert "UNSERIALIZABLE" not in json.dumps(saved)


def test_an_invalid_timing_is_not_saved(project):
    project.configure({"bf16": {}, "nf4": {"short": 1}})
    project.speed("--benchmark-json=bench.json", "--qg-warmup=0")
    assert project.verdicts("speed") == {"bf16": "measured", "nf4": "invalid"}
    assert len(json.loads((project.path / "bench.json").read_text())["benchmarks"]) == 1


def test_outputs_are_shown_on_request(project):
    project.speed().stdout.no_fnmatch_line("  output  *")
    project.speed("--qg-show-outputs").stdout.fnmatch_lines(['  prompt  "*"', '  output  "*"'])


class TestComparing:
    FAIL = ("--benchmark-compare", "--benchmark-compare-fail=median:20%")

    def save(self, project, seconds):
        """Save a run, with its time set, so that nothing here depends on the clock."""
        project.configure({"bf16": {}})
        project.speed("--benchmark-save=base").assert_outcomes(passed=1)
        [file] = (project.path / ".benchmarks").rglob("*.json")
        saved = json.loads(file.read_text())
        saved["benchmarks"][0]["stats"]["median"] = seconds
        file.write_text(json.dumps(saved))

    def test_a_run_that_is_no_slower_passes_without_warnings(self, project):
        self.save(project, 1000.0)
        result = project.speed(*self.FAIL)
        result.assert_outcomes(passed=1, warnings=0)
        result.stdout.fnmatch_lines(["*(0001_base)*"])
        assert "machine_info is different" not in result.stderr.str()

    def test_a_slowdown_is_an_ordinary_test_failure(self, project):
        self.save(project, 1e-9)
        result = project.speed(*self.FAIL)
        result.assert_outcomes(failed=1)
        result.stdout.fnmatch_lines(["FAIL: slower than the saved timing*"])
        assert "Traceback" not in result.stdout.str() + result.stderr.str()

    @pytest.mark.parametrize("change", ["--qg-quant=nf4", "--qg-output-len=2"])
    def test_another_id_or_workload_is_not_a_pass(self, project, change):
        self.save(project, 1000.0)
        project.speed(*self.FAIL, change).assert_outcomes(failed=1)
        assert set(project.verdicts("speed").values()) == {"invalid"}


def test_timing_that_is_switched_off_is_a_skip_and_no_success(project):
    result = project.speed("--benchmark-disable", "--qg-allow-skips")
    result.assert_outcomes(skipped=2)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["Nothing was judged*"])
