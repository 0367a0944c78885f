"""Reads the autoscaler's state. v1 reports to the GCS's key-value store, and v2 to a service."""

from collections import Counter
from dataclasses import replace
from typing import Any

from lease_reaper.model.autoscaler import Activity, Autoscaler, NodeActivity
from lease_reaper.model.facts import Shape
from lease_reaper.model.resources import shape
from lease_reaper.raycluster.gcs import TABLE_TIMEOUT_FACTOR, GcsClient
from lease_reaper.raycluster.rpc import name_of

_STATUS = "autoscaler.AutoscalerStateService/GetClusterStatus"


async def read_autoscaler(gcs: GcsClient) -> Autoscaler:
    """Return which nodes the autoscaler is adding, and which requests it calls infeasible."""
    match await gcs.json_value("", "__autoscaling_status"):
        case {"autoscaler_report": {"pending_nodes": list(nodes), "pending_launches": dict(asked)}}:
            # A pending node is an address, a group and a status.
            launching = Counter(str(x[1]) for x in nodes if isinstance(x, list) and len(x) > 1)
            launching.update({name: x for name, x in asked.items() if isinstance(x, int)})
            if nodes or asked:
                return Autoscaler(is_adding_nodes=True, launching=+launching)
    if not await gcs.offers(_STATUS):
        return Autoscaler()
    return await gcs.call(_STATUS, _from_status, TABLE_TIMEOUT_FACTOR)


def _from_status(reply: Any) -> Autoscaler:
    state = reply.autoscaling_state
    gangs = (x for each in state.infeasible_gang_resource_requests for x in each.requests)
    requests = [*state.infeasible_resource_requests, *gangs]
    launching = Counter(each.ray_node_type_name for each in state.pending_instances)
    for each in state.pending_instance_requests:
        launching[each.ray_node_type_name] += each.count
    infeasible = frozenset(shape(x.resources_bundle) for x in requests)
    return Autoscaler(bool(launching), infeasible, launching)


async def read_activity(gcs: GcsClient) -> Activity:
    """Return which nodes Ray counts as idle, and the standing call to `request_resources`."""
    activity = Activity()
    if await gcs.offers(_STATUS):
        activity = await gcs.call(_STATUS, _activity, TABLE_TIMEOUT_FACTOR)
    if activity.requested:
        return activity
    # Under autoscaler v1, the request is a list of bundles in the key-value store.
    stored = await gcs.json_value("", "autoscaler_resource_request")
    bundles = filter(_is_a_bundle, stored if isinstance(stored, list) else ())
    return replace(activity, requested=Counter(filter(None, map(shape, bundles))))


def _is_a_bundle(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(x, int | float) for x in value.values())


def _activity(reply: Any) -> Activity:
    state, nodes = reply.cluster_resource_state, {}
    for row in state.node_states:
        # An idle node lists its copies of other nodes' objects as activity, so the status decides.
        if (status := name_of(row, "status")) == "IDLE":
            nodes[row.node_id.hex()] = NodeActivity(row.idle_duration_ms / 1000)
        elif status != "DEAD":
            nodes[row.node_id.hex()] = NodeActivity(None, tuple(row.node_activity))
    requested: Counter[Shape] = Counter()
    # Autoscaler v2 ignores the whole of a request that it cannot meet.
    if not reply.autoscaling_state.infeasible_cluster_resource_constraints:
        for each in state.cluster_resource_constraints:
            is_old = hasattr(each, "min_bundles")
            for row in each.min_bundles if is_old else each.resource_requests:
                requested[shape(row.request.resources_bundle)] += row.count
    return Activity(nodes, {bundle: count for bundle, count in requested.items() if bundle})
