from pathlib import Path

import pytest

from quantgate.cli.main import main


@pytest.fixture
def red_night(project, monkeypatch):
    """The HTML report on five real runs of the scripted engine, of which the last has 3 red builds.

    nf4's KL has been higher for two runs, int8 has just become slow, and fp16's engine is down.
    """
    monkeypatch.setattr("sys.dont_write_bytecode", False)

    def run(*words, **changes):
        noises = {"bf16": 0, "fp32": 0.02, "fp16": 0.02, "int8": 0.15, "nf4": 0.2}
        builds = {
            name: {"noise": noise, "seconds": 1 - 2 * noise} | changes.get(name, {})
            for name, noise in noises.items()
        }
        project.configure(builds, speed={"min_runs": 3, "confirmations": 0})
        return main(["run", "--history", "history", *words])

    worse = {"noise": 0.4, "version": "2"}
    assert [run("--snapshot-update"), run(), run(), run(nf4=worse)] == [0, 0, 0, 1]
    assert run(nf4=worse, int8={"seconds": 2}, fp16={"fault": "oom@load"}) == 1
    assert main(["report", "history", "quantgate-results", "--html", "report.html"]) == 0
    return Path("report.html").absolute()
