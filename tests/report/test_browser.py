"""The HTML report in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support.nights import HOSTILE, hostile_night, night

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
    assert page.locator("script, a, img, iframe").count() == 0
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
