"""Tests the page in Chromium against the playground: real Ray, the operator and an API server."""

import csv
import json
import shlex

import pytest
from playwright.sync_api import expect

from tests.page.browser import PHONE, accessibility_faults, figure, new_tab, open_every_row
from tests.page.command import running_ui
from tests.playground.fleet import SETTINGS
from tests.support import product

# One pytest worker runs them all, so that the playground starts only once.
pytestmark = pytest.mark.xdist_group("playground")

TOTALS = {"busy": 6, "idle": 2, "leaked": 2, "free": 2}


@pytest.fixture(scope="module")
def link(fleet):
    with running_ui("-A", env=fleet.env, **SETTINGS) as printed:
        yield printed


def run(fleet, *words):
    done = product.run(*words, env=fleet.env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def follow(tab, link, item):
    """Click on something that needs attention, and return the row that opens."""
    tab.goto(link)
    tab.locator("#attention").get_by_role("link", name=item).click()
    return tab.locator("details:target")


def test_the_fleet_has_the_totals_that_gpus_prints(fleet, link, tab):
    printed = json.loads(run(fleet, "gpus", "-A", "--output=json"))["gpus"]
    assert {state: printed[state] for state in TOTALS} == TOTALS
    tab.goto(link)
    for state, count in TOTALS.items():
        expect(figure(tab, state)).to_have_text(str(count))
    expect(tab.locator("#clusters tbody th a")).to_have_text(["embeddings", "training"])
    expect(tab.locator("#attention h3")).to_contain_text(["Leaks", "Blocked", "idle holders"])


def test_one_click_reaches_the_evidence_of_the_leak_and_the_work_that_it_blocks(link, tab):
    row = follow(tab, link, "2 GPUs leaked")
    for fact in ("stale-lease", "would-reap", "reranker", "Evidence", "tasks run"):
        expect(row).to_contain_text(fact, use_inner_text=True)
    expect(row.locator("code")).to_contain_text("scan raycluster/embeddings -n search")


def test_one_click_reaches_the_idle_holder_and_its_user(link, tab):
    row = follow(tab, link, "scratch-model holds 2 GPUs")
    for fact in ("bob", "notebook-17", "Idle for", "58.6 GiB"):
        expect(row).to_contain_text(fact, use_inner_text=True)
    expect(row.locator("code")).to_contain_text("release raycluster/training -n research --actor")


def test_the_command_beside_waiting_work_runs_and_gives_the_same_reason(fleet, link, tab):
    row = follow(tab, link, "evaluation waits")
    reason = row.locator(".reason").inner_text()
    _, *words = shlex.split(row.locator("code").text_content())
    assert words[0] == "why"
    assert reason[1:-1] in " ".join(run(fleet, *words).split())


def test_the_map_shows_each_card_with_its_holder(link, tab):
    tab.goto(f"{link}?view=cluster&cluster=research/training")
    expect(tab.locator(".cards li")).to_have_count(8)
    expect(tab.get_by_role("link", name="busy, fine-tuning (alice)")).to_have_count(4)
    expect(tab.get_by_role("link", name="idle, scratch-model (bob)")).to_have_count(2)
    expect(tab.locator(".holders")).to_contain_text("Busy, 93%")


def test_the_usage_and_its_csv_have_the_hours_that_usage_prints(fleet, link, tab):
    tab.goto(f"{link}?view=usage&by=user")
    expect(tab.get_by_text("made-up sample data")).to_be_visible()
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download CSV").click()
    files = download.value.path().read_text(), run(fleet, "usage", "-A", "--by=user", "-o", "csv")
    ours, theirs = (
        {row["user"]: float(row["idle_gpu_hours"]) for row in csv.DictReader(each.splitlines())}
        for each in files
    )
    # The operator goes on counting between the two reads.
    assert ours == pytest.approx(theirs, abs=0.2)
    assert ours["bob"] > 100
    row = tab.locator(".groups tbody tr").filter(has_text="bob")
    assert float(row.locator("td.idle").inner_text()) == pytest.approx(ours["bob"], abs=1)


def test_each_view_of_real_reports_passes_axe_on_a_phone(link, browser):
    with new_tab(browser, PHONE) as tab:
        for query in ("", "?view=cluster&cluster=search/embeddings", "?view=usage"):
            tab.goto(link + query)
            open_every_row(tab)
            assert accessibility_faults(tab) == [], query


def test_an_address_shows_one_cluster_with_no_kubernetes(fleet, tab):
    cluster = fleet.rays["search"].cluster
    with running_ui("--address", cluster.address, env=cluster.env) as link:
        tab.goto(link)
        expect(figure(tab, "leaked")).to_have_text("2")
        expect(tab.locator(".holders")).to_contain_text("embedder")
        expect(tab.locator(".queues")).to_contain_text("reranker wants 2 GPU")
