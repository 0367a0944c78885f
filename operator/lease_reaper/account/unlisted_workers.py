"""Accounts for the workers that a dump does not list, from what they say about themselves.

A dump lists only 129 workers, and no task that waits in `ray.get`. It still counts the others, as
workers and as grants. A worker that is at work says what it holds. A quiet worker cannot: a leaked
one answers just as an idle one does. So the quiet workers' leases are found by counting.

The workers answer some seconds after the dump was written. A worker that has changed since its
answer for the dump before may have done so on either side of this dump, so its answer proves less.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import nlargest

from lease_reaper.account.balance import Balance, grants_beyond, left_after, wanted_by_live_work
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
    """Resources and leases that no worker says it has."""

    resources: Resources = field(default_factory=dict)
    # At least this many quiet workers have a lease. A lease can be for no resources at all.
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
        """The tasks' grants that fit into it, after the constructors' grants have theirs."""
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
    # The leases that the dump would list if it were complete, as far as they are certain.
    leases: Mapping[str, Lease] = field(default_factory=dict)
    # The workers that have done nothing since the dump before. Only these can hold a leak.
    quiet: Sequence[WorkerStats] = ()
    # What is unexplained if every doubt is settled in favour of health. This opens a finding.
    least_unexplained: Unexplained = Unexplained()
    # The same if no starting worker explains anything. This keeps a finding open, so that a leak
    # cannot pass for a starting worker. The dump does not say which grants are starting.
    most_unexplained: Unexplained = Unexplained()
    # All that no steadily working worker says it holds. Work that came or went explains nothing.
    unclaimed: Unexplained = Unexplained()
    # By worker: the resources that it was last seen to use.
    last_used: Mapping[str, Resources] = field(default_factory=dict)


class UnlistedHistory:
    """Remembers one node's unlisted workers from the dump before, to compare the next ones with."""

    def __init__(self) -> None:
        self._digest: str | None = None
        self._earlier: UnlistedWorkers | None = None
        self._latest: UnlistedWorkers | None = None

    def add(
        self, balance: Balance, answers: NodeStats, waiting_actors: Sequence[Resources]
    ) -> UnlistedWorkers:
        if balance.dump.digest != self._digest:
            self._earlier, self._digest = self._latest, balance.dump.digest
        self._latest = account_for_unlisted(balance, answers, waiting_actors, self._earlier)
        return self._latest


def account_for_unlisted(
    balance: Balance,
    answers: NodeStats,
    waiting_actors: Sequence[Resources],
    earlier: UnlistedWorkers | None,
) -> UnlistedWorkers:
    """`earlier` is from before this dump was written. Without it, no worker is known to change."""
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
        new=sum(x.is_unused for key, x in now.items() if key not in before),
        changing_resources={name for key in changed for name in ("CPU", *last_used.get(key, ()))},
    )

    grants = _unlisted_grants(balance.dump, answers)
    leases = {worker.id: lease_of(worker) for worker in [*workers.steady, *workers.begun]}
    if not (balance.dump.idle_workers or answers.silent):
        leases |= _leases_by_count(balance, workers, grants, earlier)
    least, most = _least_and_most_unexplained(balance, workers, grants, waiting_actors)
    claimed = added(worker.resources for worker in workers.steady)
    unclaimed = replace(most, resources=beyond(balance.unlisted, claimed))
    last_used = {key: used for key, used in last_used.items() if key in now}
    return UnlistedWorkers(now, leases, workers.quiet, least, most, unclaimed, last_used)


@dataclass(frozen=True)
class _Workers:
    """The unlisted workers, sorted by what they have done since the dump before."""

    # These did the same work, or no work, both before this dump and after it.
    steady: Sequence[WorkerStats]
    quiet: Sequence[WorkerStats]
    # These began their work, or exited, at some time on either side of this dump.
    begun: Sequence[WorkerStats]
    exited: Sequence[WorkerStats]
    # How many of the node's workers the raylet cannot reach.
    silent: int
    # How many of the quiet workers are new, and so may be younger than the dump.
    new: int
    # The names of the resources that the changed workers may have held at the dump's instant.
    changing_resources: set[str]


def _unlisted_grants(dump: Dump, answers: NodeStats) -> list[Grant]:
    if dump.grants is None:
        message = "The raylet's dump lists its grants in an unknown form, so it cannot be added up."
        raise ReadError(Cause.UNSUPPORTED, message)
    # A dump counts a constructor's grant until the constructor ends, and a task's with its lease.
    actors: set[str | None] = {key for key, worker in answers.workers.items() if worker.actor_id}
    if not dump.unlisted_workers:
        # No worker was asked. An actor that has started must not take a starting one's grant.
        actors = {lease.worker_id for lease in dump.leases if lease.may_be_for_an_actor}
    listed = (lease for lease in dump.leases if lease.worker_id not in actors)
    return grants_beyond(dump.grants, ((bool(x.class_name), x.resources) for x in listed))


def _without_running_tasks(grants: Sequence[Grant], at_work: Iterable[WorkerStats]) -> list[Grant]:
    return grants_beyond(grants, ((False, x.resources) for x in at_work if not x.actor_id))


def _least_and_most_unexplained(
    balance: Balance,
    workers: _Workers,
    grants: Sequence[Grant],
    waiting_actors: Sequence[Resources],
) -> tuple[Unexplained, Unexplained]:
    """With two limits, neither a healthy node nor a leak flickers while workers come and go."""
    dump = balance.dump
    # A quiet worker that owns objects may have returned its lease, and be waiting to exit.
    leased = sum(not worker.owned for worker in workers.quiet) - dump.idle_workers
    grants = _without_running_tasks(grants, workers.steady)
    explained: list[Resources] = []
    tasks: list[Resources] = []
    # Unless the steady and quiet workers make up the dump's count, changed ones may be in it.
    most_changed = dump.unlisted_workers - len(workers.steady) - max(0, leased)
    if most_changed > 0:
        explained += [x.resources for x in (*workers.begun, *workers.exited) if x.actor_id]
        for worker in workers.begun:
            # A task explains something only through a grant in the dump. One that began after the
            # dump has none, and what it holds now must not cancel what a leak held then.
            if len(left := _without_running_tasks(grants, [worker])) < len(grants):
                grants, explained = left, [*explained, worker.resources]
        # These tasks have ended since the dump, or their workers are between two tasks.
        tasks = [grant.resources for grant in grants if not grant.is_constructor]
        if workers.quiet or workers.silent:
            # One of those workers may be the holder, and the dump may count a grant that has ended.
            tasks = [x for x in tasks if x.keys() <= workers.changing_resources]
    of_changed = _most_held_by(most_changed + dump.starting, [*explained, *tasks])
    in_use = beyond(balance.unlisted, added([of_changed, *(x.resources for x in workers.steady)]))

    # A grant that has explained one task cannot also explain a starting worker.
    unused = grants_beyond(grants, ((False, each) for each in tasks))
    # If some quiet worker certainly has a lease, then the starting workers are for those tasks.
    starting = dump.starting - (len(tasks) if leased > 0 else 0)
    least = left_after(in_use, wanted_by_live_work(unused, waiting_actors), starting)
    were_idle = sum(not worker.is_at_work for worker in workers.exited)
    grants = sorted(grants, key=lambda each: not each.is_constructor) if workers.quiet else []
    may_be_starting = min(dump.starting, sum(grant.is_constructor for grant in grants))
    return (
        Unexplained(least, max(0, leased - workers.new), grants),
        Unexplained(in_use, max(0, leased + were_idle), grants[may_be_starting:]),
    )


def _most_held_by(count: int, leases: Sequence[Resources]) -> Resources:
    """The most of each resource that `count` of these leases can hold together."""
    return {name: sum(nlargest(count, (x.get(name, 0) for x in leases))) for name in added(leases)}


def _activity(worker: WorkerStats | None) -> object:
    """A value that changes when a worker's work does. An unused worker counts as no worker."""
    if worker is None or worker.is_unused:
        return None
    return worker.actor_id or (worker.tasks_run, worker.tasks_running)


def lease_of(worker: WorkerStats) -> Lease:
    """The lease that a worker at work must have."""
    function = UNLISTED_ACTOR if worker.actor_id else UNLISTED_TASK
    return Lease(
        worker.language, function, worker.pid, worker.id, worker.resources, Listing.AT_WORK
    )


def _leases_by_count(
    balance: Balance, workers: _Workers, grants: Sequence[Grant], earlier: UnlistedWorkers | None
) -> dict[str, Lease]:
    """If the dump counts no idle worker, every unused worker has a lease. These can be killed.

    So it must be certain that each lease is a constructor's. A task's lease looks the same while
    its owner is stopped, and Ray has no compare-and-kill for a task's worker.
    """
    room = beyond(balance.unlisted, added(x.resources for x in workers.steady if x.actor_id))
    # A worker that waits for its constructor's arguments answers like one that runs a task. If it
    # could have either grant, it rules out neither.
    of_actors = {shape(grant.resources) for grant in grants if grant.is_constructor}
    with_tasks = (x for x in workers.steady if shape(x.resources) not in of_actors)
    grants = _without_running_tasks(grants, with_tasks)
    if any(not grant.is_constructor and fits(grant.resources, room) for grant in grants):
        return {}

    # The dump may go on counting a grant whose worker Ray has killed. Such a grant finds no room.
    unpaired = []
    for grant in sorted(grants, key=lambda each: each.resources == _TO_PLACE_AN_ACTOR):
        may_hold_nothing = grant.resources == _TO_PLACE_AN_ACTOR
        if grant.is_constructor and (may_hold_nothing or fits(grant.resources, room)):
            unpaired.append(replace(grant, resources=common(grant.resources, room)))
            room = beyond(room, grant.resources)
    unused = [worker for worker in workers.quiet if worker.is_unused]
    was_there = earlier.workers if earlier else {}
    if sum(worker.id in was_there for worker in unused) > len(unpaired):
        return {}

    # Nothing says which worker has which grant. Any pairing adds up, so each keeps the one it had.
    known = earlier.leases if earlier else {}
    leases = {}
    for worker in sorted(unused, key=lambda x: (x.id not in known, x.id not in was_there, x.id)):
        if unpaired:
            had = known.get(worker.id)
            kept = had and Grant(had.function, had.resources)
            grant = unpaired.pop(unpaired.index(kept) if kept in unpaired else 0)
            listing = Listing.COUNTED if worker.id in was_there else Listing.PRESUMED
            held = grant.function, worker.pid, worker.id, grant.resources
            leases[worker.id] = Lease(worker.language, *held, listing)
    return leases
