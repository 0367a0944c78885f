"""Prints waiting work for a person: briefly for `gpus`, and with each node's verdict for `why`."""

from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from lease_reaper.account.holders import Holder
from lease_reaper.model.resources import describe
from lease_reaper.model.text import duration, printable
from lease_reaper.model.waiting import NodeVerdict, Type, Waiting
from lease_reaper.model.why.cures import CURES
from lease_reaper.views.keepers import wrapped

WIDTH = 80
_MOST_BRIEF_ROWS, _MOST_LONG_ROWS = 8, 40
_STYLES = {
    Type.ACTOR: ("actor", "cyan"),
    Type.TASK: ("task", "blue"),
    Type.PLACEMENT_GROUP: ("group", "magenta"),
}


def alike_rows(waiting: Iterable[Waiting]) -> list[list[Waiting]]:
    """Put work of one name, job, size and reason into one row. The order stays."""
    rows: dict[object, list[Waiting]] = {}
    for x in waiting:
        whose = x.application, x.deployment or x.name, x.job_id
        sizes = tuple(tuple(part.items()) for part in x.parts)
        rows.setdefault((x.type, whose, sizes, x.reason), []).append(x)
    return list(rows.values())


def brief_lines(waiting: Sequence[Waiting], not_listed: int, now: float) -> Iterator[Text]:
    """The section "Waiting" of `gpus`."""
    if not (waiting or not_listed):
        return
    rows = alike_rows(waiting)
    yield Text("\nWaiting", "bold")
    for row in rows[:_MOST_BRIEF_ROWS]:
        yield Text.assemble("  ", _heading(row, now), ":")
        yield indented(row[0].reason, 4, "dim")
    if rest := sum(map(len, rows[_MOST_BRIEF_ROWS:])):
        yield Text(f"  And {rest} more. `why` shows them.")
    yield from _not_listed(not_listed, 2)


def long_lines(waiting: Sequence[Waiting], not_listed: int, now: float) -> Iterator[Text]:
    rows = alike_rows(waiting)
    for row in rows[:_MOST_LONG_ROWS]:
        first = row[0]
        yield Text.assemble("\n", _heading(row, now))
        yield indented(
            f"{first.id if len(row) == 1 else f'First: {first.id}'}{whose(first)}", 2, "dim"
        )
        yield indented(f"Why ({first.cause}): {first.reason}.", 2)
        yield from map(_verdict, first.verdicts)
        if cure := CURES.get(first.cause):
            yield indented(cure, 2)
    if rest := sum(map(len, rows[_MOST_LONG_ROWS:])):
        yield Text(f"\nAnd {rest} more. Give a name, or --output json.")
    if not_listed:
        yield Text()
        yield from _not_listed(not_listed, 0)


def whose(work: Waiting | Holder) -> str:
    """The job and the user, to follow a name or an id."""
    job = work.submission_id or work.job_id
    return (f", job {job}" if job else "") + (f", user {work.user}" if work.user else "")


def indented(text: str, indent: int, style: str = "") -> Text:
    return wrapped(printable(text, 900), indent, style)


def _heading(row: Sequence[Waiting], now: float) -> Text:
    first = row[0]
    word, colour = _STYLES[first.type]
    name = printable(display_name(first), 40) + (f" x{len(row)}" if len(row) > 1 else "")
    wants = printable(describe(first.resources), 60)
    if len(first.parts) > 1:
        wants += f" in {len(first.parts)} bundles"
    at_least = "at least " if first.since_is_first_seen else ""
    waited = f", for {at_least}{duration(now - first.since)}" if first.since else ""
    return Text.assemble((word, colour), f" {name} wants {wants}{waited}")


def display_name(work: Waiting | Holder) -> str:
    """Serve's replicas go by their application and deployment."""
    if not work.deployment:
        return work.name
    # Serve calls an application `default` unless it is given a name.
    application = f" ({work.application})" if work.application not in (None, "default") else ""
    return f"Serve {work.deployment}{application}"


def _verdict(verdict: NodeVerdict) -> Text:
    names = ", ".join(verdict.nodes)
    if more := verdict.count - len(verdict.nodes):
        names += f" and {more} more"
    return indented(f"{names}: {verdict.reason}", 4)


def _not_listed(count: int, indent: int) -> Iterator[Text]:
    if count:
        yield indented(
            f"And {count} more that Ray does not name, or that a report left out.", indent
        )
