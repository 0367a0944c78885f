"""`starved-gpu`: a GPU is free and work waits for it, but other work has taken the node's CPUs.

It looks like a leak from outside, and is none. This is advice, and never leads to a kill.
"""

from collections import Counter
from collections.abc import Sequence

from lease_reaper.checks.check import Check
from lease_reaper.checks.loads import ReadLoads, has_accelerators_to_give, read_for, shared_loads
from lease_reaper.model.dump import Dump, Lease
from lease_reaper.model.facts import LiveActors, Load, Loads
from lease_reaper.model.findings import Evidence, Kind
from lease_reaper.model.resources import Resources, describe, fits, number, plain
from lease_reaper.model.text import printable
from lease_reaper.model.verdicts import Healthy, Leak, Verdict
from lease_reaper.model.waiting import Waiting, WaitingWork
from lease_reaper.reads.look import Look
from lease_reaper.reads.session import Session

_MOST_NAMED = 5


class StarvedGpu(Check):
    """Its one subject is the node."""

    kind = Kind.STARVED_GPU

    def __init__(self, loads: ReadLoads) -> None:
        self._loads = loads

    async def subjects(self, look: Look) -> list[str]:
        return [self.kind] if has_accelerators_to_give(look) else []

    async def judge(self, look: Look, subject: str) -> Verdict:
        loads, unmet = await read_for(look, subject, self._read)
        load = loads.get(look.node.id)
        if not (unmet and load and has_accelerators_to_give(look)):
            return Healthy()
        return prove(look.dump, load, unmet, look.session.known_actors)

    def blocks(self, look: Look, evidence: Evidence, waiting: WaitingWork) -> tuple[Waiting, ...]:
        taken = sum(plain(lease.resources)["CPU"] for lease in _in_the_way(look.dump))
        blocked = waiting.blocked_by({"CPU": taken}, look.dump.free, {})
        return tuple(each for each in blocked if "GPU" in each.resources)

    async def _read(self, session: Session) -> tuple[Loads, list[Resources]]:
        loads = await shared_loads(session, self._loads)
        return loads, unmet_gpu_requests(loads)


def unmet_gpu_requests(loads: Loads) -> list[Resources]:
    """The shapes of the waiting GPU requests and bundles that no node has room for just now."""
    return [want for want in loads.wanted if "GPU" in want and not loads.has_room_for(want)]


def prove(dump: Dump, load: Load, unmet: Sequence[Resources], actors: LiveActors) -> Verdict:
    """Whether some request would fit on the node, but for work that uses no GPU."""
    in_the_way = _in_the_way(dump)
    taken = sum(plain(lease.resources)["CPU"] for lease in in_the_way)
    free = load.available.get("CPU", 0)
    without_them = {**load.available, "CPU": free + taken}
    want = next((want for want in unmet if fits(want, without_them)), None)
    if want is None:
        return Healthy()

    names = Counter(_name(lease, actors) for lease in in_the_way)
    listed = [name if n == 1 else f"{n} of {name}" for name, n in names.most_common(_MOST_NAMED)]
    more = " and others" if len(names) > _MOST_NAMED else ""
    evidence = Evidence(
        kind=Kind.STARVED_GPU,
        subject=Kind.STARVED_GPU,
        reason=f"{number(load.available['GPU'])} GPU is free and a request for {describe(want)} "
        f"waits, but work that uses no GPU ({', '.join(listed)}{more}) leaves only "
        f"{number(max(free, 0))} CPU. Give the GPU work num_cpus=0, or have the other work ask "
        "for a custom resource that only nodes without GPUs have.",
        grace=0,
        resources={"GPU": load.available["GPU"]},
        details={"request": plain(want), "free_cpus": number(free), "in_the_way": listed},
    )
    return Leak(evidence)


def _in_the_way(dump: Dump) -> list[Lease]:
    return [
        x for x in dump.leases if "CPU" in plain(x.resources) and "GPU" not in plain(x.resources)
    ]


def _name(lease: Lease, actors: LiveActors) -> str:
    if lease.class_name is None:
        return f"task {printable(lease.function, 60)}"
    actor = actors.bound.get(lease.worker_id or "")
    given = f" named {printable(actor.name, 60)}" if actor and actor.name else ""
    return f"actor {printable(lease.class_name, 60)}{given}"
