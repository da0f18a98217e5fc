"""The results that earlier releases wrote open whole, and are reported as they were then."""

import html
import json
import re
from pathlib import Path

import pytest
from msgspec import to_builtins

from quantgate.report.html import as_html
from quantgate.report.markdown import as_markdown
from quantgate.report.terminal import closing_lines
from quantgate.store.history import read_history, read_runs, result_files
from quantgate.store.results import Results

HERE = Path(__file__).parent
V2 = HERE / "v0.2" / "project"
FILES = [*result_files(HERE)]
RED = sorted(V2.glob("red/*"))
# The gates that are now a check's `problem`, and those that have another name.
PRECONDITIONS = ("error", "evidence", "quantized", "reported")
MERGED = {
    "baseline_score": "accuracy_drop",
    "speed_floor": "speed_limit",
    "slo_unmet": "speed_limit",
}
# Release 0.1 defined these otherwise.
PHASE_RATES = ("prefill_tokens_per_second", "decode_tokens_per_second")


def name(path):
    return str(path.relative_to(HERE)).replace("/project", "")


def assert_holds(new, old, where=()):
    """`new` has all that `old` has, and may have further fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, (*where, key)
            assert_holds(new[key], value, (*where, key))
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for at, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, (*where, at))
    else:
        assert new == old, where


def documented(check):
    """A stored check under today's names, without what was for quantgate's own use."""
    del check["details"]
    check["provenance"].pop("records", None)
    if check["timing"] and not check["timing"].pop("revisions", None):
        check["metrics"] |= {f"{rate}_v1": check["metrics"].pop(rate) for rate in PHASE_RATES}
    check["gates"] = [gate for gate in check.get("gates", []) if gate["name"] not in PRECONDITIONS]
    for gate in check["gates"]:
        del gate["details"]
        if gate["name"] == "baseline_score":
            gate["basis"] = {"baseline": gate.pop("value")}
        gate["name"] = MERGED.get(gate["name"], gate["name"])
    return check


@pytest.mark.parametrize("file", FILES, ids=name)
def test_every_documented_field_and_figure_survives(file, tmp_path):
    old, results = json.loads(file.read_text()), Results.read(file)
    assert old.pop("version") == 1
    old["checks"] = [*map(documented, old["checks"])]
    assert_holds(to_builtins(results), old)
    results.write(tmp_path / "results.json")
    assert Results.read(tmp_path / "results.json") == results


@pytest.mark.parametrize("file", FILES, ids=name)
def test_a_verdict_still_follows_from_the_gates_and_the_problem(file):
    for check in Results.read(file).checks:
        if check.gates or check.problem:
            assert check.judged(check.gates, check.problem).verdict == check.verdict


@pytest.mark.parametrize(
    ("run", "cause", "remedy", "words"),
    [
        ("down", "engine", None, "exited with"),
        ("blind", "lost_logprobs", "restore_logprobs", "logprobs"),
        ("unquantized", "input", None, "not running nf4"),
        ("unrecorded", "reference", "record_reference", "no reference snapshot"),
    ],
)
def test_a_gate_that_is_now_a_precondition_keeps_its_cause(run, cause, remedy, words):
    check = Results.read(V2 / "red" / run / "results.json").checks[0]
    assert (check.verdict, check.cause, check.remedy) == ("invalid", cause, remedy)
    assert words in check.problem.message


@pytest.mark.parametrize("folder", RED, ids=name)
def test_a_report_has_the_verdicts_reasons_suspects_and_commands_that_it_had(folder):
    then = (folder / "report.md").read_text().partition("\n### ")[0]
    then = then.replace("(argument)", "(engine argument)")
    now = as_markdown(read_runs([folder]))
    verdicts = re.findall(r"(?m)^(?:## .*|\S+ \*\*.*?\*\*, \w+)", then)
    facts = re.findall(r"(?m)^- (?!No suspect)(?:Suspect: )?(.*)", then)
    facts += re.findall(r"(?m)^\S+ \*\*.*?\*\*, \w+\. (.*?)\.* ?$", then)
    commands = re.findall(r"```sh\n(.*)", then)
    assert verdicts
    assert facts
    words = [word.strip("'") for command in commands for word in command.split()]
    assert [said for said in (*verdicts, *facts, *words) if said not in now] == []


@pytest.mark.parametrize(
    ("run", "evidence"),
    [
        ("worse", ["worst prompts", "items that changed", "layer trace", "all tasks"]),
        ("down", ["a thread has snapped"]),
        ("serving", ["Latency against throughput", "p99 at most 300"]),
    ],
)
def test_the_page_shows_a_failures_evidence(run, evidence):
    runs = read_runs([V2 / "red" / run])
    page = html.unescape(as_html(runs))
    for check in runs.latest.checks:
        if check.verdict != "pass":
            evidence = [*evidence, check.reason, *map(str, check.suspects)]
    assert [words for words in evidence if words not in page] == []


def test_the_outputs_of_a_timing_are_kept():
    checks = Results.read(V2 / "red" / "serving" / "results.json").checks
    assert "loom-tiny-bf16, serve-c1: the last round" in closing_lines(checks, colour=False)


def test_an_attribution_is_reported():
    runs = read_runs([V2 / "explained"])
    [(_, found)], [file] = runs.attributions, V2.glob("explained/explain/*/attribution.json")
    assert to_builtins(found) == json.loads(file.read_text()) | {"finer_groups": []}
    assert "The estimates of its 14 modules" in as_html(runs)


@pytest.mark.parametrize(("folder", "has_rates"), [("v1", False), ("v0.2", True)])
def test_a_history_opens_and_a_redefined_metric_is_no_baseline(folder, has_rates):
    history = read_history(HERE / folder / "project" / "history")
    assert (history.problems, [len(one.runs) for _, one in history.series]) == ([], [3, 3])
    runs = history.series[0][1].runs
    assert (PHASE_RATES[0] in runs[0].metrics) is has_rates


def test_no_file_names_the_machine_that_wrote_it():
    files = [file for file in V2.rglob("*") if file.is_file() and file.suffix != ".pyc"]
    assert [file for file in files if re.search(rb"/(tmp|home|root|usr)/", file.read_bytes())] == []
