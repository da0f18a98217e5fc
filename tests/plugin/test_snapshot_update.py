"""Drift snapshots under syrupy's options and in its report."""

import pytest


def test_recording_then_passing(project):
    project.drift("--snapshot-update").stdout.fnmatch_lines(["2 snapshots generated."])
    project.drift().stdout.fnmatch_lines(["2 snapshots passed."])
    assert project.verdicts() == {"bf16": "pass", "nf4": "pass"}


def test_a_quantized_variant_cannot_create_the_reference(project):
    result = project.drift("--snapshot-update", "--qg-quant=nf4")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["INVALID: no reference snapshot at *bf16.json. *", "*--snapshot-update --qg-quant=bf16"]
    )
    assert project.stored() == {}


@pytest.mark.parametrize(
    ("variants", "args"),
    [
        ({"bf16": {}}, []),
        ({"bf16": {}, "nf4": {}}, ["-k", "bf16"]),
        ({"bf16": {}, "nf4": {"fault": "kill@score"}}, []),
        ({"bf16": {"fault": "unsupported@load"}, "nf4": {"fault": "unsupported@load"}}, []),
    ],
    ids=["left out", "deselected", "crashed", "skipped"],
)
@pytest.mark.parametrize("dirname", [[], ["--snapshot-dirname=snapshots"]])
def test_an_update_deletes_nothing(project, variants, args, dirname):
    project.record()
    (project.snapshots / "notes.json").write_text("{}")
    before = project.stored()
    project.configure(variants)
    project.run("--snapshot-update", *args, *dirname)
    assert project.journal("load")
    assert project.stored() == before


def test_updating_new_snapshots_only_keeps_the_old(project):
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}, "int8": {}})
    project.drift("--snapshot-update-new-only")
    assert project.verdicts() == {"bf16": "pass", "nf4": "fail", "int8": "pass"}


def test_a_build_that_x_cut_short_has_nothing_stored(project):
    own = "def test_e(engine): assert engine.variant.is_reference"
    tests = [f"def test_{name}(drift, snapshot): assert drift == snapshot" for name in "ab"]
    project.pytester.makepyfile(test_own="\n".join([tests[0], own, tests[1]]))
    assert project.run("test_own.py", "--snapshot-update", "-x").ret == 1
    assert [path.name for path in project.snapshots.iterdir()] == ["bf16.json"]


def test_the_timing_of_a_red_build_is_not_accepted(project):
    project.configure({"bf16": {}, "nf4": {"noise": 5}}, speed={"history": "nights"})
    assert project.run("benchmarks", "--snapshot-update", "--qg-accept-speed").ret == 1
    timings = [check["timing"] for check in project.results()["checks"] if check["timing"]]
    assert [(one["accepted"], one["left_out"]) for one in timings] == [(True, False), (False, True)]


def test_other_syrupy_snapshots_work_beside_drift(project):
    project.pytester.makepyfile(
        test_own="""
        def test_both(drift, snapshot):
            assert drift == snapshot
            assert [1, 2] == snapshot
        """
    )
    project.run("test_own.py", "--snapshot-update").assert_outcomes(passed=2)
    project.run("test_own.py").stdout.fnmatch_lines(["4 snapshots passed."])
