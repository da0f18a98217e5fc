"""The HTML report in headless Chromium."""

import re
import shutil

import pytest
from msgspec.structs import replace
from playwright.sync_api import sync_playwright
from support.nights import (
    DOWN,
    HOSTILE,
    UNSURE,
    WORSE,
    change,
    hostile_night,
    night,
    troubled_night,
    write_troubled_nights,
)

from quantgate.cli.main import main

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nights")
    for number, results in enumerate(
        [*map(night, range(37, 41)), hostile_night(41), hostile_night(42)]
    ):
        results.write(folder / f"{number}.json")
    assert main(["report", str(folder), "--html", str(folder / "report.html")]) == 0
    return (folder / "report.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install Chromium"
    with sync_playwright() as playwright:
        # With no name resolving, the browser's own background requests go nowhere.
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.mark.parametrize(("width", "scheme", "paper"), [(1280, "light", 255), (360, "dark", 18)])
def test_it_loads_nothing_fits_the_screen_and_shows_text_as_typed(
    browser, address, width, scheme, paper
):
    page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
    events = []
    page.on("request", lambda request: events.append(request.url))
    for trouble in ("console", "pageerror", "dialog"):
        page.on(trouble, lambda event: events.append(event))
    page.goto(address)
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert events == [address]
    assert page.locator("script, a:not([href^='#']), img, iframe").count() == 0
    assert page.locator("h1").inner_text().startswith("FAIL")
    assert page.locator("pre.prompt").first.inner_text() == HOSTILE
    assert page.locator("pre.reference").first.inner_text() == HOSTILE
    assert page.locator("pre.answer").first.inner_text().endswith(HOSTILE)
    assert page.locator("#matrix h3").inner_text() == HOSTILE
    assert page.locator("pre.reference .s2").count() > 0
    assert (page.locator("#tradeoff svg").count(), page.locator("#trends svg").count()) == (1, 3)
    assert "vllm: 0.32.0 -> 0.33.0" in page.locator("#trends").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("getComputedStyle(document.body).backgroundColor").startswith(
        f"rgb({paper},"
    )
    ink = page.evaluate("getComputedStyle(document.querySelector('svg text')).fill")
    assert ink == page.evaluate("getComputedStyle(document.body).color")


@pytest.fixture(scope="module", params=[1280, 360], ids=["desktop", "phone"])
def troubled(request, browser, tmp_path_factory):
    folder = write_troubled_nights(tmp_path_factory.mktemp("troubled"))
    assert main(["report", str(folder), "--html", str(folder / "report.html")]) == 0
    page = browser.new_page(viewport={"width": request.param, "height": 800})
    page.goto((folder / "report.html").as_uri())
    return page


def is_within(inner, outer):
    one, other = inner.bounding_box(), outer.bounding_box()
    return all(
        other[start] - 1 <= one[start] and one[start] + one[size] <= other[start] + other[size] + 1
        for start, size in (("x", "width"), ("y", "height"))
    )


def test_every_red_build_has_one_card_in_view_that_links_to_its_evidence(troubled):
    cards = troubled.locator(".alert h2:visible")
    assert [title.split()[1] for title in cards.all_inner_texts()] == [WORSE, *DOWN, UNSURE]
    assert troubled.evaluate("document.documentElement.scrollWidth <= innerWidth")
    links = troubled.locator(".alert.fail a")
    assert links.all_inner_texts() == ["drift: worst prompts", "drift: trend", "gsm8k: trend"]
    for link in links.all():
        link.click()
        assert WORSE in troubled.locator(":target").inner_text()
        assert (
            troubled.evaluate("document.querySelector(':target').getBoundingClientRect().top") < 9
        )


def test_where_long_answers_part_is_in_view_and_marked(troubled):
    cards = troubled.locator("#prompts > details").first.locator(".card").all()[:3]
    marks = []
    for box in (box for card in cards for box in card.locator("pre.reference, pre.answer").all()):
        mark = box.locator(".parting")
        assert is_within(mark, box)
        marks.append(mark.evaluate("mark => getComputedStyle(mark, '::before').content"))
    assert ["ends here" in mark for mark in marks] == [False, False, False, True, True, False]
    assert "up 2.9500" in cards[0].inner_text()


def test_no_label_of_a_plot_is_clipped(troubled):
    clipped = troubled.evaluate("""[...document.querySelectorAll('svg text')].filter(text => {
        const [a, b] = [text, text.ownerSVGElement].map(one => one.getBoundingClientRect());
        return a.left < b.left || a.right > b.right || a.top < b.top || a.bottom > b.bottom + 1;
    }).map(text => text.textContent)""")
    assert clipped == []
    assert "2026-02-14" in troubled.locator("#trends svg").first.text_content()


def test_tables_keep_their_units_and_show_no_stray_marks(troubled):
    cells = troubled.locator("td:visible").all_inner_texts()
    assert "500 / 900 / 990 ms" in cells
    assert [cell for cell in cells if "-" in cell.split()] == []
    assert ", -" not in troubled.locator("#tradeoff").inner_text()
    if troubled.viewport_size["width"] < 400:
        assert "" not in cells
        label = troubled.locator("td", has_text="990 ms").first.get_attribute("data-label")
        assert label == "first token: p50 / p90 / p99"


CUT_OFF = """[...document.querySelectorAll('body *:not(svg *)')].filter(one => {
    const box = one.getBoundingClientRect();
    const scrolls = one.clientWidth && one.scrollWidth > one.clientWidth + 1;
    return box.width && (box.left < 0 || box.right > innerWidth + 0.5 || scrolls);
}).map(one => one.outerHTML.slice(0, 80))"""
SMALLEST_LABEL = """Math.min(...[...document.querySelectorAll('svg text')].map(
    text => parseFloat(getComputedStyle(text).fontSize) * Math.hypot(
        text.getScreenCTM().a, text.getScreenCTM().b)))"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_nothing_is_cut_off_at_any_width(browser, tmp_path, scheme):
    widest = {"bits_per_weight": 4.25, "peak_memory_bytes": 2**34, "equivalent_bits": 4.5}
    widest |= {"joules_per_token": 0.123, "exact_match": 1, "recovery": 0.987, "length_ratio": 1.1}
    widest |= {"relative_speed_low": 0.46, "relative_speed_high": 2.16, "drop": 0.123}
    widest |= {f"cost_per_million_tokens{end}": 1234.5 for end in ("", "_low", "_high")}
    ending = "-Instruct-with-a-rather-long-name-mixed-tuned"
    for number in (7, 8, 9):
        results = change(troubled_night(number), lambda c: c.metrics, metrics=widest)
        kept = (check for check in results.checks if check.model[-1] in "03")
        results.checks = [replace(check, variant=check.variant + ending) for check in kept]
        results.write(tmp_path / f"{number}.json")
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "report.html")]) == 0
    page = browser.new_page(color_scheme=scheme)
    page.goto((tmp_path / "report.html").as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    for width in (320, 360, 414, 640, 641, 667, 768, 900, 1024, 1088, 1089, 1200, 1280, 1920):
        page.set_viewport_size({"width": width, "height": 800})
        assert (width, page.evaluate(CUT_OFF)) == (width, [])
        assert page.evaluate(SMALLEST_LABEL) >= 10


def test_the_first_screen_has_each_red_build_with_its_date_and_its_command(browser, red_night):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.goto(red_night.as_uri())
    lines = page.locator("#summary li:has(.badge)").all()
    assert len(lines) == 3
    for line in lines:
        assert re.search("New in this run|Failing since", line.inner_text())
        command = line.locator(".command")
        assert command.inner_text().startswith("quantgate ")
        assert command.bounding_box()["y"] + command.bounding_box()["height"] < 800
    for line in lines:
        line.locator("a").click()
        assert line.locator("a").inner_text() in page.locator(":target h2").inner_text()
