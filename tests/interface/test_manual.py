"""Tests that the manual's links resolve, and that it has each name that the product offers."""

import re

import pytest

from lease_reaper.model.waiting import WaitCause
from lease_reaper.release.record import Step
from tests.interface.surface import surface
from tests.support.tiers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_of_a_page_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    assert [each for each in links if not resolves(each, page)] == []


def test_each_page_that_a_message_or_an_alert_names_exists():
    files = [*(ROOT / "operator").rglob("*.py"), *(ROOT / "charts").rglob("*.yaml")]
    links = {x for each in files for x in re.findall(r"docs/[\w-]+\.md[#\w-]*", each.read_text())}
    assert "docs/runbook.md#rayleaseleak" in links
    assert [each for each in links if not resolves(each, ROOT / "README.md")] == []


def test_the_manual_has_each_name_that_programs_can_use():
    names = {*WaitCause, *Step}
    for sort, *words in map(str.split, surface()):
        if sort in ("command", "alert", "kind", "hold", "outcome", "event-reason", "annotation"):
            names.update(each.rpartition("/")[2] for each in words[:1])
        elif sort == "flag" and not words[0].startswith("-"):
            names.update(each for each in words if each.startswith("--"))
        elif sort == "gpus":
            names.add(words[0].rpartition(".")[2].removesuffix("[]"))
    manual = "\n".join(page.read_text() for page in PAGES[2:])
    in_code = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`(.+?)`", manual))))
    assert {"--sample", "RayGpuIdle", "kept_by", "idle-exempt-until"} <= names
    assert names - in_code == set()
