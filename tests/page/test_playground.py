"""Tests the page in Chromium on the playground: real Ray, the operator, and a real API server."""

import json
import shlex

import pytest
from playwright.sync_api import expect

from tests.page.browser import accessibility_faults, figure
from tests.page.command import running_ui
from tests.playground.fleet import SETTINGS, playground
from tests.support import product


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with playground(tmp_path_factory.mktemp("playground")) as started:
        yield started


def run_the_command_of(row, fleet, *flags):
    _, *words = shlex.split(row.locator("code").text_content())
    return product.run(*words, *flags, env=fleet.env)


def test_the_page_shows_the_account_of_the_commands_and_leads_to_each_cause(fleet, tab):
    totals = json.loads(product.run("gpus", "-A", "--output=json", env=fleet.env).stdout)["gpus"]
    row = tab.locator("details:target")
    with running_ui("-A", env=fleet.env) as link:
        tab.goto(link)
        for state, count in {"busy": 6, "idle": 2, "leaked": 2, "free": 2}.items():
            expect(figure(tab, state)).to_have_text(str(count))
            assert totals[state] == count
        assert accessibility_faults(tab) == []

        tab.get_by_role("link", name="2 GPUs leaked").click()
        expect(row).to_contain_text("actor reranker", use_inner_text=True)
        expect(row.get_by_role("heading", name="Evidence")).to_be_visible()

        tab.go_back()
        tab.get_by_role("link", name="scratch-model holds 2 GPUs").click()
        expect(row).to_contain_text("bob")
        expect(row.locator("code")).to_contain_text("release raycluster/training -n research")

        tab.go_back()
        tab.get_by_role("link", name="evaluation waits for 4 GPU").click()
        why = run_the_command_of(row, fleet)
        assert (why.returncode, "evaluation" in why.stdout) == (0, True), why.stderr

        tab.get_by_role("link", name="Usage").click()
        expect(tab.get_by_text("This includes made-up sample data")).to_be_visible()
        expect(tab.locator(".groups tbody th")).to_have_text(["research", "search"])


def test_by_address_it_measures_use_and_offers_a_release_that_ends_nothing_unasked(fleet, tab):
    ray = fleet.rays["research"]
    flags, window = ("--address", ray.cluster.address), SETTINGS["use_window_seconds"]
    with running_ui(*flags, env=ray.cluster.env, use_window_seconds=window) as link:
        tab.goto(link)
        expect(figure(tab, "busy")).to_have_text("4")
        expect(figure(tab, "idle")).to_have_text("2")
        row = tab.locator(".holders details").filter(has_text="scratch-model")
        assert "scratch-model" in run_the_command_of(row, fleet, "--dry-run").stdout
        assert run_the_command_of(row, fleet).returncode != 0
    assert product.run("why", *flags, "scratch-model", env=fleet.env).returncode == 0


def test_by_address_it_proves_a_leak_and_never_reaps_it_even_under_enforce(fleet, tab):
    cluster = fleet.rays["search"].cluster
    with running_ui("--address", cluster.address, env=cluster.env, mode="enforce") as link:
        tab.goto(link)
        expect(tab.locator(".findings .leaked .pill")).to_have_text("would-reap")
        expect(figure(tab, "leaked")).to_have_text("2")
