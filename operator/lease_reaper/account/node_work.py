"""Names the work that makes a node busy although it uses no GPU: actors, tasks, bundles, objects.

Ray's autoscaler removes only an idle node, and any one of these is enough to keep it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lease_reaper.account.holders import Keeper, NodeAllocation
from lease_reaper.account.naming import Reading, Tables
from lease_reaper.model.autoscaler import NodeActivity
from lease_reaper.model.facts import Actor, PlacementGroup, WorkerRow
from lease_reaper.model.jobs import submission_run_by
from lease_reaper.model.rays_own import Manager
from lease_reaper.model.resources import Name, added, describe
from lease_reaper.model.text import printable, short
from lease_reaper.model.waiting import Type

# A node names this many keepers of each cause, the oldest first. One more keeper counts the rest.
_MOST_OF_A_CAUSE = 8


def uses_none(account: NodeAllocation, reading: Reading, tables: Tables) -> bool:
    """Whether no work has any of the resource. An empty placement group only reserves it."""
    is_used = (x.type is not Type.PLACEMENT_GROUP or x.inside for x in account.holders)
    if account.error or account.unaccounted or any(is_used):
        return False
    # Work that asked a group only for CPUs can still use the group's GPUs, as vLLM's does.
    work = [actor.resources for actor in tables.actors_by_node.get(account.node.id, ())]
    work += [lease.resources for lease in reading.dump.leases]
    entered = {Name.parse(name).group_id for resources in work for name in resources}
    return not any(holder.id in entered for holder in account.holders)


@dataclass
class NodeWork:
    """Finds the work on any node of one cluster."""

    tables: Tables
    # By node id: the workers that own objects there, with the bytes of each.
    object_owners: Mapping[str, Mapping[WorkerRow, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._groups: dict[str, list[PlacementGroup]] = {}
        for group in (self.tables.groups or {}).values():
            for node_id in {bundle.node_id for bundle in group.bundles if bundle.node_id}:
                self._groups.setdefault(node_id, []).append(group)

    def on(self, node_id: str, reading: Reading, activity: NodeActivity | None) -> list[Keeper]:
        """The work on one node. `activity` is None if Ray has not said whether the node is idle."""
        here = self.tables.actors_by_node.get(node_id, ())
        actors = (_actor(x, self.tables.rays_own.manager_of_actor(x)) for x in here)
        bundles = (_bundle(group, node_id) for group in self._groups.get(node_id, ()))
        # A dump is up to ten seconds old, so its tasks may have ended.
        tasks = self._tasks(reading) if not activity or activity.has_busy_workers else ()
        found = [*_oldest([*actors]), *_oldest([*tasks]), *_oldest([*bundles])]
        if has_primary_objects(reading, activity):
            found += _oldest([*self._objects(node_id, reading)])
        return [self._with_user(each) for each in found]

    def _tasks(self, reading: Reading) -> Iterator[Keeper]:
        leases = {x.subject: x for x in reading.dump.leases if x.may_be_for_a_task}
        jobs: dict[str, str | None] = dict.fromkeys(leases)
        if reading.answers:
            workers = reading.answers.workers.values()
            jobs = {x.id: x.job_id for x in workers if x.tasks_running and not x.actor_id}
        for worker_id, job_id in jobs.items():
            if worker_id in self.tables.actors.bound:
                continue
            task, lease = self.tables.running_tasks.get(worker_id), leases.get(worker_id)
            name = task.name if task else lease.function if lease else None
            reason = f"task {printable(name, 60)} runs here" if name else "a task runs here"
            keeper = Keeper("task", reason, name, worker_id, job_id)
            yield replace(keeper, job_id=task.job_id, since=task.since) if task else keeper

    def _objects(self, node_id: str, reading: Reading) -> Iterator[Keeper]:
        owners = self.object_owners.get(node_id, {})
        for row, size in sorted(owners.items(), key=lambda each: -each[1]):
            actor = self.tables.actors.bound.get(row.id)
            name = (actor.name or actor.class_name) if actor else None
            owner = "a driver" if row.is_driver else f"worker {short(row.id)}"
            owner = f"actor {printable(name, 60)}" if name else owner
            reason = f"{owner} owns {_mib(size)} of objects that are stored here"
            yield Keeper("object", reason, name, actor.id if actor else row.id, row.job_id)
        if not owners:
            size = reading.dump.primary_object_bytes
            objects = f"{_mib(size)} of objects" if size else "objects"
            yield Keeper("object", f"{objects} are stored here, and their owner was not found")

    def _with_user(self, keeper: Keeper) -> Keeper:
        job = self.tables.jobs.get(keeper.job_id or "")
        if keeper.submission_id:
            jobs = self.tables.jobs.values()
            job = next((x for x in jobs if x.submission_id == keeper.submission_id), None)
        if job is None:
            return keeper
        return replace(keeper, job_id=job.id, submission_id=job.submission_id, user=job.user)


def has_primary_objects(reading: Reading, activity: NodeActivity | None) -> bool:
    """Whether objects keep a node. Ray's activity also lists copies of them, which keep nothing."""
    if activity is None:
        return reading.dump.primary_object_bytes > 0
    is_the_only_reason = len(activity.reasons) == 1
    return activity.stores_objects and (is_the_only_reason or reading.dump.primary_object_bytes > 0)


def _actor(actor: Actor, manager: Manager | None) -> Keeper:
    name = actor.name or actor.class_name
    keeper = Keeper("actor", "", name, actor.id, actor.job_id, since=actor.started or None)
    if submission_id := submission_run_by(actor):
        # A supervisor's own job id is that of the dashboard agent that started it.
        reason = "the entrypoint of a submitted job runs here"
        return replace(keeper, reason=reason, job_id=None, submission_id=submission_id)
    what = f"{'detached ' * actor.detached}actor {printable(name, 60)}"
    if actor.deployment:
        what = f"a replica of the Serve deployment {printable(actor.deployment, 60)}"
    elif manager:
        what = f"Ray {manager.title()}'s own actor {printable(name, 60)}"
    return replace(keeper, reason=f"{what} runs here")


def _bundle(group: PlacementGroup, node_id: str) -> Keeper:
    name = group.name or short(group.id)
    here = (bundle.resources for bundle in group.bundles if bundle.node_id == node_id)
    reason = f"placement group {printable(name, 60)} reserves {describe(added(here))} here"
    return Keeper("bundle", reason, name, group.id, group.job_id, since=group.created or None)


def _oldest(keepers: Sequence[Keeper]) -> list[Keeper]:
    kept = sorted(keepers, key=lambda each: each.since or 0)[:_MOST_OF_A_CAUSE]
    if rest := len(keepers) - len(kept):
        kept.append(Keeper(kept[0].cause, f"and {rest} more like the one above"))
    return kept


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f} MiB"
