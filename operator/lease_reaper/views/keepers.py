"""The lines of `lease-reaper gpus` on what keeps each unused node, and its notices."""

import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from lease_reaper.account.holders import Allocation, Keeper, NodeAllocation
from lease_reaper.model.resources import number
from lease_reaper.model.text import counted, duration, printable

_MOST_ROWS, _MOST_KEEPERS, _MOST_NOTICES = 8, 6, 6
_WIDTH = 80
# For these causes, `since` is the time at which the node became idle.
_IDLE_CAUSES = ("fixed-replicas", "min-replicas", "idle-timer", "unknown")


def keeper_lines(allocation: Allocation, now: float) -> Iterator[Text]:
    """List the nodes that use none of the resource. Nodes with the same keepers share a row."""
    rows: dict[object, list[NodeAllocation]] = {}
    for each in allocation.nodes:
        if each.kept_by:
            rows.setdefault(tuple((x.reason, x.job_id) for x in each.kept_by), []).append(each)
    if not rows:
        return
    resource = printable(allocation.resource, 30)
    yield Text(f"\nWhat keeps the nodes that use no {resource}", "bold")
    largest_first = sorted(rows.values(), key=lambda alike: -sum(each.total for each in alike))
    for alike in largest_first[:_MOST_ROWS]:
        node, total = alike[0].node, number(sum(each.total for each in alike))
        others = f" and {counted(len(alike) - 1, 'other node')}" if alike[1:] else ""
        yield wrapped(f"{printable(node.pod or node.address)}{others}, with {total} {resource}:", 2)
        same_keepers = list(zip(*(each.kept_by for each in alike), strict=True))
        for same in same_keepers[:_MOST_KEEPERS]:
            # The newest time is true of all the nodes in the row.
            newest = max(same, key=lambda keeper: keeper.since or 0)
            yield wrapped(keeper_sentence(newest, now), 4, "dim")
        if same_keepers[_MOST_KEEPERS:]:
            yield Text("    And more. --output json has them all.", "dim")
    if rest := sum(map(len, largest_first[_MOST_ROWS:])):
        yield Text(f"  And {counted(rest, 'more node')}.")


def keeper_sentence(keeper: Keeper, now: float) -> str:
    """A keeper's reason, followed by whose it is and its age."""
    job = keeper.submission_id or keeper.job_id
    about = [job and f"job {printable(job, 40)}", keeper.user and printable(keeper.user, 40)]
    if keeper.since:
        age = duration(now - keeper.since)
        if keeper.cause == "finished-rayjob":
            about.append(f"ended {age} ago")
        else:
            about.append(f"idle for {age}" if keeper.cause in _IDLE_CAUSES else f"for {age}")
    details = ", ".join(filter(None, about))
    return printable(keeper.reason, 300) + (f" ({details})" if details else "")


def notice_lines(notices: Sequence[str]) -> Iterator[Text]:
    if notices:
        yield Text("\nNotices", "bold")
    for notice in notices[:_MOST_NOTICES]:
        yield wrapped(printable(notice, 700), 2, "yellow")
    if rest := len(notices[_MOST_NOTICES:]):
        yield Text(f"  And {rest} more. --output json has them all.")


def wrapped(text: str, indent: int, style: str = "") -> Text:
    """Wrap with a hanging indent. A pod's name is never split at its dashes."""
    first, later = " " * indent, " " * (indent + 2)
    lines = textwrap.wrap(
        text, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )
    return Text("\n".join(lines), style)
