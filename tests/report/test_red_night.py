"""What the report says of a night with three red builds, and that it says nothing untrue."""

import html
import re
import time

from support.nights import change, night

from quantgate.core.payloads import Behaviour, DriftPayload
from quantgate.core.results import Check, Diagnosis, Suspect
from quantgate.core.rule import GateResult
from quantgate.errors import some
from quantgate.progress import Countdown, wait
from quantgate.report.causes import likely_cause
from quantgate.report.failure import failure_note
from quantgate.report.html import as_html
from quantgate.report.terms import TERMS, Glossary
from quantgate.store.history import read_runs
from quantgate.store.results import Results


def words(page):
    bare = re.sub(r"(?s)<(svg|style).*?</\1>|<[^>]*>", " ", page)
    return " ".join(html.unescape(bare).split())


def part(page, id_):
    return words(re.search(rf'(?s)<(section|ul) id="{id_}".*?</\1>', page)[0])


def report_on(folder, *results):
    for number, one in enumerate(results):
        one.write(folder / f"{number}.json")
    return as_html(read_runs([folder]))


def test_the_report_and_the_message_say_what_is_wrong_and_what_to_run(red_night):
    page = red_night.read_text()
    slow, worse, down = sorted(
        map(
            words,
            re.findall(r'(?s)<li><span class="badge \w+">\w+</span> <a href="#build.*?</li>', page),
        ),
        key=lambda line: ("int8" not in line, "nf4" not in line),
    )
    assert re.search(r"speed is 0\.35x .* New in this run\. To run it again: quantgate run", slow)
    assert re.search(
        r"KL rose .* Failing since .*:\d\d:\d\d UTC \(2 runs\).* quantgate explain", worse
    )
    assert re.search(r"drift, speed: .* -k 'test_drift\S+ or test_throughput\S+'$", down)
    assert "No cause found" not in part(page, "build3")

    broken = [*map(words, re.findall(r'<td[^>]*class="broken">.*?</td>', page))]
    assert len(broken) == 2
    assert "0.35x its history, limit 0.91x" in broken[0]
    assert re.search(r"limit [\d.]+, from the accepted", broken[1])

    results = Results.read(red_night.with_name("quantgate-results") / "results.json")
    [check] = [c for c in results.checks if (c.quantization, c.kind) == ("nf4", "drift")]
    what, cause, purpose, command, gap = failure_note(check).splitlines()[:5]
    assert re.fullmatch(r"FAIL: KL rose from the accepted .*limit is 1\.1\d\)\.", what)
    assert cause.startswith("Likely cause: ")
    assert (purpose, command.split()[:2], gap) == (
        "To confirm the cause:",
        ["quantgate", "explain"],
        "",
    )
    assert "\n  KL: KL divergence" in failure_note(check)

    # Each term is defined once, before the next part of the page begins.
    defined = set()
    for piece in re.split(r"(?<=</dl>)", page.partition("<body>")[2]):
        text, _, definitions = piece.partition('<dl class="terms">')
        names = re.findall(r"<dt>(.*?)</dt>", definitions)
        assert not defined.intersection(names)
        defined.update(names)
        assert Glossary(defined).new_terms(words(re.sub(r"(?s)<pre.*?</pre>", "", text))) == []
    assert {"KL", "accepted", "invalid", "reference"} <= defined


def test_no_caption_describes_what_is_not_on_the_page(tmp_path):
    page = words(report_on(tmp_path, *map(night, range(3))))
    for absent in ("Recovery", "red cross", "A ring", "red figure", "dotted line", "Small print"):
        assert absent not in page
    assert "A red cross" in report_on(
        tmp_path, *map(night, range(2)), change(night(2), verdict="fail")
    )


def test_checks_that_went_wrong_in_different_runs_are_dated_apart(tmp_path):
    nights = [night(number) for number in range(3)]
    change(nights[1], lambda check: check.key[:2] == ("vllm-model0-awq", "drift"), verdict="fail")
    change(nights[2], lambda c: c.quantization == "awq" and c.kind != "speed", verdict="fail")
    card = part(report_on(tmp_path, *nights), "build1")
    assert (
        "drift: Failing since 2026-01-02 00:00:00 UTC (2 runs). It last passed on 2026-01-01"
        in card
    )
    assert "gsm8k: New in this run. It last passed on 2026-01-02" in card


def test_an_inconclusive_build_is_at_the_top_unless_the_run_allows_it(tmp_path):
    results = change(night(0), lambda check: check.quantization == "awq", verdict="inconclusive")
    assert "inconclusive vllm-model0-awq" in (top := part(report_on(tmp_path, results), "summary"))
    assert "Left out as not passing: vllm-model0-awq" in top
    results.allowed.append("inconclusive")
    assert "inconclusive" not in part(report_on(tmp_path, results), "summary")


def test_the_ladder_and_a_servers_behaviours_are_shown(tmp_path):
    behaviours = [Behaviour("text", "pass"), Behaviour("stop_strings", "fail", "it went <on>")]
    payload = DriftPayload(ladder={8: 0.002, 6: 0.01, 4: 0.2}, behaviours=behaviours)
    metrics = {"equivalent_bits": 4.93, "bits_per_weight": 4.25}
    is_awq = lambda check: check.key[:2] == ("vllm-model0-awq", "drift")  # noqa: E731
    page = report_on(tmp_path, change(night(0), is_awq, payload=payload, metrics=metrics))
    assert "4.9 equivalent bits, and it takes 4.25 bits per weight" in part(page, "ladder")
    assert "fail stop_strings: it went <on> pass text" in part(page, "behaviour")


def test_a_cause_is_a_suspect_or_the_gates_usual_one_or_says_what_cannot_be_seen():
    def cause(gate, **fields):
        check = change(night(0), verdict="fail", diagnosis=Diagnosis(changed={}), **fields).checks[
            3
        ]
        return likely_cause(Check.judged(check, [GateResult(name=gate, verdict="fail")]))

    assert cause("decode_gap", suspects=[Suspect("version", "torch", "1 -> 2")]).endswith("1 -> 2.")
    assert "KV cache" in cause("decode_gap")
    assert "have not changed since the snapshot" in cause("kl_regression")
    assert "does not reveal its settings or device" in cause(
        "kl_regression", provenance={"device_type": "server"}
    )


def test_a_list_never_ends_in_one_more():
    assert (some([*"abcd"]), some([*"abcde"])) == ("a, b, c, d", "a, b, c and 2 more")


def test_each_term_is_found_by_its_own_pattern_only_once():
    glossary = Glossary()
    text = "only measured, (hash 1a2b), " + ", ".join(term.name for term in TERMS)
    assert (glossary.new_terms(text), glossary.new_terms(text)) == ([*TERMS], [])


def test_progress_gives_the_time_left_and_starts_again_with_a_new_job(monkeypatch):
    clock = iter([0, 10, 20, 30, 630])
    monkeypatch.setattr("quantgate.progress.time.monotonic", lambda: next(clock))
    countdown = Countdown()
    said = [countdown.describe(*step) for step in [(2, 10), (10, 10), (0, 4), (1, 4)]]
    monkeypatch.undo()
    assert said == ["2/10, about 40 s left", "10/10", "0/4", "1/4, about 30 min left"]


def test_a_wait_lasts_as_long_as_it_says():
    said, start = [], time.monotonic()
    wait(said.append, -1, "overdue")
    wait(said.append, 0.05, "waiting")
    assert (said, time.monotonic() - start >= 0.05) == (["waiting, 0 s left"], True)


def test_a_top_line_has_one_checks_finding_and_date_and_names_the_other_checks(tmp_path):
    nights = [night(number) for number in range(3)]
    for one in nights[1:]:
        change(one, lambda c: c.key[:2] == ("vllm-model0-awq", "accuracy"), verdict="fail")
    change(nights[2], lambda c: c.key[:2] == ("vllm-model0-awq", "drift"), verdict="fail")
    line = "gsm8k: fine. Failing since 2026-01-02 00:00:00 UTC (2 runs). Also not passing: drift."
    assert line in part(report_on(tmp_path, *nights), "summary")


def test_an_unfinished_run_is_not_headed_as_passed_and_a_recovered_build_is_not_failing(tmp_path):
    last = night(2)
    last.exit_status = None
    page = words(report_on(tmp_path, night(0), change(night(1), verdict="fail"), last))
    assert "INVALID The run as a whole has a problem." in page
    assert "failing since" not in page


def test_a_build_that_has_just_slowed_is_compared_with_the_same_run_of_the_other(tmp_path):
    nights = [night(number) for number in range(5)]
    for one in nights:
        one.checks = one.checks[:6]
    for check, speed in zip(nights[-1].checks[1::3], (400, 520), strict=True):
        check.metrics["output_tokens_per_second"] = speed
    change(nights[-1], lambda check: check.key[:2] == ("vllm-model0-fp8", "speed"), verdict="fail")
    assert "400 tokens/s over 1 run" in part(report_on(tmp_path, *nights), "tradeoff")
