import pytest

import quantgate
from quantgate.core.rule import GREEN


@pytest.fixture
def run(project):
    """Makes the project's drift checks without pytest, and returns them by quantization."""

    def run(update=False, **options):
        (project.path / "journal").write_text("")
        results = quantgate.run(kinds=["drift"], update=update, **options)
        return {check.quantization: check for check in results.checks}

    return run


@pytest.fixture
def verdicts(run):
    """As `run`, with each check's verdict alone."""
    return lambda **options: {name: check.verdict for name, check in run(**options).items()}


@pytest.fixture
def record(run):
    """As `run`, for an update that has to store every snapshot."""

    def record(**options):
        checks = run(update=True, **options)
        for check in checks.values():
            assert (check.verdict in GREEN, check.update) == (True, "stored"), check.reason
        return checks

    return record
