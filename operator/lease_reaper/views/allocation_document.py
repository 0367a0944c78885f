"""Builds the JSON of `lease-reaper gpus`. Fields may be added, but never changed."""

from dataclasses import asdict

from lease_reaper.account.holders import Allocation, Holder, Keeper, NodeAllocation
from lease_reaper.model.resources import number
from lease_reaper.model.use import Use
from lease_reaper.model.waiting import Type
from lease_reaper.views.documents import (
    SCHEMA,
    Document,
    error_document,
    timestamp,
    waiting_document,
)


def allocation_document(allocation: Allocation) -> Document:
    return {
        "schema": SCHEMA,
        "complete": allocation.complete,
        "error": error_document(next(iter(allocation.errors), None)),
        "resource": allocation.resource,
        "nodes": [node_document(each) for each in allocation.nodes],
        "waiting": [waiting_document(each) for each in allocation.waiting],
        "waiting_count": len(allocation.waiting) + allocation.waiting_not_listed,
        "notices": list(allocation.notices),
        "reported_at": timestamp(allocation.reported_at) if allocation.reported_at else None,
    }


def node_document(each: NodeAllocation) -> Document:
    return {
        "node_id": each.node.id,
        "node_address": each.node.address,
        "pod": each.node.pod,
        "worker_group": each.node.worker_group,
        "gpu_model": each.node.gpu_model,
        "total": number(each.total),
        "free": each.free,
        "unaccounted": each.unaccounted,
        "holders": [holder_document(holder) for holder in each.holders],
        "busy_without_a_holder": list(each.busy_without_a_holder),
        "kept_by": [_keeper(keeper) for keeper in each.kept_by],
        "error": error_document(each.error),
    }


def _keeper(keeper: Keeper) -> Document:
    return {**asdict(keeper), "since": timestamp(keeper.since) if keeper.since else None}


def holder_document(holder: Holder) -> Document:
    document: Document = {
        "type": holder.type.value,
        "name": holder.name,
        "id": holder.id,
        "amount": number(holder.amount),
        "devices": list(holder.devices),
        "pid": holder.pid,
        "job_id": holder.job_id,
        "job_finished": holder.job_finished,
        "job_status": holder.job_status,
        "managed_by": holder.managed_by and holder.managed_by.value,
        "submission_id": holder.submission_id,
        "user": holder.user,
        "detached": holder.detached,
        "since": timestamp(holder.since) if holder.since else None,
        "deployment": holder.deployment,
        "application": holder.application,
        "use": _use(holder.use),
        "starting": holder.starting,
        "kind": holder.kind,
    }
    if holder.inside or holder.type is Type.PLACEMENT_GROUP:
        document["inside"] = [holder_document(each) for each in holder.inside]
    return document


def _use(use: Use) -> Document:
    return {
        "state": use.state.value,
        "utilization": use.utilization,
        "memory_mib": use.memory_mib,
        "idle_seconds": use.idle_seconds,
        "reason": use.reason,
    }
