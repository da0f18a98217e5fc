import csv
import html
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.nights import HOSTILE, change, hostile_night, night

from quantgate.cli.main import main


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def report(*runs, options=()):
        for number, results in enumerate(runs):
            results.write(Path("nights", str(99 - number), "results.json"))
        assert main(["report", "nights", *options]) == 0
        return capsys.readouterr().out

    return report


def test_the_verdict_and_what_changed_come_first(report):
    before, now = night(39), night(40)
    broken = ("vllm-model0-awq", "drift", "default")
    change(now, lambda c: c.key == broken, verdict="fail", reason="KL rose", metrics={"kl": 0.2})
    now.checks = [check for check in now.checks if check.quantization != "fp8"]
    text = report(before, now).replace("<!---->", "")
    expected = [
        "## ❌ quantgate: fail",
        "Of 4 builds, 1 failed and 3 passed.",
        "**vllm-model0-awq**, fail",
        "drift: KL rose",
        "New in this run. It last passed on 2026-02-09",
        "Changed when it began: version.vllm: 0.32.0 -\\> 0.33.0",
        "No longer run: vllm-model0-fp8, drift",
        "| build |",
        "The fastest sound build is too close to call",
    ]
    places = [text.index(words) for words in expected]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda r: setattr(r, "exit_status", None), "The run did not finish."),
        (lambda r: setattr(r, "exit_status", 1), "pytest exited with 1"),
        (lambda r: r.checks.clear(), "Nothing was judged"),
    ],
)
def test_a_run_that_is_not_whole_is_no_pass(report, spoil, words):
    results = night(0)
    spoil(results)
    text = report(results, options=["--html=r.html"]) + report()
    assert "quantgate: invalid" in text
    assert words in text


def test_text_stays_text_in_markdown(report):
    page = MarkdownIt("commonmark").enable("table").render(report(hostile_night(0)))
    tree = ElementTree.fromstring(f"<page>{page}</page>")
    assert not {"script", "a", "em", "img"} & {element.tag for element in tree.iter()}
    assert {len(row) for row in tree.find("table").iter("tr")} == {8}
    assert HOSTILE in [cell.text for cell in tree.iter("td")]
    assert html.escape(HOSTILE) in page[page.index("<pre>") : page.index("</pre>")]


def test_text_stays_text_in_a_spreadsheet(report):
    results = change(night(1), reason="=HYPERLINK(1)\n,")
    report(night(0), results, options=["--csv=all.csv"])
    with Path("all.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), rows[15]["reason"]) == (30, "'=HYPERLINK(1)\n,")
    assert (
        float(rows[16]["output_tokens_per_second"])
        == results.checks[1].metrics["output_tokens_per_second"]
    )


def test_markdown_fits_githubs_limits_and_is_appended_to_the_summary(report, monkeypatch):
    results = change(night(0, models=80, text="Hi"), verdict="fail", reason="é" * 300)
    Path("summary.md").write_text("x" * 1_000_000)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    text = report(results)
    assert 60_000 < len(text.encode()) <= 65_536
    assert text.endswith("has the rest._\n")
    assert 1_040_000 < Path("summary.md").stat().st_size <= 2**20
    assert Path("summary.md").read_text().startswith("x" * 1_000_000 + "\n## ❌")


def test_a_damaged_night_is_named_but_a_damaged_last_run_is_an_error(report, capsys):
    Path("nights/old").mkdir(parents=True)
    Path("nights/old/results.json").write_text("{")
    assert "Left out: nights/old/results.json is damaged" in report(night(0))
    assert main(["report", "nights/99", "nights/old"]) == 2
    assert main(["report", "nights", "--html=nights/99/results.json"]) == 2
    assert "is not overwritten" in capsys.readouterr().err
