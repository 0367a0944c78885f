"""Makes a node's entry in `gpus`: its account of one resource now, with a name for each holder.

A dump can be ten seconds old, which is too old for a person who has just started an actor. So the
claims come from the GCS's tables and the workers' answers where those were read. The dump then adds
only what nobody else says: the leases of workers that are doing nothing, and the starting work.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lease_reaper.account.balance import grants_beyond, wanted_by_live_work
from lease_reaper.account.holders import Holder, NodeAllocation
from lease_reaper.account.node import Claims, Share, draw_up
from lease_reaper.account.snapshot import KnownLeak
from lease_reaper.account.unlisted_workers import lease_of
from lease_reaper.model.dump import UNLISTED_ACTOR, Dump, Grant, Lease, Listing
from lease_reaper.model.facts import (
    Actor,
    LiveActors,
    Load,
    Node,
    NodeStats,
    PlacementGroup,
    Task,
    WorkerStats,
)
from lease_reaper.model.jobs import Job, Submission, submission_run_by
from lease_reaper.model.rays_own import RaysOwn
from lease_reaper.model.resources import number
from lease_reaper.model.text import short
from lease_reaper.model.waiting import Type

# Ray counts resources in ten-thousandths, so less than this is a rounding error.
_ROUNDING_ERROR = 0.00005


@dataclass(frozen=True)
class Tables:
    """What the GCS says."""

    actors: LiveActors
    # The actors that have a worker, by the id of their node.
    actors_by_node: Mapping[str, Sequence[Actor]]
    # None if the table could not be read.
    groups: Mapping[str, PlacementGroup] | None = None
    jobs: Mapping[str, Job] = field(default_factory=dict)
    # By the id of the worker.
    running_tasks: Mapping[str, Task] = field(default_factory=dict)
    # By submission id: the submitted jobs whose supervisors hold the resource.
    submissions: Mapping[str, Submission] = field(default_factory=dict)

    @cached_property
    def rays_own(self) -> RaysOwn:
        return RaysOwn(self.actors.bound.values(), (self.groups or {}).values())


@dataclass(frozen=True)
class Reading:
    """What one node says. If it has `answers`, its `load` is as new as they are."""

    dump: Dump
    load: Load
    answers: NodeStats | None = None
    leaks: Mapping[str, KnownLeak] = field(default_factory=dict)
    # False while a question about its workers could keep a frozen one from being reaped.
    may_ask_raylet: bool = True

    def worker(self, worker_id: str) -> WorkerStats | None:
        return self.answers.workers.get(worker_id) if self.answers else None


def allocation_of(node: Node, resource: str, reading: Reading, tables: Tables) -> NodeAllocation:
    load, claims = reading.load, _claims(node, reading, tables)
    every_share = draw_up(load.total, load.available, claims)
    shares = [x for x in every_share if resource in x.resources]
    # A group whose work holds only other resources is not empty. That work shows with 0.
    empty = {x.source for x in shares if isinstance(x.source, str)} - {x.inside for x in shares}
    others = (x for x in every_share if x.inside in empty and x.type is not Type.LEAK)
    shares += [replace(x, resources={resource: 0}) for x in others]
    by_group: dict[str | None, list[Holder]] = defaultdict(list)
    # The work inside a placement group is named before the group, and the groups are listed last.
    for share in sorted(shares, key=lambda each: isinstance(each.source, str)):
        if share.type is not Type.UNACCOUNTED:
            holder = _holder(share, resource, reading, tables)
            inside = by_group[share.source] if isinstance(share.source, str) else ()
            by_group[share.inside].append(replace(holder, inside=inside) if inside else holder)

    total = load.total.get(resource, 0)
    unaccounted = sum(x.resources[resource] for x in shares if x.type is Type.UNACCOUNTED)
    # A holder may have ended between two reads. Deriving `free` keeps the sum right even then.
    free = number(total - unaccounted - sum(each.amount for each in by_group[None]))
    devices = reading.dump.devices.get(resource, ())
    holders, unclaimed = _place_on_devices(by_group[None], devices, unaccounted)
    return NodeAllocation(node, total, free, number(unaccounted), holders, len(devices), unclaimed)


def _claims(node: Node, reading: Reading, tables: Tables) -> Claims:
    dump, answers, bound = reading.dump, reading.answers, tables.actors.bound
    actors = [
        Lease("PYTHON", UNLISTED_ACTOR, x.pid, x.worker_id, x.resources, Listing.AT_WORK)
        for x in tables.actors_by_node.get(node.id, ())
    ]
    listed = {x.subject: x for x in dump.leases if x.subject not in bound}
    possible = []
    for worker in answers.workers.values() if answers else ():
        if worker.is_at_work and worker.id not in bound:
            suffix = f"_group_{worker.group_id}" if worker.group_id else ""
            resources = {name + suffix: amount for name, amount in worker.resources.items()}
            lease = listed.pop(worker.id, None) or lease_of(worker)
            possible.append(replace(lease, resources=resources))
    if answers and not answers.silent:
        # The other workers have exited since the dump.
        listed = {key: lease for key, lease in listed.items() if key in answers.workers}
    possible += listed.values()

    tasks = ((False, x.resources) for x in dump.leases if not x.class_name)
    waiting_actors = [each.resources for each in tables.actors.waiting.get(node.id, ())]
    grants = wanted_by_live_work(grants_beyond(dump.grants or (), tasks), waiting_actors)
    return Claims(actors, possible, reading.leaks, grants=grants[: dump.starting])


def _holder(share: Share, resource: str, reading: Reading, tables: Tables) -> Holder:
    holder = Holder(share.type, "unlisted worker", share.resources[resource], kind=share.kind)
    match share.source:
        case Lease() as lease if actor := tables.actors.bound.get(lease.subject):
            holder = replace(
                holder,
                name=actor.name or actor.class_name,
                devices=actor.devices.get(resource, ()),
                id=actor.id,
                pid=actor.pid or None,
                job_id=actor.job_id,
                detached=actor.detached,
                since=actor.started or None,
                deployment=actor.deployment,
                application=actor.application,
                managed_by=tables.rays_own.manager_of_actor(actor),
            )
            if submission_id := submission_run_by(actor):
                return _as_its_job(holder, submission_id, tables)
        case Lease() as lease:
            is_listed = lease.listing is Listing.LISTED
            name = (lease.class_name or lease.function) if is_listed else f"pid {lease.pid}"
            holder = replace(holder, name=name, id=lease.worker_id, pid=lease.pid)
            if (worker := reading.worker(lease.subject)) and worker.is_at_work:
                holder = replace(holder, devices=worker.devices.get(resource, ()))
                holder = replace(holder, job_id=worker.job_id)
                if not worker.actor_id and (task := tables.running_tasks.get(worker.id)):
                    holder = replace(holder, name=task.name, since=task.since)
        case Grant() as grant:
            holder = replace(holder, name=grant.function.removesuffix(".__init__"), starting=True)
        case str(group_id):
            devices = reading.dump.devices.get(f"{resource}_group_{group_id}", ())
            reserved = [index for index, (amount, _) in enumerate(devices) if amount]
            holder = replace(holder, name=short(group_id), id=group_id, devices=reserved)
            holder = replace(holder, managed_by=tables.rays_own.manager_of_group(group_id))
            if group := (tables.groups or {}).get(group_id):
                holder = replace(holder, name=group.name or holder.name, job_id=group.job_id)
                holder = replace(holder, detached=group.detached, since=group.created or None)
    if job := tables.jobs.get(holder.job_id or ""):
        return replace(
            holder, job_finished=job.finished, submission_id=job.submission_id, user=job.user
        )
    return holder


def _as_its_job(supervisor: Holder, submission_id: str, tables: Tables) -> Holder:
    """Show a supervisor as the job that it runs, and not as part of the job that started it."""
    job_id = next((x.id for x in tables.jobs.values() if x.submission_id == submission_id), None)
    holder = replace(supervisor, name=submission_id, submission_id=submission_id, job_id=job_id)
    if job := tables.submissions.get(submission_id):
        return replace(holder, job_status=job.status, job_finished=job.finished, user=job.user)
    return holder


def _place_on_devices(
    holders: list[Holder], devices: Sequence[tuple[float, float]], unaccounted: float
) -> tuple[list[Holder], dict[int, float]]:
    """A worker that runs nothing does not say which devices it has. It has those that are left."""
    unplaced = [each for each in holders if not each.devices]
    if not (unplaced or unaccounted):
        return holders, {}
    used = {index: total - free for index, (total, free) in enumerate(devices)}
    for holder in holders:
        for index in holder.devices:
            used[index] = used.get(index, 0) - holder.amount / len(holder.devices)
    unclaimed = {index: amount for index, amount in used.items() if amount > _ROUNDING_ERROR}
    if len(unplaced) == 1 and abs(sum(unclaimed.values()) - unplaced[0].amount) < _ROUNDING_ERROR:
        return [x if x.devices else replace(x, devices=list(unclaimed)) for x in holders], {}
    return holders, unclaimed
