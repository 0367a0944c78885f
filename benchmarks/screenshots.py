"""Takes the manual's screenshots of the page, in Chromium, from the playground."""

from playwright.sync_api import expect

from benchmarks.measures import scratch
from tests.page.browser import chromium, new_tab
from tests.page.command import running_ui
from tests.playground.fleet import playground
from tests.support.tiers import ROOT

# Each picture's query, and a text for which it waits.
PICTURES = {
    "fleet": ("", "2 GPUs leaked"),
    "cluster": ("view=cluster&cluster=research/training", "idle-gpu"),
    "usage": ("view=usage&price.H100=3.5&price.A100=1.8&theme=dark", "GPU-hours a day"),
}
# The picture ends at the footer, and is at least this large.
SIZE = 1360, 400


def main():
    with (
        scratch() as folder,
        playground(folder) as fleet,
        running_ui("-A", env=fleet.env) as link,
        chromium() as browser,
        new_tab(browser, SIZE) as tab,
    ):
        for name, (query, text) in PICTURES.items():
            tab.goto(f"{link}?{query}")
            expect(tab.get_by_text(text).first).to_be_visible()
            tab.screenshot(path=ROOT / f"docs/page-{name}.png", full_page=True)


if __name__ == "__main__":
    main()
