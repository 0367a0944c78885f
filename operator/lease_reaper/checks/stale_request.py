"""`stale-request`: a raylet still queues a request that nobody waits for. It is a leak to come.

After a failover the new GCS asks again for each waiting actor, and the dead GCS's request stays in
the queue too. So does that of a task whose owner died unheard. This is advice: no call of Ray's
drops one request and spares its healthy twins. It is reaped once it has become a lease.
"""

from collections import Counter
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from lease_reaper.checks import owners
from lease_reaper.checks.check import Check
from lease_reaper.model import losses
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import Node, Shape
from lease_reaper.model.findings import Evidence, Kind
from lease_reaper.model.resources import added, describe, plain
from lease_reaper.model.text import counted, short
from lease_reaper.model.verdicts import Gone, Healthy, Leak, Verdict
from lease_reaper.model.waiting import queued_beyond
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session

_MOST_NAMED = 3


class StaleRequest(Check):
    """Its one subject is the node. Only an exposed one that has a queue costs a call."""

    kind = Kind.STALE_REQUEST
    can_block = False

    def __init__(self) -> None:
        # Only a failover makes requests stale, so under one GCS the owners' answer holds. By node
        # and shape: how many requests were no actor's when they were asked, and how many no task's.
        self._asked: WeakKeyDictionary[Session, dict[tuple[str, Shape], tuple[int, int]]]
        self._asked = WeakKeyDictionary()

    async def subjects(self, look: Look) -> list[str]:
        return [self.kind] if look.exposed and look.dump.queued else []

    async def judge(self, look: Look, subject: str) -> Verdict:
        if not look.dump.queued:
            return Gone()
        # The actors are read on both sides of the queue, since one may come or go in between.
        actors = look.session.shared(_read_waiting_actors)
        before = await actors.recent(look.ray.gcs.dump_period)
        queued = (await look.session.load_of(look.node, fresh=subject in look.suspects)).queued
        surplus = queued_beyond(queued, before.get(look.node.id, ()))
        if not surplus:
            return Healthy()
        after = await actors.fresh()
        surplus &= queued_beyond(queued, after.get(look.node.id, ()))
        return prove(await self._beyond_tasks(look, surplus), look.node)

    async def _beyond_tasks(self, look: Look, surplus: Counter[Shape]) -> Counter[Shape]:
        asked = self._asked.setdefault(look.session, {})
        is_suspect = self.kind in look.suspects

        def is_settled(key: Shape) -> bool:
            count, stale = asked.get((look.node.id, key), (0, 1))
            return not stale or (count == surplus[key] and not is_suspect)

        if not all(map(is_settled, surplus)):
            survey = await owners.ask_what_waits(look.session, fresh=True)
            if survey.silent or survey.cut_short:
                worker = short([*survey.silent, *survey.cut_short][0])
                raise ReadError(Cause.PARTIAL, f"Worker {worker} does not say what it waits for.")
            stale = queued_beyond(surplus, (task.resources for task in survey.waiting))
            asked |= {(look.node.id, key): (count, stale[key]) for key, count in surplus.items()}
        return +Counter({key: asked[look.node.id, key][1] for key in surplus})


async def _read_waiting_actors(session: Session) -> dict[str | None, list[Mapping[str, float]]]:
    wanted: dict[str | None, list[Mapping[str, float]]] = {}
    for actor in await session.ray.waiting_actors():
        wanted.setdefault(actor.node_id, []).append(actor.resources)
    return wanted


def prove(stale: Counter[Shape], node: Node) -> Verdict:
    if not stale:
        return Healthy()
    named = [f"{n} for {describe(dict(key))}" for key, n in stale.most_common(_MOST_NAMED)]
    evidence = Evidence(
        kind=Kind.STALE_REQUEST,
        subject=Kind.STALE_REQUEST,
        reason=f"The raylet queues {counted(stale.total(), 'request')} from before a failover that "
        f"no live actor or task accounts for: {'; '.join(named)}. Each will leak as it is granted, "
        "and enforce then reaps it. Only a new raylet drops them sooner. "
        f"{losses.of_replacing(node)}",
        grace=0,
        resources=added(plain(dict(key)) for key in stale.elements()),
        details={"requests": stale.total()},
    )
    return Leak(evidence)
