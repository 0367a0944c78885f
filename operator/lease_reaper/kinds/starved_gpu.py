"""`starved-gpu`: a GPU is free and work waits for it, but other work has taken the node's CPUs.

From outside this looks like a leak, but nothing is lost. So this is advice.
"""

from collections import Counter
from collections.abc import Iterable

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.kinds.kind import THE_NODE, Advice, AdviceKind, Earlier
from lease_reaper.kinds.loads import has_accelerators_to_give, read_for_advice, shared_loads
from lease_reaper.kinds.verdicts import Evidence
from lease_reaper.model.dump import Dump, Lease
from lease_reaper.model.facts import LiveActors, Loads
from lease_reaper.model.resources import Resources, describe, fits, number, plain
from lease_reaper.model.text import printable
from lease_reaper.model.waiting import Waiting, WaitingWork
from lease_reaper.reads.session import Session

_MOST_HOLDERS_NAMED = 5


class StarvedGpu(AdviceKind):
    """Finds nodes on which a GPU request would fit, if it were not for work that uses no GPU."""

    name = "starved-gpu"

    async def subjects(self, snapshot: NodeSnapshot) -> list[str]:
        return [THE_NODE] if has_accelerators_to_give(snapshot) else []

    async def advise(
        self, snapshot: NodeSnapshot, subject: str, earlier: Earlier | None
    ) -> Advice | None:
        loads, unmet = await read_for_advice(snapshot, earlier, _read_unmet_requests)
        load = loads.get(snapshot.node.id)
        if not (unmet and load and has_accelerators_to_give(snapshot)):
            return None
        in_the_way = _cpu_only_leases(snapshot.dump)
        free_cpus = load.available.get("CPU", 0)
        without_them = {**load.available, "CPU": free_cpus + _cpus_of(in_the_way)}
        want = next((want for want in unmet if fits(want, without_them)), None)
        if want is None:
            return None

        names = Counter(_name(lease, snapshot.session.known_actors) for lease in in_the_way)
        listed = [x if n == 1 else f"{n} of {x}" for x, n in names.most_common(_MOST_HOLDERS_NAMED)]
        more = " and others" if len(names) > _MOST_HOLDERS_NAMED else ""
        return Advice(
            reason=f"{number(load.available['GPU'])} GPU is free and a request for "
            f"{describe(want)} waits, but work that uses no GPU ({', '.join(listed)}{more}) leaves "
            f"only {number(max(free_cpus, 0))} CPU. Give the GPU work num_cpus=0, or have the "
            "other work ask for a custom resource that only nodes without GPUs have.",
            resources={"GPU": load.available["GPU"]},
            details={"request": plain(want), "free_cpus": number(free_cpus), "in_the_way": listed},
        )

    def blocks(
        self, snapshot: NodeSnapshot, subject: str, evidence: Evidence, waiting: WaitingWork
    ) -> tuple[Waiting, ...]:
        taken = {"CPU": _cpus_of(_cpu_only_leases(snapshot.dump))}
        blocked = waiting.blocked_by(taken, snapshot.room, {})
        return tuple(each for each in blocked if "GPU" in each.resources)


async def _read_unmet_requests(session: Session) -> tuple[Loads, list[Resources]]:
    """The loads, and the shapes of the GPU requests and bundles that no node has room for now."""
    loads = await shared_loads(session)
    return loads, [want for want in loads.wanted if "GPU" in want and not loads.has_room_for(want)]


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
