"""The `production` preset, on a scripted engine with faults that only load brings on."""

import pytest
from support.loaded import LoadedProject, Server

from quantgate import InputError
from quantgate.cli.main import main
from quantgate.report.accepted import read_summary
from quantgate.report.failure import failure_note


@pytest.fixture
def loaded(tmp_path):
    return LoadedProject(tmp_path, Server(rounding=0.03), max_length=6000)


@pytest.mark.parametrize(
    "generation", ["{}", '{"do_sample": false}', '{"temperature": 0.7, "top_p": 0.9}']
)
def test_a_sound_build_passes_under_each_kind_of_sampling(tmp_path, generation):
    loaded = LoadedProject(tmp_path, Server(), generation, max_length=1000, total_tokens=4000)
    assert loaded.run().cause == "not_accepted"
    assert loaded.run(update=True).update == "stored"
    check = loaded.run()
    assert (check.verdict, check.metrics["unlikely_tokens"]) == ("pass", 0)
    assert check.metrics["generated_tokens"] >= 4000
    assert 900 < check.metrics["longest_context"] <= 1000
    assert check.metrics["cache_hit_rate"] > 0.3
    assert read_summary(next(tmp_path.rglob("production/bf16.json")))["max_length"] == 1000


@pytest.mark.parametrize("fault", ["cache", "length", "concurrency", "time", "position"])
def test_a_fault_that_short_prompts_miss_fails_with_its_condition(loaded, fault):
    loaded.server.fault = fault
    assert loaded.run("default", update=True).verdict == "pass"
    check = loaded.run(update=True, accept_regression=True)
    assert (check.verdict, check.update) == ("fail", "refused")
    assert check.payload.condition.name == fault, check.reason
    assert "The fault depends on " in check.reason


def test_a_fault_in_every_token_is_put_down_to_no_condition(loaded):
    loaded.server.fault = "always"
    assert "does not depend on" in loaded.run(update=True).reason


def test_three_corrupt_tokens_in_ten_thousand_fail(tmp_path):
    server = Server(corrupt=3e-4, rounding=0.03)
    loaded = LoadedProject(tmp_path, server, max_length=3000, total_tokens=100_000)
    assert loaded.run("default", update=True).verdict == "pass"
    check = loaded.run(update=True)
    assert (check.failed_gates, check.payload.condition) == ({"unlikely_tokens"}, None)
    assert "at a logprob of -" in failure_note(check)


@pytest.mark.parametrize(("now", "verdict"), [(0.6, "pass"), (0.45, "fail"), (None, "fail")])
def test_the_acceptance_rate_is_held_to_its_snapshot(tmp_path, now, verdict):
    loaded = LoadedProject(tmp_path, Server(acceptance=0.6), max_length=1000, total_tokens=4000)
    assert loaded.run(update=True).metrics["acceptance_rate"] == pytest.approx(0.6, abs=0.02)
    loaded.server.acceptance = now
    assert {loaded.run(update=update).verdict for update in (False, True)} == {verdict}
    assert loaded.run(update=True, accept_regression=True).update == "stored"


def test_a_gap_that_has_grown_since_it_was_accepted_fails(tmp_path):
    loaded = LoadedProject(tmp_path, Server(rounding=0.03), max_length=1000, total_tokens=4000)
    loaded.run(update=True)
    loaded.server.rounding = 0.2
    check = loaded.run()
    assert (check.failed_gates, check.remedy) == ({"served_gap"}, "accept")


def test_a_smaller_run_than_the_accepted_one_is_invalid(tmp_path):
    LoadedProject(tmp_path, Server(), max_length=3000, total_tokens=4000).run(update=True)
    check = LoadedProject(tmp_path, Server(), max_length=1000, total_tokens=4000).run()
    assert (check.verdict, "`max_length` 3,000 -> 1,000" in check.reason) == ("invalid", True)


def test_it_runs_under_pytest_and_is_reported(project):
    preset = {"preset": "production", "max_length": 700, "total_tokens": 100, "max_tokens": 4}
    project.configure([{"quantization": "bf16"}], drift=[preset], throughput=[])
    (project.model / "generation_config.json").write_text('{"do_sample": false}')
    assert main(["run", "--snapshot-update"]) == main(["run"]) == 0
    noisy = {"quantization": "bf16", "args": {"decode_noise": 2.0, "exact_requests": 1}}
    project.configure([noisy], drift=[preset], throughput=[])
    assert (main(["run"]), main(["report", "quantgate-results", "--html=report.html"])) == (1, 0)
    assert "The fault depends on concurrency" in (project.path / "report.html").read_text()


def test_a_chat_server_is_refused(project, run):
    server = {"engine": "chat", "quantization": "bf16", "args": {"base_url": "http://127.0.0.1:1"}}
    project.configure([server], drift=[{"preset": "production"}])
    with pytest.raises(InputError, match="cannot score its own answers"):
        run()
