"""Tests of what a reader can see and do in Chromium, on a made-up fleet."""

import csv
import time
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from lease_reaper.account.holders import Allocation, Keeper
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.waiting import NodeVerdict
from lease_reaper.page.render import render_file
from lease_reaper.page.view import View
from tests.fleet import samples
from tests.page import fleets
from tests.page.browser import (
    DESKTOP,
    PHONE,
    WALL,
    accessibility_faults,
    figure,
    new_tab,
    open_every_row,
)
from tests.page.stage import staged
from tests.support.waiting import until

CLUSTER = "?view=cluster&cluster=research/finetune"
USAGE = "?view=usage"
HOSTILE = "<img src=x onerror=alert(1)>\"'</script></title>$(id)`id`{{7*7}}\u202e"


@pytest.fixture
def stage():
    with staged(fleets.small_fleet(time.time())) as started:
        yield started


def query_of(tab):
    return {name: value for name, [value] in parse_qs(urlsplit(tab.url).query).items()}


def cluster_names(tab):
    return tab.locator("#clusters tbody th a")


@pytest.mark.parametrize(("size", "theme"), [(DESKTOP, "light"), (PHONE, "dark")])
def test_every_view_passes_axe_and_fits_the_screen(browser, stage, size, theme):
    with new_tab(browser, size, color_scheme=theme) as tab:
        for query in ("?q=alice", CLUSTER, f"{USAGE}&price.H100=3"):
            tab.goto(stage.link + query)
            open_every_row(tab)
            assert accessibility_faults(tab) == [], query


def test_the_page_grows_with_a_wall_display(browser, stage):
    with new_tab(browser, WALL) as tab:
        tab.goto(stage.link)
        assert tab.locator(".summary").bounding_box()["width"] > 0.9 * WALL[0]
        assert figure(tab, "busy").bounding_box()["height"] > 70


def test_the_theme_follows_the_system_until_the_reader_chooses_one(browser, stage):
    light, dark = "rgb(244, 245, 248)", "rgb(12, 16, 23)"
    with new_tab(browser, color_scheme="dark") as tab:
        tab.goto(stage.link)
        expect(tab.locator("body")).to_have_css("background-color", dark)
        tab.get_by_role("link", name="Light theme").click()
        tab.get_by_role("link", name="Usage").click()
        expect(tab.get_by_role("heading", level=1)).to_have_text("Usage")
        expect(tab.locator("body")).to_have_css("background-color", light)


@pytest.mark.parametrize(
    ("item", "facts", "command"),
    [
        ("1 GPU leaked", ["has run nothing", "tasks run"], "scan raycluster/finetune -n research"),
        ("rollout waits", ["bob", "pinned to another node"], "why raycluster/finetune -n research"),
        ("notebook holds 6", ["alice", "Idle for 5h"], "release raycluster/finetune -n research"),
    ],
)
def test_one_click_leads_from_what_needs_attention_to_its_facts_and_next_command(
    tab, stage, item, facts, command
):
    tab.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.goto(stage.link)
    tab.get_by_role("link", name=item).click()
    row = tab.locator("details:target")
    for fact in facts:
        expect(row).to_contain_text(fact, use_inner_text=True)
    expect(row.locator("code")).to_be_in_viewport()
    row.get_by_role("button", name="Copy").click()
    copied = lambda: tab.evaluate("navigator.clipboard.readText()")  # noqa: E731
    until(lambda: copied().startswith(f"lease-reaper {command}"), "the command to be copied")


def test_a_card_of_the_map_opens_its_holder(tab, stage):
    tab.goto(stage.link + CLUSTER)
    tab.get_by_role("link", name="GPU 0: idle, notebook (alice)").click()
    expect(tab.locator("details:target")).to_contain_text("GPU 0, 1, 2", use_inner_text=True)


def test_the_filters_the_search_and_the_sort_are_in_the_address(tab, stage):
    tab.goto(stage.link)
    tab.get_by_label("Namespace").select_option("search")
    tab.get_by_role("searchbox").fill("erin")
    tab.get_by_role("button", name="Apply").click()
    expect(cluster_names(tab)).to_have_text(["embeddings", "ranker"])
    tab.locator("thead").get_by_role("link", name="Free").click()
    expect(cluster_names(tab)).to_have_text(["ranker", "embeddings"])
    assert query_of(tab) == {"view": "fleet", "namespace": "search", "q": "erin", "sort": "free"}

    tab.goto(f"{stage.link}?team=research&model=H100")
    tab.locator("[data-state=leaked] a").click()
    expect(cluster_names(tab)).to_have_text(["finetune"])
    assert query_of(tab) == {
        "view": "fleet",
        "team": "research",
        "model": "H100",
        "state": "leaked",
    }


def test_the_period_the_grouping_and_the_prices_are_in_the_address_and_in_the_csv(tab, stage):
    tab.goto(f"{stage.link}{USAGE}&since=1d")
    expect(tab.get_by_text("Idle cost", exact=True)).to_have_count(0)
    tab.get_by_label("H100", exact=True).fill("3.5")
    tab.get_by_role("button", name="Set prices").click()
    expect(tab.get_by_text("Idle cost", exact=True)).to_be_visible()
    tab.get_by_role("link", name="Model", exact=True).click()
    expect(tab.locator(".groups tbody th")).to_have_text(["H100", "A100", "L4"])
    assert query_of(tab) == {"view": "usage", "since": "1d", "by": "model", "price.H100": "3.5"}
    expect(tab.locator(".chart .day")).to_have_count(2)
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download CSV").click()
    [first, *_] = csv.DictReader(download.value.path().read_text().splitlines())
    assert first["model"] == "H100"
    assert float(first["idle_cost"]) > 0


def test_the_keyboard_alone_reaches_a_leak_and_opens_a_row(tab, stage):
    def tab_to(text):
        tab.wait_for_load_state()
        for _ in range(150):
            tab.keyboard.press("Tab")
            if text in (tab.evaluate("document.querySelector(':focus')?.innerText") or ""):
                expect(tab.locator(":focus")).to_have_css("outline-style", "solid")
                return tab.keyboard.press("Enter")
        return pytest.fail(f"The Tab key does not reach {text}.")

    tab.goto(stage.link)
    tab_to("Skip to the content")
    tab_to("1 GPU leaked")
    expect(tab.get_by_role("heading", name="Evidence")).to_be_visible()
    expect(tab.get_by_text("pinned to another node")).to_be_hidden()
    tab_to("wants 2 GPU")
    expect(tab.get_by_text("pinned to another node")).to_be_visible()


def test_a_refresh_keeps_the_readers_place_and_what_they_typed(tab, stage):
    now = time.time()
    before = fleets.troubled_account(now)
    stage.show([fleets.gpu_report("research", "finetune", before, now)])
    tab.goto(stage.link + CLUSTER)
    tab.get_by_role("searchbox").fill("half a wo")
    row = tab.locator(".holders details").filter(has_text="llama-sft-41")
    row.locator("summary").click()
    row.evaluate("row => row.scrollIntoView()")
    place = row.bounding_box()["y"]

    # The new holders sort above the open row.
    idle = [samples.actor(f"late-{n}", [n], samples.IDLE) for n in range(8)]
    after = replace(before, nodes=[*before.nodes, fleets.node("finetune", 9, idle)])
    stage.show([fleets.gpu_report("research", "finetune", after, now)])
    expect(figure(tab, "idle")).to_have_text("14")
    expect(row).to_have_attribute("open", "")
    expect(row.locator("summary")).to_be_focused()
    expect(tab.get_by_role("searchbox")).to_have_value("half a wo")
    assert row.bounding_box()["y"] == pytest.approx(place, abs=2)


def test_a_paused_page_keeps_its_figures_and_shows_that_they_age(tab, stage):
    tab.clock.install()
    tab.goto(stage.link)
    tab.get_by_role("button", name="Pause").click()
    stage.show([fleets.gpu_report("a", "b", Allocation("GPU", [samples.node(1)]), time.time())])
    tab.clock.fast_forward("03:00:00")
    expect(tab.locator("#freshness")).to_have_text("Read 3h ago")
    expect(figure(tab, "leaked")).to_have_text("1")
    tab.get_by_role("button", name="Resume").click()
    expect(figure(tab, "leaked")).to_have_text("0")


def test_the_page_says_when_its_command_has_ended(tab):
    with staged(fleets.small_fleet(time.time())) as stage:
        tab.goto(stage.link)
        expect(tab.get_by_role("alert")).to_be_hidden()
    expect(tab.get_by_role("alert")).to_contain_text("This page is no longer updated")


def hostile_fleet(now):
    """Every text that a cluster's users can choose is an attack, and far too long for a column."""
    text = HOSTILE + "W" * 300
    names = {"user": text, "submission_id": text, "job_id": text}
    idle = replace(samples.actor("x", [0], samples.IDLE, **names), name=text, id=text)
    nodes = [
        samples.node(1, [idle], model=text, kept_by=[Keeper(text, text)]),
        samples.node(2, error=ReadError(Cause.UNREACHABLE, text)),
    ]
    nodes[0] = replace(nodes[0], node=replace(nodes[0].node, pod=text, worker_group=text))
    verdicts = [NodeVerdict(1, [text], text, text)]
    waiting = [samples.waiting(text, reason=text, cause=text, verdicts=verdicts, **names)]
    account = Allocation("GPU", nodes, waiting, notices=[text])
    finding = fleets.stale_lease(now, text, kind=text, reason=text, evidence={text: text})
    usage = fleets.usage_records("research", [(text, text, 8)], now, 1)
    for row in usage[0]["status"]["rows"]:
        row |= {"team": text, "user": text}
    report = fleets.gpu_report("research", "finetune", account, now, team=text, owner=text)
    return [report, fleets.lease_report("research", "finetune", now, [finding]), *usage]


def test_names_from_a_cluster_stay_text_and_do_not_break_the_layout(browser, stage):
    stage.show(hostile_fleet(time.time()))
    with new_tab(browser, PHONE) as tab:
        for query in ("", f"?q={HOSTILE}", CLUSTER, f"{USAGE}&by=user"):
            tab.goto(stage.link + query)
            open_every_row(tab)
            expect(tab.locator("main")).to_contain_text(HOSTILE[:-1] + "\\u202e")
            expect(tab.locator("img")).to_have_count(0)
            assert "\u202e" not in tab.locator("main").inner_text()
            assert not any("id`" in each for each in tab.locator("code").all_text_contents())
            assert tab.evaluate("document.documentElement.scrollWidth") <= PHONE[0], query


@pytest.mark.parametrize("has_script", [True, False])
def test_the_views_and_links_of_a_file_work_with_no_network(browser, tmp_path, has_script):
    now, file = time.time(), tmp_path / "gpus.html"
    file.write_text(render_file(*fleets.as_read(fleets.small_fleet(now), now), View(), now))
    with new_tab(browser, offline=True, java_script_enabled=has_script) as tab:
        title = tab.get_by_role("heading", level=1)
        tab.goto(file.as_uri())
        expect(title).to_have_text("Fleet")
        tab.get_by_role("link", name="notebook holds 6").click()
        expect(title).to_have_text("finetune")
        expect(tab.locator("details:target summary")).to_be_in_viewport()
        if has_script:
            expect(tab.locator("details:target code")).to_be_visible()
            assert accessibility_faults(tab) == []
            targets = "[...document.links].filter(a => a.hash && !document.querySelector(a.hash))"
            assert tab.evaluate(f"{targets}.map(a => a.hash)") == []
        tab.get_by_role("link", name="Usage").click()
        tab.get_by_role("link", name="User", exact=True).click()
        expect(tab.get_by_role("rowheader", name="alice")).to_be_visible()
        with tab.expect_download() as download:
            tab.get_by_role("link", name="Download CSV").click()
        assert "alice," in download.value.path().read_text()
        tab.get_by_role("link", name="Fleet").click()
        expect(title).to_have_text("Fleet")
