"""Reads the page in Chromium as a user would."""

import contextlib
from urllib.parse import urlsplit

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.support.tiers import program

TIER = "browser"
# Limits only end a failing test.
TIMEOUT_MS = 180_000
DESKTOP, PHONE, WALL = (1440, 900), (360, 740), (3840, 2160)


@contextlib.contextmanager
def chromium():
    path = program(TIER, "chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as each:
        yield each


@contextlib.contextmanager
def new_tab(browser, size=DESKTOP, **options):
    """A tab that must have no script error, break no policy, and call only what it opened."""
    viewport = {"width": size[0], "height": size[1]}
    with contextlib.closing(browser.new_context(viewport=viewport, **options)) as context:
        context.set_default_timeout(TIMEOUT_MS)
        tab, faults, opened, called = context.new_page(), [], set(), set()

        def on_request(request):
            (opened if request.is_navigation_request() else called).add(urlsplit(request.url)[:2])

        tab.on("request", on_request)
        tab.on("pageerror", lambda error: faults.append(str(error)))
        tab.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        yield tab
    assert faults == []
    assert called <= opened


def accessibility_faults(tab):
    """What axe finds wrong with the tab, and whether it scrolls sideways."""
    # Axe would otherwise fetch the style sheet's images itself, which the policy forbids.
    options = {
        "preload": False,
        "resultTypes": ["violations"],
        "rules": {"target-size": {"enabled": True}},
    }
    violations = Axe().run(tab, options=options).response["violations"]
    faults = [
        (x["id"], node["html"], node["failureSummary"]) for x in violations for node in x["nodes"]
    ]
    is_too_wide = tab.evaluate("document.documentElement.scrollWidth > innerWidth")
    return faults + ["it scrolls sideways"] * is_too_wide


def open_every_row(tab):
    tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")


def figure(tab, state):
    """The large number in the tile of a state."""
    return tab.locator(f".tiles [data-state={state}] .figure > span:first-child").filter(
        visible=True
    )
