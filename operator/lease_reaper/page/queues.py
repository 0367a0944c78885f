"""Groups a cluster's waiting requests, so that a long queue of alike ones takes one row."""

from dataclasses import dataclass

from lease_reaper.account.holders import Allocation
from lease_reaper.model.waiting import Waiting
from lease_reaper.page.holdings import name_of
from lease_reaper.page.view import anchor


@dataclass(frozen=True)
class Queue:
    """Waiting requests that are alike, with the one that has waited longest first."""

    anchor: str
    requests: list[Waiting]

    @property
    def first(self) -> Waiting:
        return self.requests[0]

    @property
    def texts(self) -> tuple[str | None, ...]:
        """What a search looks at."""
        first = self.first
        return name_of(first), first.id, first.user, first.submission_id, first.job_id


def queues_of(allocation: Allocation, cluster: str) -> list[Queue]:
    alike: dict[str, list[Waiting]] = {}
    for each in sorted(allocation.waiting, key=lambda each: each.since or 0):
        work = each.type.value, name_of(each), each.job_id, each.resources, each.cause
        alike.setdefault(anchor("waiting", cluster, *work), []).append(each)
    return [Queue(*item) for item in alike.items()]
