"""Builds the JSON of `lease-reaper gpus`. Fields may be added, but never changed."""

from lease_reaper.account.holders import Allocation, Holder, NodeAllocation
from lease_reaper.model.resources import number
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
        "nodes": [_node(each) for each in allocation.nodes],
        "waiting": [waiting_document(each) for each in allocation.waiting],
    }


def _node(each: NodeAllocation) -> Document:
    return {
        "node_id": each.node.id,
        "node_address": each.node.address,
        "pod": each.node.pod,
        "total": number(each.total),
        "free": each.free,
        "unaccounted": each.unaccounted,
        "holders": [_holder(holder) for holder in each.holders],
        "error": error_document(each.error),
    }


def _holder(holder: Holder) -> Document:
    document: Document = {
        "type": holder.type.value,
        "name": holder.name,
        "id": holder.id,
        "amount": number(holder.amount),
        "devices": list(holder.devices),
        "pid": holder.pid,
        "job_id": holder.job_id,
        "job_finished": holder.job_finished,
        "detached": holder.detached,
        "since": timestamp(holder.since) if holder.since else None,
        "deployment": holder.deployment,
        "starting": holder.starting,
        "kind": holder.kind,
    }
    if holder.inside or holder.type is Type.PLACEMENT_GROUP:
        document["inside"] = [_holder(each) for each in holder.inside]
    return document
