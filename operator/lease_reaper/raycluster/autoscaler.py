"""Reads the autoscaler's state. v1 reports to the GCS's key-value store, and v2 to a service."""

from typing import Any

from lease_reaper.model.autoscaler import Autoscaler
from lease_reaper.model.resources import shape
from lease_reaper.raycluster.gcs import TABLE_TIMEOUT_FACTOR, GcsClient

_STATUS = "autoscaler.AutoscalerStateService/GetClusterStatus"


async def read_autoscaler(gcs: GcsClient) -> Autoscaler:
    """Return whether the autoscaler is adding nodes, and which requests it calls infeasible."""
    match await gcs.json_value("", "__autoscaling_status"):
        case {"autoscaler_report": {"pending_nodes": nodes, "pending_launches": launches}}:
            if nodes or launches:
                return Autoscaler(is_adding_nodes=True)
    if not await gcs.offers(_STATUS):
        return Autoscaler()
    return await gcs.call(_STATUS, _from_status, TABLE_TIMEOUT_FACTOR)


def _from_status(reply: Any) -> Autoscaler:
    state = reply.autoscaling_state
    gangs = (x for each in state.infeasible_gang_resource_requests for x in each.requests)
    requests = [*state.infeasible_resource_requests, *gangs]
    is_adding_nodes = bool(state.pending_instance_requests or state.pending_instances)
    return Autoscaler(is_adding_nodes, frozenset(shape(x.resources_bundle) for x in requests))
