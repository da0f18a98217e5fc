"""The steps of a speed check. The test sets the engine's clock, so nothing here is timed."""

import json
import re
import shutil
import time
from unittest.mock import patch

import psutil
import pytest
from support.gated import run_checks
from support.scripted import Scripted

import quantgate
from quantgate import Engine, InputError
from quantgate.checkpoints.fetch import detect_label
from quantgate.config.settings import Settings
from quantgate.engines.registry import EngineSpec
from quantgate.report.terminal import closing_lines
from quantgate.runner.runner import Runner
from quantgate.speed import interleave
from quantgate.speed.machine import Reading, Yardstick
from quantgate.store.snapshots import Store


def paced(seconds, **entry):
    return {"quantization": "bf16", "args": {"seconds": seconds}, **entry}


def timed(project, **options):
    """The last build's check."""
    return run_checks(project, "speed", **options)[-1]


def timed_alone(project):
    """The check of the build named "new", with no other build timed before it."""
    (project.path / "journal").write_text("")
    settings = Settings.at({}, project.path)
    matrix = settings.matrix(detect_label)
    [variant] = [variant for variant in matrix.variants.values() if variant.name == "new"]
    with Runner(matrix, Store(settings.snapshots, settings.out)) as runner:
        [check] = runner.run_build(variant, runner.plan(variant, ["speed"]))
    return check


class TestHistory:
    @pytest.fixture
    def night(self, project, monkeypatch):
        def night(seconds, machine=1.0, feels_it=True, options=None, **args):
            monkeypatch.setattr(Yardstick, "read", lambda *_: Reading(machine, 0.1, 0.1))
            monkeypatch.setenv("SCRIPTED_MACHINE", str(machine if feels_it else 1))
            variants = [{"quantization": "bf16", "args": {"seconds": seconds, **args}}]
            project.configure(
                variants,
                speed={
                    "history": "nights",
                    "min_runs": 3,
                    "metrics": ["output_tokens_per_second", "peak_memory_bytes"],
                },
            )
            return timed(project, **options or {})

        first = [night(s, options={"update": s == 1}) for s in (1.0, 1.01, 0.99)]
        assert [check.verdict for check in first] == ["measured"] * 3
        return night

    def test_a_slowdown_fails_until_it_is_accepted(self, night, project):
        assert "speed at 0.90x" in night(1.0).could_see
        for _ in range(4):  # However often it fails, it never becomes the baseline.
            check = night(1.5, version="2")
            assert (check.verdict, len(project.journal("load"))) == ("fail", 3)
        assert check.reason.startswith("speed is 0.67x that of the last 4 runs")
        assert "version.scripted: 1 -> 2" in check.changes
        assert night(1.5, options={"accept_speed": True}).verdict == "measured"
        assert [night(s).verdict for s in (1.5, 2.5)] == ["pass", "fail"]

    def test_a_slow_run_that_a_fresh_one_does_not_confirm_passes(self, night, project):
        check = night([1.5, 1.0])
        assert (check.verdict, len(project.journal("load"))) == ("pass", 3)

    def test_only_a_slow_run_waits_and_each_of_its_repeats_does(self, night, monkeypatch):
        waits = []
        monkeypatch.setattr("quantgate.speed.check.wait", lambda _, left, why: waits.append(left))
        assert (night(1.0).verdict, waits) == ("pass", [])
        assert night(1.5).verdict == "fail"
        assert [100 < seconds < 120 for seconds in waits] == [True, True]

    def test_a_slow_night_is_told_from_a_slow_build(self, night):
        first = night(0.99, machine=2)
        assert first.verdict == "measured"
        assert "a machine at 0.50x its usual speed explains 0.50x, which" in first.reason
        assert "not gated, since the machine was not at its usual speed" in first.reason
        later = [night(0.99, machine=m).verdict for m in (2, 1, 2, 2, 1, 1, 2)]
        assert (later[-1], {*later}) == ("pass", {"measured", "pass"})
        check = night(1.25, machine=2)
        assert check.verdict == "fail"
        assert re.match(r"speed is 0.40x .* leaves 0.(79|80)x .it fails under 0.9\dx", check.reason)
        assert str(check.suspects[-1]) == "the machine (device): it ran at 0.50x its usual speed"

    def test_a_change_on_the_first_slow_night_is_not_learned_as_the_machine(self, night):
        changed = {"version": "2", "feels_it": False}
        verdicts = [night(1.5, machine=m, **changed).verdict for m in (1.5, 1.5, 1)]
        assert verdicts == ["measured", "measured", "fail"]

    def test_the_third_disturbed_night_in_a_row_is_red_and_so_are_the_next(self, night):
        machines = (2, 2, 1, 2, 2, 2, 2)
        checks = [night(1, machine=m, version="2" if m > 1 else "1") for m in machines]
        verdicts = [check.verdict for check in checks]
        assert verdicts == [*["measured"] * 2, "pass", *["measured"] * 2, *["inconclusive"] * 2]
        assert "usual speed for 3 runs in a row" in checks[-2].reason

    def test_a_disturbed_night_does_not_excuse_a_plain_slowdown(self, night):
        assert night(10, machine=2).verdict == "fail"

    @pytest.mark.parametrize("loss", ["folder", "files"])
    def test_a_lost_history_is_invalid_until_one_is_begun(self, night, project, loss):
        shutil.rmtree("nights")
        if loss == "files":
            (project.path / "nights").mkdir()
        for _ in range(2):
            check = night(10)
            assert (check.verdict, check.cause) == ("invalid", "lost_history")
        assert "--accept-speed" in check.next_steps[-1].run.command
        assert night(10, options={"accept_speed": True}).update == "stored"
        assert night(10).verdict == "measured"

    def test_a_recording_does_not_accept_a_slowdown(self, night):
        assert night(10, options={"update": True}).verdict == "fail"

    def test_memory_is_held_to_its_history_too(self, night):
        assert night(1.0, memory=2**22).reason.startswith("peak memory is 2.00x")

    def test_other_hardware_or_work_needs_a_history_of_its_own(self, night):
        assert "no run of this build on this hardware" in night(9.0, device="slide rule").reason
        assert "with the same workload" in night(9.0, options={"output_len": 2}).reason
        accepted = night(9.0, device="slide rule", options={"accept_speed": True})
        assert (accepted.update, night(9.0, device="slide rule").verdict) == ("stored", "measured")

    def test_a_history_that_is_cut_short_still_fails_a_gross_slowdown(self, night, project):
        for file in sorted((project.path / "nights").iterdir())[1:]:
            file.unlink()
        assert [night(seconds).verdict for seconds in (10, 1.8)] == ["fail", "measured"]

    def test_a_recording_begins_a_history_only_for_a_new_build(self, night):
        assert quantgate.run(kinds=["drift"], update=True).ok
        shutil.rmtree("nights")
        assert night(10, options={"update": True}).cause == "lost_history"

    def test_an_accepted_timing_gives_both_speeds(self, night):
        before, now = night(10, options={"accept_speed": True}).updated.split()[1::2]
        assert float(before) == pytest.approx(10 * float(now), rel=0.1)

    def test_what_histories_are_filed_under_never_changes(self, night):
        timing = night(1.0).timing
        assert timing.work == "3e7a1eb4ac043bbd"
        assert re.fullmatch(r"abacus; \d+ cores of .+", timing.hardware)

    def test_a_damaged_file_is_named_and_a_copy_counts_once(self, night, project):
        first, second, _ = sorted((project.path / "nights").iterdir())
        (project.path / "nights" / "results.json").write_bytes(first.read_bytes())
        (project.path / "nights" / "other.json").write_text(json.dumps({"benchmarks": []}))
        second.write_text("")
        check = night(1.0)
        assert (check.verdict, check.gates[0].more_needed) == ("invalid", 1)
        [note] = check.notes
        assert f"{second.name} is damaged" in note


@pytest.mark.parametrize(
    ("seconds", "versions", "is_suspect"),
    [((2, 2), "11", True), ((2, 1), "11", False), ((1, 2), "11", False), ((2, 2), "22", False)],
)
def test_the_machine_is_the_suspect_if_all_slow_down_unchanged(
    project, seconds, versions, is_suspect
):
    def night(seconds, versions="11", **options):
        builds = zip(("bf16", "nf4"), seconds, versions, strict=True)
        args = {name: {"seconds": 1, "version": version} for name, _, version in builds}
        for name, own in zip(args, seconds, strict=True):
            paces[name] = own
        project.configure(args, speed={"history": "nights", "min_runs": 3, "confirmations": 0})
        return quantgate.run(kinds=["speed"], **options).checks

    paces, set_clock = {}, Scripted._set_clock
    with patch.object(
        Scripted,
        "_set_clock",
        lambda own, _: set_clock(own, paces[own.launch.variant.quantization]),
    ):
        for number in range(3):
            night((1, 1), accept_speed=not number)
        failed = [check for check in night(seconds, versions) if check.verdict == "fail"]
    assert len(failed) == seconds.count(2)
    for check in failed:
        assert any("The machine is the suspect" in note for note in check.notes) == is_suspect
        assert ("the machine" in [one.where for one in check.suspects]) == is_suspect


class TestRatio:
    def run(self, project, monkeypatch, seconds, machine):
        """The machine takes `machine` times as long while nf4 is timed."""

        def read(yardstick, _):
            return Reading(1 if yardstick._engine.variant.is_reference else machine, 0.1, 0.1)

        monkeypatch.setattr(Yardstick, "read", read)
        project.configure([paced(1.0), paced(seconds, quantization="nf4")])
        return "\n".join(closing_lines(quantgate.run(kinds=["speed"]).checks, colour=False))

    @pytest.mark.parametrize(
        ("seconds", "machine", "shown"),
        [
            (0.5, 1, "2.00x [1.89, 2.12]"),
            (1.02, 1, "unclear [0.92, 1.04]"),
            (1.5, 2, "unclear [0.63, 2.83]"),
            (0.8, 0.5, "unclear [0.29, 1.33]"),
            (0.5, 2, "2.00x [1.89, 8.48]"),
        ],
    )
    def test_its_interval_includes_the_machine(self, project, monkeypatch, seconds, machine, shown):
        text = self.run(project, monkeypatch, seconds, machine)
        assert shown in text
        assert ("cannot tell which build is faster" in text) == shown.startswith("unclear")

    def test_a_speedup_that_the_machine_explains_is_left_to_pairs(self, project, monkeypatch):
        self.run(project, monkeypatch, 0.4, 0.4)
        variants = [paced(1.0), paced([0.4, 1.0], quantization="nf4")]
        project.configure(variants, budget={"nf4": {"min_speedup": 1.5}})
        assert timed(project).verdict != "pass"


class TestPairs:
    def run(self, project, seconds, args=None, **tables):
        variants = [paced(1.0), paced(seconds, name="new", speed_against="BF16")]
        for variant in variants:
            variant["args"] |= args or {}
        project.configure(variants, **tables)
        return timed_alone(project)

    def order(self, project, event="load"):
        return "".join("B" if name.endswith("new") else "A" for name in project.journal(event))

    def test_both_stay_loaded_and_six_loads_decide(self, project, child_processes):
        check = self.run(project, 1.1)
        assert check.reason.startswith(
            "speed is 0.91x that of bf16 (interval: 0.89x to 0.95x), in 15"
        )
        assert (check.verdict, self.order(project), check.notes) == ("fail", "BAABBA", [])
        # After the check's own four rounds and two warm-ups, a pair shares its prompts.
        pairs = project.journal("generate")[6:16]
        assert pairs[::2] == pairs[1::2]
        assert len(set(pairs)) == 5

    def test_the_same_speed_passes_in_four_loads(self, project):
        assert (self.run(project, 1.0).verdict, self.order(project)) == ("pass", "BAAB")

    def test_loads_that_disagree_a_little_are_named(self, project):
        check = self.run(project, [1.14, 1.02, 1.14], speed={"max_pairs": 6})
        assert (check.verdict, len(project.journal("load"))) == ("inconclusive", 6)
        assert "differed by +14%, +2%, +14%. If those agree" in check.reason

    def test_a_build_that_is_slow_on_most_loads_fails(self, project):
        check = self.run(project, [1.6, 1.6, 1.0, 1.6])
        assert check.verdict == "fail"
        assert "differed too much between two loads" in check.notes[0]

    def test_an_error_in_a_later_round_is_not_put_down_to_memory(self, project):
        check = self.run(project, 1.0, {"sound_calls": 7})
        assert (check.verdict, len(project.journal("load"))) == ("invalid", 2)

    def test_the_build_that_waits_is_stopped(self, project, child_processes, monkeypatch):
        stopped, run_round = [], Engine.run_round

        def watched(engine, traffic, doing):
            pids = map(int, project.journal("pid")[-2:])
            if "pair" in doing:
                # A signal takes a moment to arrive.
                time.sleep(0.02)
                stopped.append(sum(psutil.Process(pid).status() == "stopped" for pid in pids))
            return run_round(engine, traffic, doing)

        monkeypatch.setattr(Engine, "run_round", watched)
        self.run(project, 1.0)
        assert max(stopped) == 1

    @pytest.mark.parametrize("gpus", [[], [[60, 20]], [[10, 70], [41, 39]]])
    def test_with_no_room_each_timing_has_its_own_load(self, project, gpus):
        check = self.run(project, 1.6, {"device_type": "cuda", "gpus": gpus})
        assert (check.verdict, self.order(project)) == ("fail", "B" + "ABBAABBAAB")
        assert "bf16 did not fit in memory" in check.notes[0]

    def test_a_gpu_with_room_holds_both(self, project):
        self.run(project, 1.6, {"device_type": "cuda", "gpus": [[30, 50]]})
        assert len(project.journal("load")) == 6

    def test_builds_that_can_sleep_take_turns_on_the_gpu(self, project, monkeypatch):
        spec = EngineSpec(adapter="", sleeping_changes=lambda _: {"sleeps": True})
        monkeypatch.setattr(interleave, "engine_spec", lambda _: spec)
        check = self.run(project, 1.1, {"device_type": "cuda", "gpus": [[72, 8]]})
        assert (check.verdict, self.order(project)) == ("fail", "B" + "BAABBA")
        assert self.order(project, "sleep").startswith("BA" + "BABA")
        assert self.order(project, "wake").startswith("BABAB")

    def test_a_round_that_fails_beside_a_sleeping_build_falls_back(self, project, monkeypatch):
        spec = EngineSpec(adapter="", sleeping_changes=lambda _: {"sleeps": True, "sound_calls": 1})
        monkeypatch.setattr(interleave, "engine_spec", lambda _: spec)
        check = self.run(project, 1.6, {"device_type": "cuda", "gpus": [[72, 8]]})
        assert (check.verdict, check.payload.interleaved["bf16"].mode) == ("fail", "reloaded")

    def test_a_second_load_that_fails_falls_back_and_says_so(self, project):
        variants = [paced(1.0), paced(1.6, name="new", speed_against="bf16")]
        variants[0]["args"]["failing_loads"] = [2]
        project.configure(variants)
        check = timed_alone(project)
        assert check.reason.startswith(
            "speed is 0.62x that of bf16 (interval: 0.61x to 1.00x), in 5"
        )
        assert "the abacus is full" in check.notes[0]

    def test_reloading_on_request_adds_pairs_up_to_the_cap(self, project):
        speed = {"max_pairs": 7, "keep_loaded": False}
        check = self.run(project, [1, *[0.7, 1.5] * 4], speed=speed)
        assert (check.verdict, check.notes) == ("inconclusive", [])
        assert len(project.journal("load")) == 1 + 2 * 7

    def test_an_unknown_baseline_is_a_usage_error(self, project):
        project.configure([paced(1), paced(1, name="new", speed_against="bf16+old")])
        with pytest.raises(
            InputError, match=re.escape("is compared with 'bf16+old', which the matrix")
        ):
            timed(project)


@pytest.mark.parametrize(
    ("seconds", "verdict", "loads"), [(0.4, "pass", 2), (0.6, "pass", 5), (1.1, "fail", 7)]
)
def test_a_required_speedup_takes_pairs_unless_it_is_ample(project, seconds, verdict, loads):
    variants = [paced(1.0), paced(seconds, quantization="nf4")]
    project.configure(variants, budget={"nf4": {"min_speedup": 1.5}})
    assert (timed(project).verdict, len(project.journal("load"))) == (verdict, loads)


def test_a_baseline_that_cannot_run_neither_hides_a_failure_nor_skips(project):
    old = {"quantization": "bf16", "args": {"fault": "unsupported@load"}}
    for budget, verdict in (({}, "invalid"), ({"peak_memory_gib": 1e-6}, "fail")):
        project.configure([old, paced(1, name="new", speed_against="bf16", budget=budget)])
        assert timed_alone(project).verdict == verdict


def test_a_limit_that_no_workload_would_test_is_a_usage_error(project):
    project.configure(budget={"nf4": {"min_speedup": 2}}, throughput={"concurrency": 2})
    with pytest.raises(InputError, match="no throughput workload runs on it"):
        timed(project)


def test_a_gated_metric_that_the_engine_lacks_is_invalid(project):
    project.configure({"bf16": {"memory": 0}}, budget={"bf16": {"peak_memory_gib": 1}})
    check = timed(project)
    assert (check.verdict, check.reason.partition(",")[0]) == (
        "invalid",
        "peak_memory_bytes is gated",
    )


@pytest.mark.parametrize("options", [{}, {"throughput_prompts": "prompts.jsonl"}])
def test_every_round_has_fresh_prompts_and_every_variant_the_same(project, options):
    assert timed(project, rounds=4, warmup=2, **options).verdict == "measured"
    calls = project.journal("generate")
    assert len(set(calls[:6])) == 6
    assert calls[:6] == calls[6:]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"short": 1}, "gave 3 tokens for prompt 1, not the 4 asked for"),
        ({"drop": 1}, "gave 1 answers to 2 prompts"),
        ({"cached": 8}, "came from a prefix cache"),
        ({"max_length": 10}, "over the engine's maximum length of 10"),
    ],
)
def test_a_round_that_did_less_work_is_invalid(project, fault, reason):
    project.configure({"bf16": fault})
    check = timed(project, warmup=0)
    assert (check.verdict, reason in check.reason) == ("invalid", True)
