import json

import pytest


def test_recording_then_passing(project):
    project.drift("--snapshot-update").stdout.fnmatch_lines(["2 snapshots generated."])
    assert project.check("nf4")["metrics"]["kl"] > 0.01
    before = project.stored()
    assert sorted(path.name for path in project.snapshots.iterdir()) == ["bf16.json", "nf4.json"]
    project.drift().stdout.fnmatch_lines(["2 snapshots passed."])
    assert project.verdicts() == {"bf16": "pass", "nf4": "pass"}
    project.record()
    assert project.stored() == before


def test_a_quantized_variant_cannot_create_the_reference(project):
    result = project.drift("--snapshot-update", "--qg-quant=nf4")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["INVALID: no reference snapshot at *bf16.json.", "*--snapshot-update --qg-quant=bf16"]
    )
    assert project.stored() == {}


def test_a_quantized_variant_cannot_change_the_reference(project):
    project.record()
    reference = (project.snapshots / "bf16.json").read_bytes()
    project.configure({"nf4": {"noise": 0.7}, "bf16": {"fault": "kill@load"}})
    project.drift("--snapshot-update").assert_outcomes(passed=1, failed=1)
    assert (project.snapshots / "bf16.json").read_bytes() == reference


def test_quantized_weights_labelled_bf16_cannot_write_the_reference(project):
    project.configure({"bf16": {"found": "nf4"}})
    result = project.drift("--snapshot-update")
    result.stdout.fnmatch_lines(["INVALID: *labelled bf16, but the loaded weights are nf4*"])
    assert project.stored() == {}


def test_a_former_reference_is_not_overwritten_with_accepted_drift(project):
    project.record()
    reference = (project.snapshots / "bf16.json").read_bytes()
    project.configure({"fp32": {}, "bf16": {}}, reference="fp32")
    project.drift("--snapshot-update").stdout.fnmatch_lines(["INVALID: *bf16.json holds*Move it*"])
    assert (project.snapshots / "bf16.json").read_bytes() == reference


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


def test_drift_over_budget_is_never_accepted(project):
    project.record()
    before = project.stored()
    project.configure({"bf16": {}, "nf4": {"noise": 3}})
    result = project.drift("--snapshot-update")
    result.stdout.fnmatch_lines(
        ["FAIL: KL * is over the default budget of 0.5, so nothing was recorded"]
    )
    assert project.stored() == before
    assert project.check("nf4")["metrics"]["kl"] > 0.5


def test_an_improvement_is_accepted_though_it_would_pass(project):
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.2}})
    project.record()
    project.configure()
    project.drift()
    assert project.verdicts() == {"bf16": "pass", "nf4": "fail"}


def test_a_new_reference_voids_accepted_drift(project):
    project.record()
    (project.model / "model.safetensors").write_text("other weights")
    project.drift("--snapshot-update", "-k", "bf16").assert_outcomes(passed=1)
    project.drift().stdout.fnmatch_lines(["INVALID: *nf4.json was accepted against another ref*"])
    project.record()
    project.drift().assert_outcomes(passed=2)


def test_updating_new_snapshots_only_keeps_the_old(project):
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}, "int8": {}})
    project.drift("--snapshot-update-new-only")
    assert project.verdicts() == {"bf16": "pass", "nf4": "fail", "int8": "pass"}


@pytest.mark.parametrize("name", ["bf16", "nf4"])
def test_a_missing_snapshot_is_named_with_its_fix(project, name):
    project.record()
    (project.snapshots / f"{name}.json").unlink()
    project.drift("-k", name).stdout.fnmatch_lines(
        [f"INVALID: no * snapshot at snapshots/*/{name}.json.", "  pytest *--snapshot-update*"]
    )
    assert project.verdicts() == {name: "invalid"}


@pytest.mark.parametrize("name", ["bf16", "nf4"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"\xff\x00\xc3" * 50,
        lambda data: b"<<<<<<< HEAD\n" + data,
        lambda data: data.replace(b'"id":"q3"', b'"id":"zz"'),
    ],
    ids=["cut", "empty", "binary", "conflict", "edited"],
)
def test_a_damaged_snapshot_is_named_with_its_fix(project, name, damage):
    project.record()
    path = project.snapshots / f"{name}.json"
    good = path.read_bytes()
    path.write_bytes(damage(good))
    project.drift("-k", name).stdout.fnmatch_lines(
        [f"INVALID: *{name}.json is damaged*Restore it from git*", "  pytest *--snapshot-update*"]
    )
    project.record()
    assert path.read_bytes() == good


@pytest.mark.parametrize("name", ["bf16", "nf4"])
@pytest.mark.parametrize("args", [[], ["--snapshot-update"]])
def test_a_newer_format_is_named_and_never_overwritten(project, name, args):
    project.record()
    path = project.snapshots / f"{name}.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))
    before = project.stored()
    result = project.drift("-k", name, *args)
    result.stdout.fnmatch_lines([f"INVALID: *{name}.json has format version 99*Upgrade quantgate."])
    assert project.stored() == before


def test_snapshots_checked_out_with_windows_line_ends_still_pass(project):
    project.record()
    for path in project.snapshots.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    project.drift().assert_outcomes(passed=2)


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
