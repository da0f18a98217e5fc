"""An engine of another package, declared through the `quantgate.engine_specs` entry point."""

import pytest

SPECS = """
from quantgate import EngineSpec

SPEC = EngineSpec(adapter="support.scripted:Scripted", arguments={"noise": float})
"""


@pytest.fixture
def declared(project):
    site = project.path / "site"
    (site / "specs.py").write_text(SPECS)
    with (site / "scripted-1.dist-info" / "entry_points.txt").open("a") as file:
        file.write("\n[quantgate.engine_specs]\nmine = specs:SPEC\nbroken = specs:EngineSpec")
    return project


def test_it_runs_with_its_declared_arguments(declared):
    declared.speed("--qg-engine=mine", "--qg-arg=noise=1").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--qg-engine=mine", "--qg-arg=nose=1"], "Did you mean 'noise'?"),
        (["--qg-engine=mine", "--qg-arg=noise=loud"], "noise must be float, not 'loud'"),
        (["--qg-engine=broken"], "is not a quantgate.EngineSpec"),
    ],
)
def test_mistakes_are_refused_before_any_load(declared, options, message):
    assert message in declared.speed(*options).stderr.str()
    assert not declared.journal("load")
