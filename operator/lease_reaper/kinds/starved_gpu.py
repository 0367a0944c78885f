"""`starved-gpu`: a GPU is free and work waits for it, but other work has taken the node's CPUs.

From outside this looks like a leak, but nothing is lost. So this is advice.
"""

from collections import Counter
from collections.abc import Iterable

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import THE_NODE, Advice, AdviceKind, Earlier
from lease_reaper.kinds.loads import has_accelerators_to_give, read_for_advice, read_unmet_requests
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.dump import Dump, Lease
from lease_reaper.model.facts import LiveActors
from lease_reaper.model.fit import obstacle
from lease_reaper.model.resources import describe, number, plain
from lease_reaper.model.text import printable
from lease_reaper.model.waiting import WaitCause, Waiting, WaitingWork

_MOST_HOLDERS_NAMED = 5


class StarvedGpu(AdviceKind):
    """Finds nodes on which a GPU request would fit, if it were not for work that uses no GPU."""

    name = "starved-gpu"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return [THE_NODE] if has_accelerators_to_give(snapshot) else []

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        rooms, unmet = await read_for_advice(snapshot, earlier, read_unmet_requests)
        room = rooms.by_id.get(snapshot.node.id)
        starved = (x.request for x in unmet if x.cause is WaitCause.STARVED)
        parts = [part for request in starved for part in request.units if "GPU" in part.resources]
        if not (parts and room and has_accelerators_to_give(snapshot)):
            return None
        in_the_way = _cpu_only_leases(snapshot.dump)
        free_cpus = room.has_free("CPU")
        without_them = room.with_freed({"CPU": _cpus_of(in_the_way)})
        cured = (x for x in parts if obstacle(x, room) and not obstacle(x, without_them))
        want = next((part.resources for part in cured), None)
        if want is None:
            return None

        names = Counter(_name(lease, snapshot.session.known_actors) for lease in in_the_way)
        listed = [x if n == 1 else f"{n} of {x}" for x, n in names.most_common(_MOST_HOLDERS_NAMED)]
        more = " and others" if len(names) > _MOST_HOLDERS_NAMED else ""
        return Advice(
            reason=f"{number(room.free['GPU'])} GPU is free and a request for "
            f"{describe(want)} waits, but work that uses no GPU ({', '.join(listed)}{more}) leaves "
            f"only {number(max(free_cpus, 0))} CPU. Give the GPU work num_cpus=0, or have the "
            "other work ask for a custom resource that only nodes without GPUs have.",
            details={
                "request": plain(want),
                "free": {"GPU": number(room.free["GPU"])},
                "free_cpus": number(free_cpus),
                "in_the_way": listed,
            },
        )

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        taken = {"CPU": _cpus_of(_cpu_only_leases(snapshot.dump))}
        blocked = waiting.blocked_by(taken, snapshot.room, {})
        return tuple(each for each in blocked if "GPU" in each.resources)


def _cpu_only_leases(dump: Dump) -> list[Lease]:
    return [
        x for x in dump.leases if "CPU" in plain(x.resources) and "GPU" not in plain(x.resources)
    ]


def _cpus_of(leases: Iterable[Lease]) -> float:
    return sum(plain(lease.resources)["CPU"] for lease in leases)


def _name(lease: Lease, actors: LiveActors) -> str:
    if lease.class_name is None:
        return f"task {printable(lease.function, 60)}"
    actor = actors.bound.get(lease.worker_id or "")
    given = f" named {printable(actor.name, 60)}" if actor and actor.name else ""
    return f"actor {printable(lease.class_name, 60)}{given}"
