"""Writes the page's numbers and short phrases."""

from collections.abc import Iterator, Mapping

from lease_reaper.account.holders import Holder, Keeper
from lease_reaper.model.text import duration
from lease_reaper.model.waiting import Waiting


def amount(value: float, decimals: int = 2) -> str:
    """Such as 1,024 or 0.25. An amount that is not zero is never written as 0."""
    text = f"{value:,.{decimals}f}"
    text = text.rstrip("0").removesuffix(".") if decimals else text
    return f"<{10**-decimals}" if value > 0 and text == "0" else text


def hours(value: float) -> str:
    return amount(value, 1 if value < 100 else 0)


def money(value: float) -> str:
    """The prices have no currency, so neither have the costs."""
    return f"{value:,.2f}" if value < 1000 else f"{value:,.0f}"


def percent(part: float, whole: float) -> str:
    share = 100 * part / whole if whole else 0
    return ">99%" if 99.5 <= share < 100 - 1e-9 else f"{amount(share, 0)}%"


def gpus(count: float) -> str:
    return f"{amount(count)} GPU{'' if 0 < count <= 1 else 's'}"


def sentence(reason: str) -> str:
    """Turn a reason that completes "It waits because" into a sentence of its own."""
    return f"{reason[:1].upper()}{reason[1:].removesuffix('.')}." if reason else ""


def job(work: Holder | Waiting | Keeper) -> str:
    return work.submission_id or (f"job {work.job_id}" if work.job_id else "")


def whose(work: Holder | Waiting | Keeper) -> str:
    return " · ".join(filter(None, (work.user, job(work))))


def waited(waiting: Waiting, now: float) -> str:
    if not waiting.since:
        return ""
    return f"For {'at least ' * waiting.since_is_first_seen}{duration(now - waiting.since)}"


def flattened(evidence: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """A finding's evidence as names and values, such as ("worker: tasks run", "0")."""
    for key, value in evidence.items():
        name = prefix + key.replace("_", " ")
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{name}: ")
        elif isinstance(value, bool):
            yield name, "yes" if value else "no"
        else:
            listed = ", ".join(map(str, value)) if isinstance(value, list | dict) else value
            yield name, "none" if listed in (None, "") else str(listed)


ALL = (amount, hours, money, percent, gpus, sentence, job, whose, waited, flattened)
