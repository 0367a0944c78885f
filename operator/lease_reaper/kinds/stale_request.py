"""`stale-request`: a raylet still queues a request that nobody waits for. It will become a leak.

After a failover, the new GCS asks again for each waiting actor, and the dead GCS's request stays in
the queue too. So does the request of a task whose owner's death the raylet missed.

This is advice, because Ray has no call that drops one request and spares the healthy ones of the
same shape. The leak is reaped once the request has become a lease.
"""

from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from lease_reaper.account import owners
from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds import losses
from lease_reaper.kinds.kind import THE_NODE, Advice, AdviceKind, Earlier
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node, Shape
from lease_reaper.model.resources import added, describe, plain
from lease_reaper.model.text import counted, short
from lease_reaper.model.waiting import queued_beyond
from lease_reaper.reads.session import Session, read_waiting_actors

_MOST_SHAPES_NAMED = 3


class _Counts(NamedTuple):
    """The queued requests of one shape on one node, at the time that the owners were asked."""

    not_of_an_actor: int
    stale: int


class StaleRequest(AdviceKind):
    """Compares an exposed node's queue with the actors and tasks that really wait for it."""

    name = "stale-request"
    event_reason = "LeakExpected"
    follows_a_failover = True
    can_block = False

    def __init__(self) -> None:
        # Only a failover makes requests stale, so the owners' answers hold while one GCS lasts.
        self._known: WeakKeyDictionary[Session, dict[tuple[str, Shape], _Counts]]
        self._known = WeakKeyDictionary()

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return [THE_NODE] if snapshot.exposed and snapshot.dump.queued else []

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        if not snapshot.dump.queued:
            return None
        node, is_second_check = snapshot.node, bool(earlier and not earlier.is_reported)
        # The actors are read before and after the queue, because one may come or go in between.
        actors = snapshot.session.shared(read_waiting_actors)
        before = await actors.recent(snapshot.ray.gcs.dump_period)
        queued = (await snapshot.load(fresh=is_second_check)).queued
        surplus = queued_beyond(queued, before.get(node.id, ()))
        if not surplus:
            return None
        surplus &= queued_beyond(queued, (await actors.fresh()).get(node.id, ()))
        stale = await self._without_live_tasks(snapshot, surplus, ask_again=is_second_check)
        return _advice(stale, node) if stale else None

    async def _without_live_tasks(
        self, snapshot: NodeSnapshot, surplus: Counter[Shape], *, ask_again: bool
    ) -> Counter[Shape]:
        known, node_id = self._known.setdefault(snapshot.session, {}), snapshot.node.id

        def is_known(key: Shape) -> bool:
            counts = known.get((node_id, key))
            if counts is None:
                return False
            return not counts.stale or (counts.not_of_an_actor == surplus[key] and not ask_again)

        if not all(map(is_known, surplus)):
            answers = await owners.ask_what_waits(snapshot.session, fresh=True)
            if answers.silent or answers.cut_short:
                worker = short([*answers.silent, *answers.cut_short][0])
                raise ReadError(Cause.PARTIAL, f"Worker {worker} does not say what it waits for.")
            stale = queued_beyond(surplus, (task.resources for task in answers.waiting))
            known |= {(node_id, key): _Counts(n, stale[key]) for key, n in surplus.items()}
        return +Counter({key: known[node_id, key].stale for key in surplus})


def _advice(stale: Counter[Shape], node: Node) -> Advice:
    named = [f"{n} for {describe(dict(key))}" for key, n in stale.most_common(_MOST_SHAPES_NAMED)]
    return Advice(
        reason=f"The raylet queues {counted(stale.total(), 'request')} from before a failover that "
        f"no live actor or task accounts for: {'; '.join(named)}. Each will leak as it is granted, "
        "and enforce then reaps it. Only a new raylet drops them sooner. "
        f"{losses.of_replacing(node)}",
        resources=added(plain(dict(key)) for key in stale.elements()),
        details={"requests": stale.total()},
    )
