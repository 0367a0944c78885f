"""Why a GPU is idle when the cause is not a leak. Advice never leads to a kill."""

from collections import Counter
from collections.abc import Mapping, Sequence

from lease_reaper.core.facts import Dump, Lease, LiveActors, Load, PlacementGroup
from lease_reaper.core.findings import Claim, Kind
from lease_reaper.core.resources import Resources, describe, number, plain
from lease_reaper.core.text import printable, short

_MOST_NAMED = 5


def unmet_gpu_requests(loads: Mapping[str, Load]) -> list[Resources]:
    """The shapes of the waiting GPU requests that no node has room for just now."""
    shapes = {shape for load in loads.values() for shape in load.queued}
    wanted = [dict(sorted(shape)) for shape in sorted(shapes, key=sorted) if "GPU" in dict(shape)]
    return [want for want in wanted if not any(_fits(want, x.available) for x in loads.values())]


def judge_starvation(
    dump: Dump, load: Load, unmet: Sequence[Resources], actors: LiveActors
) -> Claim | None:
    """A free GPU, and a request for it that would fit but for work that uses no GPU."""
    in_the_way = [
        lease
        for lease in dump.leases
        if "CPU" in plain(lease.resources) and "GPU" not in plain(lease.resources)
    ]
    taken = sum(plain(lease.resources)["CPU"] for lease in in_the_way)
    free = load.available.get("CPU", 0)
    without_them = {**load.available, "CPU": free + taken}
    want = next((want for want in unmet if _fits(want, without_them)), None)
    if want is None:
        return None

    names = Counter(_name(lease, actors) for lease in in_the_way)
    listed = [name if n == 1 else f"{n} of {name}" for name, n in names.most_common(_MOST_NAMED)]
    more = " and others" if len(names) > _MOST_NAMED else ""
    return Claim(
        kind=Kind.STARVED_GPU,
        subject=Kind.STARVED_GPU,
        reason=f"{number(load.available['GPU'])} GPU is free and a request for {describe(want)} "
        f"waits, but work that uses no GPU ({', '.join(listed)}{more}) leaves only "
        f"{number(max(free, 0))} CPU. Keep that work off GPU nodes with a label selector or a "
        "custom resource, or give the GPU work num_cpus=0.",
        grace=0,
        resources={"GPU": load.available["GPU"]},
        evidence={"request": plain(want), "free_cpus": number(free), "in_the_way": listed},
    )


def judge_group(group: PlacementGroup, loads: Mapping[str, Load], least_age: float) -> Claim | None:
    """A group that reserves GPUs and has no work inside, on any of its nodes."""
    reserved = sum(resources.get("GPU", 0) for resources in group.reserved.values())
    if not reserved or group.age < least_age:
        return None
    # Each task or actor in a group takes a little of its `bundle` resource, whatever else it uses.
    marker = f"bundle_group_{group.id}"
    for node_id in group.reserved:
        load = loads.get(node_id)
        if not load or marker not in load.total or load.available.get(marker) != load.total[marker]:
            return None
    name = f"{printable(group.name)} ({short(group.id)})" if group.name else short(group.id)
    return Claim(
        kind=Kind.IDLE_PLACEMENT_GROUP,
        subject=group.id,
        reason=f"Placement group {name} reserves {number(reserved)} GPU, is "
        f"{group.age / 60:.0f} minutes old and has no work inside. If it is no longer needed, "
        "free it with ray.util.remove_placement_group.",
        grace=0,
        resources={"GPU": reserved},
        evidence={"placement_group_id": group.id, "name": group.name},
    )


def _fits(want: Resources, available: Resources) -> bool:
    return all(available.get(name, 0) + 1e-6 >= amount for name, amount in want.items())


def _name(lease: Lease, actors: LiveActors) -> str:
    if lease.class_name is None:
        return f"task {printable(lease.function, 60)}"
    actor = actors.bound.get(lease.worker_id or "")
    given = f" named {printable(actor.name, 60)}" if actor and actor.name else ""
    return f"actor {printable(lease.class_name, 60)}{given}"
