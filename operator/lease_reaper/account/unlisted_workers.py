"""Accounts for the gap in a node's balance, from what its workers say of themselves.

A dump leaves out a task that waits in `ray.get`, and every lease beyond the first 129 workers. It
still counts them, as workers and as grants. A worker that is at work says what it holds. A quiet
one cannot: a leaked worker answers just as an idle one does, so those are found by counting.

The workers answer some seconds after the dump was written. So one that has changed since the
census of the dump before may have held anything of the sort that it was last seen to use.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lease_reaper.account.balance import Balance, cover, grants_beyond
from lease_reaper.model.dump import UNLISTED_ACTOR, UNLISTED_TASK, Dump, Grant, Lease, Listing
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.facts import NodeStats, WorkerStats
from lease_reaper.model.resources import (
    Resources,
    added,
    beyond,
    common,
    fits,
    shape,
    without_memory,
)

# Ray needs this much free to place an actor that asks for nothing. Such an actor then holds none.
_TO_PLACE_AN_ACTOR = {"CPU": 1}


@dataclass(frozen=True)
class Unexplained:
    """What nobody has owned up to."""

    resources: Resources = field(default_factory=dict)
    # At least so many quiet workers have a lease. It may be one for no resources at all.
    leases: int = 0
    # The grants that it may consist of, those for constructors first.
    grants: Sequence[Grant] = ()

    def __bool__(self) -> bool:
        return bool(self.resources or self.leases)

    def without(self, leases: Sequence[Resources]) -> "Unexplained":
        resources = beyond(self.resources, added(leases))
        return replace(self, resources=resources, leases=max(0, self.leases - len(leases)))

    def may_include(self, lease: Resources) -> bool:
        wanted = without_memory(lease)
        return fits(wanted, self.resources) if wanted else self.leases > 0

    def grants_for_tasks(self) -> list[Grant]:
        """The grants for tasks that it has room for, once those for constructors have theirs."""
        rest, tasks = self, []
        for grant in self.grants:
            if rest.may_include(grant.resources):
                rest = rest.without([grant.resources])
                tasks += [] if grant.is_constructor else [grant]
        return tasks


@dataclass(frozen=True)
class UnlistedWorkers:
    """The workers that one dump leaves out, and what follows from their answers."""

    workers: Mapping[str, WorkerStats] = field(default_factory=dict)
    # The leases that the dump would list if it were whole, as far as that is certain.
    leases: Mapping[str, Lease] = field(default_factory=dict)
    # The workers that may hold it: they have done nothing since the census before.
    quiet: Sequence[WorkerStats] = ()
    least_unexplained: Unexplained = Unexplained()
    # The same, with nothing put down to starting workers. The dump does not say which
    # grants those are, so they could pass for a leak that has shown already.
    most_unexplained: Unexplained = Unexplained()
    # All that no worker says it holds, with nothing put down to work that has ended either.
    unclaimed: Unexplained = Unexplained()
    last_used: Mapping[str, Resources] = field(default_factory=dict)


class UnlistedHistory:
    """Takes the censuses of one node, and remembers the one that the next is compared with."""

    def __init__(self) -> None:
        self._digest: str | None = None
        self._earlier: UnlistedWorkers | None = None
        self._latest: UnlistedWorkers | None = None

    def add(self, balance: Balance, answers: NodeStats) -> UnlistedWorkers:
        if balance.dump.digest != self._digest:
            self._earlier, self._digest = self._latest, balance.dump.digest
        self._latest = account_for_unlisted(balance, answers, self._earlier)
        return self._latest


def account_for_unlisted(
    balance: Balance, answers: NodeStats, earlier: UnlistedWorkers | None
) -> UnlistedWorkers:
    """`earlier` was taken before this dump was written. With none, nobody is known to change."""
    listed = {lease.worker_id for lease in balance.dump.leases}
    now = {key: x for key, x in answers.workers.items() if x.runs_tasks and key not in listed}
    before = now if earlier is None else earlier.workers
    last_used = dict(earlier.last_used) if earlier else {}
    last_used |= {key: worker.resources for key, worker in now.items() if worker.resources}
    everyone = (now.keys() | before.keys()) - listed
    changed = {key for key in everyone if _activity(now.get(key)) != _activity(before.get(key))}
    workers = _Workers(
        steady=[x for key, x in now.items() if x.is_at_work and key not in changed],
        begun=[x for key, x in now.items() if x.is_at_work and key in changed],
        quiet=[x for key, x in now.items() if not x.is_at_work and key not in changed],
        exited=[before[key] for key in everyone - now.keys()],
        silent=answers.silent,
        newborn=sum(x.is_unused for key, x in now.items() if key not in before),
        names_in_motion={name for key in changed for name in ("CPU", *last_used.get(key, ()))},
    )

    grants = _unlisted_grants(balance.dump, answers)
    leases = {worker.id: _lease_of(worker) for worker in [*workers.steady, *workers.begun]}
    if not (balance.dump.idle_workers or answers.silent):
        leases |= _leases_by_count(balance, workers, grants, earlier)
    least_unexplained, most_unexplained = _least_and_most_unexplained(balance, workers, grants)
    claimed = added(worker.resources for worker in workers.steady)
    unclaimed = replace(most_unexplained, resources=beyond(balance.gap, claimed))
    last_used = {key: used for key, used in last_used.items() if key in now}
    return UnlistedWorkers(
        now, leases, workers.quiet, least_unexplained, most_unexplained, unclaimed, last_used
    )


@dataclass(frozen=True)
class _Workers:
    """The unlisted workers, by what they have done since the census before."""

    # These were at the same work, or at none, before the dump and after it.
    steady: Sequence[WorkerStats]
    quiet: Sequence[WorkerStats]
    # These may have begun their work, or have exited, on either side of the dump.
    begun: Sequence[WorkerStats]
    exited: Sequence[WorkerStats]
    # So many of the node's workers cannot be reached by their raylet.
    silent: int
    # So many of the quiet ones are new, and may be younger than the dump.
    newborn: int
    # The resources that workers which have changed may have held at the dump's instant.
    names_in_motion: set[str]


def _unlisted_grants(dump: Dump, answers: NodeStats) -> list[Grant]:
    if dump.grants is None:
        message = "Its dump has an unknown list of grants, so its balance cannot be closed."
        raise ReadError(Cause.UNSUPPORTED, message)
    # A constructor leaves the dump's grants when it ends, and a task when its lease does.
    actors: set[str | None] = {key for key, worker in answers.workers.items() if worker.actor_id}
    if not dump.unlisted_workers:
        # Nobody was asked, and a finished constructor must not take the grant of one that starts.
        actors = {lease.worker_id for lease in dump.leases if lease.may_be_for_an_actor}
    listed = (lease for lease in dump.leases if lease.worker_id not in actors)
    return grants_beyond(dump.grants, ((bool(x.class_name), x.resources) for x in listed))


def _beyond_tasks(grants: Sequence[Grant], at_work: Iterable[WorkerStats]) -> list[Grant]:
    return grants_beyond(grants, ((False, x.resources) for x in at_work if not x.actor_id))


def _least_and_most_unexplained(
    balance: Balance, workers: _Workers, grants: Sequence[Grant]
) -> tuple[Unexplained, Unexplained]:
    """The least that can be left over, and the most.

    The first opens a finding and the second keeps it open, so that neither a healthy node nor a
    leak flickers while workers come and go.
    """
    dump = balance.dump
    # One that owns objects may have given its lease back, and be waiting to exit.
    surplus = sum(not worker.owned for worker in workers.quiet) - dump.idle_workers
    holders, tasks = list(workers.steady), []
    # Unless those two sorts make up the dump's count, any worker that has changed may be in it.
    if dump.unlisted_workers > len(workers.steady) + max(0, surplus):
        holders += [*workers.begun, *(each for each in workers.exited if each.actor_id)]
        # Tasks that have ended since the dump, or whose workers are between two of them.
        tasks = [x.resources for x in _beyond_tasks(grants, holders) if not x.is_constructor]
        if workers.quiet or workers.silent:
            # One of those may be the holder, and the grant one that the dump goes on counting.
            tasks = [x for x in tasks if x.keys() <= workers.names_in_motion]
    grants = _beyond_tasks(grants, holders)
    gap = beyond(balance.gap, added([*(worker.resources for worker in holders), *tasks]))

    # A grant that has been put down to a task cannot explain a second share of the gap.
    unused = grants_beyond(grants, ((False, each) for each in tasks))
    # If some quiet worker has a lease for certain, the starting ones are those other tasks'.
    rest = cover(gap, unused, dump.starting - (len(tasks) if surplus > 0 else 0))
    were_idle = sum(not worker.is_at_work for worker in workers.exited)
    grants = sorted(grants, key=lambda each: not each.is_constructor) if workers.quiet else []
    may_be_starting = min(dump.starting, sum(grant.is_constructor for grant in grants))
    return (
        Unexplained(rest, max(0, surplus - workers.newborn), grants),
        Unexplained(gap, max(0, surplus + were_idle), grants[may_be_starting:]),
    )


def _activity(worker: WorkerStats | None) -> object:
    """It stays the same for as long as a worker does the same. To come and go unused is nothing."""
    if worker is None or worker.is_unused:
        return None
    return worker.actor_id or (worker.tasks_run, worker.tasks_running)


def _lease_of(worker: WorkerStats) -> Lease:
    function = UNLISTED_ACTOR if worker.actor_id else UNLISTED_TASK
    return Lease(
        worker.language, function, worker.pid, worker.id, worker.resources, Listing.AT_WORK
    )


def _leases_by_count(
    balance: Balance, workers: _Workers, grants: Sequence[Grant], earlier: UnlistedWorkers | None
) -> dict[str, Lease]:
    """With no worker idle, each that has never run anything has a lease. These can be killed.

    So there must be no doubt that the lease is a constructor's. One for a task looks the same while
    its owner is stopped, and Ray has no compare-and-kill for it.
    """
    room = beyond(balance.gap, added(x.resources for x in workers.steady if x.actor_id))
    # A worker that still waits for its constructor's arguments answers as one with a task does. If
    # it could have either grant, it rules out neither.
    of_actors = {shape(grant.resources) for grant in grants if grant.is_constructor}
    with_tasks = (x for x in workers.steady if shape(x.resources) not in of_actors)
    grants = _beyond_tasks(grants, with_tasks)
    if any(not grant.is_constructor and fits(grant.resources, room) for grant in grants):
        return {}

    # The dump may go on counting a grant whose worker Ray has killed. Those do not fit.
    unpaired = []
    for grant in sorted(grants, key=lambda each: each.resources == _TO_PLACE_AN_ACTOR):
        may_hold_nothing = grant.resources == _TO_PLACE_AN_ACTOR
        if grant.is_constructor and (may_hold_nothing or fits(grant.resources, room)):
            unpaired.append(replace(grant, resources=common(grant.resources, room)))
            room = beyond(room, grant.resources)
    is_unused = [worker for worker in workers.quiet if worker.is_unused]
    was_there = earlier.workers if earlier else {}
    if sum(worker.id in was_there for worker in is_unused) > len(unpaired):
        return {}

    # Nothing says which has which. They add up all the same, and each keeps the one that it got.
    known = earlier.leases if earlier else {}
    leases = {}
    for worker in sorted(is_unused, key=lambda x: (x.id not in known, x.id not in was_there, x.id)):
        if unpaired:
            had = known.get(worker.id)
            kept = had and Grant(had.function, had.resources)
            grant = unpaired.pop(unpaired.index(kept) if kept in unpaired else 0)
            listing = Listing.COUNTED if worker.id in was_there else Listing.PRESUMED
            held = grant.function, worker.pid, worker.id, grant.resources
            leases[worker.id] = Lease(worker.language, *held, listing)
    return leases
