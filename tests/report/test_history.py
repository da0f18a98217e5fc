"""What a report says of a history with failures and outages, and what it does not claim."""

import math
import re

import numpy as np
import pytest
from msgspec.structs import replace
from support import nights
from support.nights import DOWN, FLAKY, UNSURE, WORSE, change, night, troubled_night

from quantgate.core.payloads import HistoryBasis
from quantgate.core.results import Timing
from quantgate.core.rule import GateResult
from quantgate.report import trends
from quantgate.report.exhibits import exhibits
from quantgate.report.html import as_html
from quantgate.report.markdown import as_markdown
from quantgate.report.overview import overview
from quantgate.report.speed import wording
from quantgate.report.tradeoff import tradeoffs
from quantgate.store.history import read_runs

SPEED = "output_tokens_per_second"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return nights.write_troubled_nights(tmp_path_factory.mktemp("nights"))


@pytest.fixture(scope="module")
def runs(folder):
    return read_runs([folder])


@pytest.fixture(scope="module", params=[as_markdown, as_html], ids=["markdown", "html"])
def words(request, runs):
    """The report as it reads."""
    page = re.sub(r"(?s)<(svg|style).*?</\1>|<!---->|\\", "", request.param(runs))
    return " ".join(re.sub(r"<[^>]*>|[|*()]", " ", page).replace("&gt;", ">").split())


def alerts(runs):
    return [alert for found in overview(runs).alerts.values() for alert in found]


def written(tmp_path, *results):
    for number, one in enumerate(results):
        one.write(tmp_path / f"{number}.json")
    return read_runs([tmp_path])


def test_the_headline_counts_builds_and_each_has_one_alert(runs, words):
    assert (
        "Of 30 builds, 1 failed, 3 could not be judged, 1 was inconclusive and 25 passed" in words
    )
    assert [alert.variant for alert in alerts(runs)] == [WORSE, *DOWN, UNSURE]
    assert words.count("drift, speed, gsm8k: cannot connect") >= len(DOWN)


def test_a_failure_is_dated_across_an_outage_with_what_changed_then(words):
    assert re.search(
        r"since 2026-02-12 00:00:00 UTC 2 runs ?\. It last passed on 2026-02-11", words
    )
    assert re.search("changed when it began:? weights: 0123 -> 4567", words, re.IGNORECASE)
    assert "New in this run. It last passed on 2026-02-13" in words


def test_an_outage_does_not_hide_the_failure_before_it(folder):
    [alert, _] = alerts(read_runs([folder / str(n) for n in range(9)]))
    assert "It was failing when it was last judged, on 2026-02-12" in alert.history[0]


def test_a_failure_that_began_in_an_outage_or_before_the_history_says_so(folder):
    def onset(*numbers):
        return alerts(read_runs([folder / str(n) for n in numbers]))[0].history[0]

    assert "it was not judged in 1 run" in onset(6, 8, 9)
    assert "No earlier run in this report passed" in onset(7, 9)


def test_a_slowdown_is_another_cause_than_worse_answers(tmp_path):
    results = change(troubled_night(7), lambda c: c.key[:2] == (WORSE, "speed"), verdict="fail")
    found = overview(written(tmp_path, results)).alerts[WORSE]
    assert [[check.kind for check in one.checks] for one in found] == [
        ["drift", "accuracy"],
        ["speed"],
    ]


def test_no_red_build_is_left_out_of_a_comment(tmp_path):
    results = night(0, models=6, text="A long answer. " * 500)
    change(results, verdict="fail", reason="KL rose. " * 200)
    text = as_markdown(written(tmp_path, results))
    assert all(f"**{check.variant}**, fail" in text for check in results.checks)


def test_what_cannot_be_seen_is_not_said_to_be_unchanged(tmp_path, words):
    assert "does not reveal its weights, version, settings or device: vllm-model3-bf16" in words
    assert f"in both runs: {WORSE}, {DOWN[0]}" in words
    servers = [change(night(n), provenance={"device_type": "server"}) for n in range(2)]
    assert "unchanged" not in as_html(written(tmp_path, *servers))
    assert "device are unchanged for" in as_html(written(tmp_path, night(0), night(1)))


def test_a_build_has_one_name_and_one_verdict_and_a_caveat_names_its_check(words):
    row = re.search(
        rf"{UNSURE} [\d,]+ 3 rounds .*?0\.0\d+ at most 0\.6,? 34 prompts .*?% (\D+\d+k)", words
    )
    assert re.search("inconclusive:? gsm8k", row[1])
    assert re.search(f"Left out as not passing: {UNSURE} +gsm8k", words)
    assert "vllm awq" not in words


def advice(tmp_path, speeds, prices=(None, None)):
    """`speeds` has, for each night, those of bf16 and of fp8."""
    results = [night(number) for number in range(len(speeds))]
    for one, pair in zip(results, speeds, strict=True):
        one.checks = one.checks[:6]
        for at, speed, price in zip((1, 4), pair, prices, strict=True):
            speed, *timing = speed if isinstance(speed, tuple) else (speed, "a", "b")
            metrics = {SPEED: speed}
            if price:
                metrics |= {"price_per_hour": price, "cost_per_million_tokens": price / speed}
            one.checks[at] = replace(one.checks[at], metrics=metrics, timing=Timing(*timing))
    runs = written(tmp_path, *results)
    return [*tradeoffs(runs.latest.checks, runs.nights)][-1].advice


@pytest.mark.parametrize(
    ("speeds", "said"),
    [
        ([(100, 200)], "too close to call"),
        ([(100, 110), (105, 95), (98, 120)], "too close to call: vllm-model0-fp8 at"),
        (
            [(100, 200), (50, 101), (80, 159)],
            "That is 1.95 to 2.06 times as fast as bf16",
        ),
        # The last night alone would name the other.
        ([(100, 200)] * 12 + [(100, 90)], "The fastest sound build is vllm-model0-fp8"),
        ([(100, (200, "other work", "b"))] * 5 + [(100, 90)], "too close to call"),
        ([(100, 200)] * 5 + [(100, (90, "a", "b", True))], "too close to call"),
    ],
)
def test_the_fastest_is_named_on_the_historys_evidence(tmp_path, speeds, said):
    assert said in advice(tmp_path, speeds)


@pytest.mark.parametrize(
    ("prices", "said"),
    [
        ((100, 100), "The cheapest sound build is vllm-model0-fp8, at 0.627 [0.618, 0.636] for 1M"),
        ((100, 100), "That saves 49% to 51% against bf16. In quality it costs a KL of 0.0099"),
        ((100, 400), "The cheapest sound build is vllm-model0-bf16"),
        ((100, 200), "The cheapest sound build is too close to call"),
    ],
)
def test_the_cheapest_is_named_on_the_same_evidence(tmp_path, prices, said):
    assert said in advice(tmp_path, [(100, 200), (50, 101), (80, 159)], prices)


@pytest.mark.parametrize("builds", [2, 5, 30])
def test_a_winner_is_seldom_named_among_equals_and_nearly_always_if_twice_as_fast(builds):
    rng = np.random.default_rng(0)
    speeds = rng.lognormal(3, 0.24, 10_000)
    equal, twice = (
        [nights.named_fastest(rng, speeds, builds, 10, gain) for _ in range(200)] for gain in (1, 2)
    )
    assert sum(map(bool, equal)) <= 10
    assert twice.count("0") >= 180


def test_the_pareto_front_leaves_out_what_is_beaten_on_both_counts(runs):
    found = [*tradeoffs(runs.latest.checks, runs.nights)][1]
    assert [point.variant[12:] for point in found.front] == ["bf16", "fp8", "awq"]


def drawn(runs, kind, variant=WORSE):
    [chart] = (c for c in trends.charts(runs.nights) if c.kind == kind and variant in c.lines)
    return chart, trends.draw_trend(chart, trends.run_labels(runs.nights), [])


def test_a_trend_keeps_a_models_builds_together(runs):
    titles = [chart.title for chart in trends.charts(runs.nights) if chart.kind == "drift"]
    assert titles == [f"KL: org/model{number}" for number in range(6)]


def test_a_trend_breaks_at_an_outage_and_labels_its_failure_and_its_scale(runs):
    chart, axes = drawn(runs, "drift", FLAKY)
    line = [line for line in axes.lines if len(line.get_ydata()) == 10][[*chart.lines].index(FLAKY)]
    assert [at for at, value in enumerate(line.get_ydata()) if math.isnan(value)] == [3, 4]
    chart, axes = drawn(runs, "drift")
    assert [chart.last_onset(variant) for variant in chart.lines] == [None] * 4 + [7]
    assert axes.get_ylim()[1] in axes.get_yticks()
    assert (axes.get_yscale(), axes.get_ylabel()) == ("symlog", "log scale")
    assert drawn(runs, "speed")[1].get_ylabel() == ""
    assert drawn(runs, "accuracy")[1].get_ylim()[0] == 0


def test_the_worst_prompts_lead_with_the_figure_that_orders_them(runs, words):
    assert "KL 3.0000, up 2.9500 from the accepted 0.0500" in words
    check = troubled_night(9).checks[12]
    gate = GateResult(name="decode_gap", verdict="fail")
    prompt = replace(check.worst_prompts[0], decode_gap=0.5)
    check = replace(check, gates=[gate], worst_prompts=[prompt])
    assert exhibits(check)[0].figures.startswith("decode gap 0.5000")


@pytest.mark.parametrize(
    ("metric", "said"), [(SPEED, "speed at 0.22x"), ("ttft_p99", "ttft_p99 at 4.49x")]
)
def test_a_change_in_speed_is_a_ratio(metric, said):
    gate = GateResult(
        name="speed_step", verdict="pass", metric=metric, basis=HistoryBasis(fails_above=3)
    )
    gate = replace(gate, value=0, limit=0.1, min_detectable=3.49)
    assert wording(gate, night(0).checks[1]).detectable.startswith(said)


def test_a_red_build_is_left_out_of_the_ranking_and_not_called_over_budget(tmp_path):
    results = change(night(0), lambda check: check.kind == "accuracy", verdict="invalid")
    runs = written(tmp_path, results)
    said = next(tradeoffs(runs.latest.checks, runs.nights)).advice
    assert said.startswith(
        "No build can be named the fastest. Left out as not passing: vllm-model0-bf16 (gsm8k)"
    )


def test_one_command_covers_all_the_checks_of_a_card(runs):
    [step] = alerts(runs)[0].steps
    assert str(step.run) == "pytest -k 'drift or accuracy'"


def test_a_rerun_of_one_check_does_not_turn_the_night_green(tmp_path):
    rerun = night(50)
    rerun.checks = rerun.checks[12:15]
    seen = overview(written(tmp_path, troubled_night(9), rerun))
    assert seen.verdict == "inconclusive"
    assert (
        seen.headline[0]
        == f"Red in the run before, and not run again: {', '.join([UNSURE, *DOWN])}."
    )


def test_an_old_night_is_reported_as_it_was_then(folder):
    runs = read_runs([folder, folder / "7"])
    assert (len(runs.nights), runs.previous.started[:10]) == (8, "2026-02-11")


def test_a_second_change_during_a_failure_is_dated(tmp_path):
    last = change(troubled_night(9), lambda c: c.variant == WORSE, provenance={"weights": "89ab"})
    alert = alerts(written(tmp_path, troubled_night(6), troubled_night(7), last))[0]
    assert alert.changed == ["weights: 0123 -> 4567"]
    assert "changed again on 2026-02-14" in alert.history[0]


def test_skipped_nights_are_a_part_of_an_outage(tmp_path):
    results = [night(number) for number in range(4)]
    for one, verdict in zip(results[1:], ("skipped", "skipped", "invalid"), strict=True):
        one.checks[0] = replace(one.checks[0], verdict=verdict)
    for count in (3, 4):
        [alert] = alerts(written(tmp_path, *results[:count]))
        assert alert.since == f"Not judged since 2026-01-02 00:00:00 UTC ({count - 1} runs)."
