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
        ["INVALID: no reference snapshot at *bf16.json.", "*--snapshot-update --qg-quant=bf16"]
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
