"""The programs in the manual of release 0.2 (834e12f) still run."""

from pathlib import Path

import pytest
from test_docs import test_the_commands_run as run_programs

import quantgate

PAGES = sorted(Path(__file__).with_name("v0.2").glob("docs/*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_programs_run(page, project, forked_python, monkeypatch):
    # The changelog's upgrade step for a history that does not exist yet.
    if page.name in ("nightly.md", "speed.md"):
        project.configure(
            [{"engine": "solver", "quantization": ["bf16", "nf4"], "args": {"seconds": 1}}]
        )
        assert quantgate.run(kinds=["speed"], history="history", accept_speed=True).ok
    run_programs(page, project, forked_python, monkeypatch)
