import pytest

from tests.page.browser import chromium, new_tab


# Playwright runs an event loop for as long as it is open, and no asyncio test can run meanwhile.
@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def tab(browser):
    with new_tab(browser) as opened:
        yield opened
