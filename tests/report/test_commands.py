"""Every command that a report prints is run, and does what its sentence says."""

import html
import re
import shlex
from pathlib import Path

import pytest
from support.data import sums, write_rows

import quantgate
from quantgate.cli.main import main

SOUND = {"seconds": 1, "noise": 0.3}
both_programs = pytest.mark.parametrize(
    "shell", ["pytest benchmarks --qg-history=h", "quantgate run --history h"], indirect=True
)


@pytest.fixture
def shell(request, project, monkeypatch):
    """Runs a command line. With none, the night's, which is `quantgate run` unless it is given."""
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    nightly = getattr(request, "param", "quantgate run --history h")

    def shell(command=nightly, *more):
        program, *words = [*shlex.split(command), *more]
        return main(words) if program == "quantgate" else project.run(*words).ret

    shell.nightly = nightly
    return shell


def configure(project, **nf4):
    write_rows(project.path / "sums.jsonl", sums(200))
    builds = {"bf16": {"seconds": 1}, "nf4": SOUND | nf4}
    project.configure(
        [{"engine": "solver", "quantization": q, "args": args} for q, args in builds.items()],
        tasks=[{"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 12}],
        budget={"nf4": {"accuracy_drop": 0.3}},
        speed={"min_runs": 3, "confirmations": 0},
    )


def printed_steps():
    """Each sentence with its command, which both formats must agree on."""
    assert main(["report", "h", "quantgate-results", "--html=r.html", "--markdown=r.md"]) == 0
    pattern = r'<li>([^<]*)<pre class="command">([^<]*)</pre></li>'
    steps = [
        [*map(html.unescape, step)] for step in re.findall(pattern, Path("r.html").read_text())
    ]
    assert re.findall(r"```sh\n(.*)\n```", Path("r.md").read_text()) == [c for _, c in steps]
    return steps


@pytest.mark.parametrize(
    ("change", "kind"),
    [({"noise": 0.8}, "drift"), ({"seconds": 2}, "speed"), ({"wrong": [*range(30)]}, "accuracy")],
)
def test_a_failure_can_be_run_again_explained_and_last_accepted(
    project, shell, capsys, change, kind
):
    configure(project)
    assert quantgate.run(update=True, history="h").ok
    assert all(quantgate.run(kinds=["speed"], history="h").ok for _ in range(3))
    configure(project, **change)
    assert shell() == 1
    steps = dict(printed_steps())
    texts = ["To run it again:", "To confirm the cause:", "If the change is intended, accept it:"]
    rerun, explain, accept = (steps[text] for text in texts)
    assert [*steps.values()] == [*[rerun, explain][:: 1 if kind == "speed" else -1], accept]
    stored = project.stored()
    assert shell(rerun) == 1
    assert [(c["kind"], c["verdict"]) for c in project.results()["checks"]] == [(kind, "fail")]
    capsys.readouterr()
    assert shell(explain) == 0
    assert next(iter(change)) in capsys.readouterr().out
    assert project.stored() == stored
    assert [shell(accept), shell()] == [0, 0]


def test_an_engine_that_is_down_has_one_card_whose_command_passes_once_it_is_up(project, shell):
    configure(project)
    shell(shell.nightly, "--snapshot-update")
    configure(project, fault="oom@load")
    assert shell() == 1
    (_, rerun), (_, explain) = printed_steps()
    assert (shell(rerun), shell(explain)) == (1, 0)
    configure(project)
    assert shell(rerun) == 0


@both_programs
def test_a_missing_snapshot_is_only_recorded(project, shell):
    configure(project)
    assert shell() == 1
    record, *timings = dict.fromkeys(command for _, command in printed_steps())
    assert ("--snapshot-update" in record, len(timings)) == (True, 2)
    assert [*map(shell, [record, *timings]), shell()] == [0] * 4


@both_programs
def test_joined_commands_cover_every_check_of_a_card(project, shell):
    configure(project)
    shell(shell.nightly, "--snapshot-update")
    configure(project, noise=0.8, wrong=[*range(30)])
    assert shell() == 1
    (_, explain), (_, rerun), (_, accept) = printed_steps()
    assert shell(rerun) == 1
    found = {(c["kind"], c["verdict"]) for c in project.results()["checks"]}
    assert found == {("drift", "fail"), ("accuracy", "fail")}
    assert [shell(explain), shell(accept), shell()] == [0, 0, 0]


def test_after_a_refused_update_the_command_accepts_all_that_was_withheld(project, shell):
    configure(project, noise=3)
    assert shell("quantgate run --snapshot-update -k 'not throughput'") == 1
    accept = project.check("nf4")["next_steps"][-1]["run"]
    configure(project)
    assert shell(accept["command"], "-k", *accept["tests"]) == 0
    checks = {(check["quantization"], check["kind"]) for check in project.results()["checks"]}
    assert checks == {("nf4", "drift"), ("nf4", "accuracy")}
    assert shell("quantgate run -k 'not throughput'") == 0
