"""Writes the pictures in docs/: the playground's page, and what `gpus` says of its leak."""

import io

from playwright.sync_api import expect
from rich.console import Console
from rich.text import Text

from benchmarks.measures import scratch
from tests.page.browser import chromium, new_tab
from tests.page.command import running_ui
from tests.playground.fleet import SETTINGS, playground
from tests.support import product
from tests.support.tiers import ROOT

DOCS = ROOT / "docs"
WIDTH = 1280
# Each file's query and theme, and a text that the page has once the operator has seen everything.
SCREENSHOTS = {
    "page.png": ("", "light", "2 GPUs leaked"),
    "page-cluster.png": ("view=cluster&cluster=research/training", "light", "idle-gpu"),
    "page-usage.png": ("view=usage&price.H100=3.5&price.A100=2", "dark", "Counted until"),
}
# Rich's own template would load a font from the web.
TEMPLATE = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font: {char_height}px/{line_height}px Menlo, Consolas, monospace }}
.{unique_id}-title {{ font: bold 18px sans-serif }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">
{backgrounds}<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


def photograph_the_page(fleet):
    with running_ui("-A", env=fleet.env, **SETTINGS) as link, chromium() as browser:
        for name, (query, theme, text) in SCREENSHOTS.items():
            with new_tab(browser, (WIDTH, 600), color_scheme=theme) as tab:
                tab.goto(f"{link}?{query}")
                expect(tab.get_by_text(text).first).to_be_visible()
                tab.screenshot(path=DOCS / name, full_page=True)


def draw_the_terminal(fleet):
    words = "gpus", "embeddings", "-n", "search"
    env = fleet.env | {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}
    done = product.run(*words, env=env)
    assert done.returncode == 0, done.stderr
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(done.stdout))
    title = " ".join(["lease-reaper", *words])
    picture = console.export_svg(title=title, code_format=TEMPLATE, unique_id="gpus")
    (DOCS / "gpus.svg").write_text(picture)


def main():
    with scratch() as folder, playground(folder, print) as fleet:
        photograph_the_page(fleet)
        draw_the_terminal(fleet)


if __name__ == "__main__":
    main()
