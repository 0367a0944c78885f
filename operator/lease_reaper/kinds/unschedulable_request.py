"""`unschedulable-request`: accelerators are free, but work waits for what no node can give.

The cluster is not simply full: no node is of the right size or sort, or what is free is scattered.
This is advice, and it is not given while the autoscaler adds a node.
"""

import hashlib
from typing import NamedTuple

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.waiting import waiting_work
from lease_reaper.kinds.kind import Advice, AdviceKind, Earlier, Scope
from lease_reaper.kinds.loads import read_for_advice, read_unmet_requests
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.fit import Request
from lease_reaper.model.resources import Resources, accelerators, added, describe, plain
from lease_reaper.model.text import printable
from lease_reaper.model.waiting import WaitCause, Waiting, WaitingWork
from lease_reaper.model.why.cures import CURES
from lease_reaper.model.why.reasons import Explanation
from lease_reaper.reads.session import Session

_MOST_REQUESTS = 20
_CAUSES = frozenset(
    {
        WaitCause.FRAGMENTED,
        WaitCause.DEVICES_SHARED,
        WaitCause.NOT_MOVED,
        WaitCause.REPLICA_LIMIT,
        WaitCause.TOO_LARGE,
        WaitCause.TOO_FEW_NODES,
        WaitCause.NO_SUCH_RESOURCE,
        WaitCause.NO_SUCH_ACCELERATOR,
        WaitCause.NO_SUCH_LABEL,
        WaitCause.NO_SUCH_NODE,
    }
)


class _Misfits(NamedTuple):
    """All the requests in a cluster that do not fit."""

    # A finding needs a node. These are about the whole cluster, so they are reported on its head.
    node_id: str | None
    free: Resources
    by_subject: dict[str, Explanation]


class UnschedulableRequest(AdviceKind):
    """Finds waiting requests that cannot fit. Each different request is one subject."""

    name = "unschedulable-request"
    scope = Scope.CLUSTER
    event_reason = "WorkBlocked"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        if not (snapshot.node.is_head or accelerators(snapshot.node.resources)):
            return []
        misfits = await snapshot.session.shared(_read_misfits).recent()
        return list(misfits.by_subject) if misfits.node_id == snapshot.node.id else []

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        misfits = await read_for_advice(snapshot, earlier, _read_misfits)
        why = misfits.by_subject.get(subject)
        if not (why and misfits.node_id == snapshot.node.id):
            return None
        waiting = _asking_for(subject, await waiting_work(snapshot))
        if not waiting:
            # A request that no actor or task waits for is a `stale-request`.
            return None
        first, wanted = waiting[0], why.request.whole.resources
        return Advice(
            reason=f"{describe(misfits.free)} is free, and {first.type} "
            f"{printable(first.name, 60)} ({first.id}) waits for {printable(describe(wanted))} "
            f"because {why.reason}. {CURES[why.cause]}",
            details={"request": plain(wanted), "cause": why.cause.value},
        )

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        return _asking_for(subject, waiting)


async def _read_misfits(session: Session) -> _Misfits:
    rooms, unmet = await read_unmet_requests(session)
    found = {_subject(each.request): each for each in unmet if each.cause in _CAUSES}
    if found and (autoscaler := await session.ray.autoscaler()).is_adding_nodes:
        found = {
            subject: each
            for subject, each in found.items()
            if any(frozenset(x.amounts) in autoscaler.infeasible for x in each.request.parts)
        }
    spare = {key: x for key, room in rooms.by_id.items() if (x := accelerators(room.free))}
    # The node must be the same in every read, or new advice would never be seen twice on it.
    head = session.head.id if session.head else None
    by_subject = dict(sorted(found.items())[:_MOST_REQUESTS])
    return _Misfits(head or min(spare, default=None), added(spare.values()), by_subject)


def _asking_for(subject: str, waiting: WaitingWork) -> tuple[Waiting, ...]:
    causes = {*_CAUSES, WaitCause.DEADLOCK}
    return waiting.matching(lambda x: _subject(x) == subject, only=lambda x: x.cause in causes)


def _subject(request: Request) -> str:
    key = request.parts, request.strategy, request.same_label
    return hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()
