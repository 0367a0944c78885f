"""Renders the page: one view for the server, or every view in one file.

Text from a cluster is escaped by Jinja2, and its control and direction characters are spelt out.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from lease_reaper.account.states import GpuState
from lease_reaper.model.errors import UsageError
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.resources import describe
from lease_reaper.model.text import counted, duration, printable, short
from lease_reaper.page import assets, formats
from lease_reaper.page.cluster_view import cluster_view
from lease_reaper.page.fleet_view import fleet_view
from lease_reaper.page.holdings import name_of
from lease_reaper.page.paging import Pager
from lease_reaper.page.snapshot import History, Problem, Snapshot, Step
from lease_reaper.page.totals import MEANINGS, Totals
from lease_reaper.page.usage_view import DEFAULT_PERIOD, PERIODS, summary_of, usage_view
from lease_reaper.page.view import View
from lease_reaper.reports.usage_display import as_csv
from lease_reaper.reports.usage_sums import KEYS
from lease_reaper.views.documents import moment, timestamp

_MOST_CHARACTERS = 1000
_MOST_CHARACTERS_OF_A_NAME = 100


@dataclass(frozen=True)
class _Section:
    """One view of a document: its template, and what that shows."""

    template: str
    view: View
    title: str
    values: Mapping[str, object]


def home(snapshot: Snapshot, view: View) -> View:
    """Fill in the default view, which is the cluster if the command line has named just one."""
    if view.view in ("fleet", "usage") or (view.view == "cluster" and view.cluster):
        return view
    if (snapshot.scope.name or snapshot.scope.address) and len(snapshot.clusters) == 1:
        return replace(view, view="cluster", cluster=snapshot.clusters[0].key)
    return replace(view, view="fleet")


def render_view(snapshot: Snapshot, history: History, view: View, now: float) -> str:
    """The document that the server sends. Only the view Usage needs `history`."""
    snapshot = snapshot.at(now)
    section = _section(snapshot, history, home(snapshot, view), now, is_file=False)
    read_at = history.read_at if view.view == "usage" else snapshot.read_at
    return _document(snapshot, [section], now, read_at=read_at, is_file=False)


def render_file(snapshot: Snapshot, history: History, first: View, now: float) -> str:
    """One document with every view, which opens at `first`."""
    first = home(snapshot, first)
    views = [
        first,
        first.going_to("fleet"),
        *(first.going_to("cluster", cluster=each.key) for each in snapshot.clusters),
        *(first.going_to("usage", by=key) for key in KEYS),
    ]
    unique = {each.anchor: each for each in views}.values()
    sections = [_section(snapshot, history, each, now, is_file=True) for each in unique]
    return _document(snapshot, sections, now, read_at=now, is_file=True)


def compile_templates() -> None:
    """Compile them ahead of the first request, which would otherwise be the slowest by far."""
    for name in _environment().list_templates():
        _environment().get_template(name)


def usage_csv(history: History, view: View, now: float) -> str:
    return as_csv(summary_of(history, view, now))


def _section(
    snapshot: Snapshot, history: History, view: View, now: float, *, is_file: bool
) -> _Section:
    if view.view == "usage":
        return _usage(snapshot, history, view, now, is_file=is_file)
    if not snapshot.clusters:
        return _Section("problem.html", view, "Fleet", {"problem": snapshot.problem})
    if view.view == "fleet":
        fleet = fleet_view(snapshot.clusters, view, Pager(view, is_file))
        return _Section("fleet.html", view, "Fleet", {"fleet": fleet})
    for cluster in snapshot.clusters:
        if cluster.key == view.cluster:
            shown = cluster_view(cluster, snapshot.scope, view, Pager(view, is_file))
            return _Section("cluster.html", view, cluster.report.name, {"shown": shown})
    detail = f"There is no cluster {view.cluster} in {snapshot.scope}. It may have been deleted."
    gone = Problem("No such cluster", detail, [Step("Fleet lists the clusters that exist.")])
    return _Section("problem.html", view, "Cluster", {"problem": gone})


def _usage(
    snapshot: Snapshot, history: History, view: View, now: float, *, is_file: bool
) -> _Section:
    if not history.records:
        return _Section("problem.html", view, "Usage", {"problem": history.problem})
    try:
        usage = usage_view(snapshot, history, view, now, Pager(view, is_file))
    except UsageError as error:
        title = "This address has a wrong period, price or grouping"
        wrong = Problem(title, str(error), [Step("Correct the address, or go back.")])
        return _Section("problem.html", view, "Usage", {"problem": wrong})
    link = f"usage.csv{view.query}"
    if is_file:
        link = f"data:text/csv;base64,{base64.b64encode(as_csv(usage.summary).encode()).decode()}"
    values = {"usage": usage, "history": history, "csv_link": _Link(link)}
    return _Section("usage.html", view, "Usage", values)


class _Link(str):
    """A URL that this package has built. It is escaped like any text, but never shortened."""


def _document(
    snapshot: Snapshot,
    sections: Sequence[_Section],
    now: float,
    *,
    read_at: float | None,
    is_file: bool,
) -> str:
    def link(view: View, anchor: str = "") -> _Link:
        if is_file:
            return _Link(f"#{anchor or view.anchor}")
        return _Link(f"{replace(view, open=anchor).query}#{anchor}" if anchor else view.query)

    shared = {"snapshot": snapshot, "now": now, "is_file": is_file, "link": link}
    templates = _environment()
    bodies = [
        templates.get_template(x.template).render(view=x.view, title=x.title, **x.values, **shared)
        for x in sections
    ]
    first = sections[0]
    return templates.get_template("document.html").render(
        sections=[(x.view, Markup(body)) for x, body in zip(sections, bodies, strict=True)],
        view=first.view,
        title=first.title,
        read_at=read_at,
        **shared,
    )


def _plain_text(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup | _Link)
    return printable(str(value), _MOST_CHARACTERS) if is_text else value


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lease_reaper.page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_plain_text,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters: dict[str, Any] = {
        **{each.__name__: each for each in formats.ALL},
        **{each.__name__: each for each in (counted, describe, duration, moment, name_of, short)},
        "clipped": lambda text: printable(text or "", _MOST_CHARACTERS_OF_A_NAME),
        "utc": lambda seconds: f"{timestamp(seconds)[:16].replace('T', ' ')} UTC",
    }
    environment.filters.update(filters)
    environment.globals.update(
        STYLE=Markup(assets.STYLE),
        SCRIPT=Markup(assets.SCRIPT),
        POLICY=assets.CONTENT_SECURITY_POLICY,
        MEANINGS=MEANINGS,
        HOLDS={each.value: each.explanation for each in Hold},
        KEYS=KEYS,
        PERIODS=PERIODS,
        DEFAULT_PERIOD=DEFAULT_PERIOD,
        GpuState=GpuState,
        Totals=Totals,
    )
    return environment
