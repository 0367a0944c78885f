"""Converts the protobuf rows of the GCS's tables to the plain values of `model`.

Every field is read by name, because field numbers change between Ray releases.
"""

import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from lease_reaper.model.facts import (
    Actor,
    ActorState,
    Bundle,
    Node,
    PlacementGroup,
    Task,
    WorkerRow,
    actor_in,
)
from lease_reaper.model.labels import LabelRule, Selector, Selectors, any_of, parse_selector
from lease_reaper.model.resources import ACCELERATORS, Name, Resources
from lease_reaper.raycluster.death_cause import reaper_named_in
from lease_reaper.raycluster.rpc import id_of, name_of

_STATES = {state.value: state for state in ActorState}


def node(row: Any, *, draining: bool = False) -> Node:
    return Node(
        id=row.node_id.hex(),
        address=row.node_manager_address,
        raylet_port=row.node_manager_port,
        agent_port=getattr(row, "dashboard_agent_listen_port", 0),
        resources=dict(row.resources_total),
        started=row.start_time_ms / 1000,
        is_head=row.is_head_node,
        draining=draining,
        # KubeRay sets each node's instance id to the name of its pod.
        pod=row.instance_id or None,
        labels={sys.intern(key): sys.intern(value) for key, value in row.labels.items()},
        worker_group=row.node_type_name or None,
    )


def actor(row: Any, *, whole: bool = False) -> Actor:
    """Convert a row of the actor table.

    A cluster can have tens of thousands of actors. So unless `whole` is set, the fields that no
    check needs are left out.
    """
    address, state = row.address, _STATES[name_of(row, "state")]
    worker_id = id_of(address.worker_id)
    known = row.actor_id.hex(), state, worker_id, _node_id(address), row.name
    if worker_id and not (whole or row.is_detached):
        return Actor(*known)
    mapping = [x for x in row.resource_mapping if _is_a_device(x.name)] if whole else ()
    return Actor(
        *known,
        resources=_interned_resources(row.required_resources) if whole or not worker_id else {},
        class_name=sys.intern(row.class_name),
        namespace=sys.intern(row.ray_namespace),
        detached=row.is_detached,
        pid=row.pid,
        started=row.start_time / 1000,
        devices={
            Name.parse(x.name).plain: sorted(y.index for y in x.resource_ids) for x in mapping
        },
        restarts=row.num_restarts,
        creator=id_of(row.owner_address.worker_id),
        module=sys.intern(row.function_descriptor.python_function_descriptor.module_name),
        max_restarts=row.max_restarts,
        group_id=id_of(row.placement_group_id),
        selectors=() if worker_id else _selectors(row),
    )


def _selectors(row: Any) -> Selectors:
    """Return a row's label selector and its fallbacks. Ray has selectors from 2.49."""
    if not (rules := getattr(row, "label_selector", None)):
        return ()
    fallbacks = row.fallback_strategy.options if hasattr(row, "fallback_strategy") else ()
    return any_of(parse_selector(rules), *(selector(x.label_selector) for x in fallbacks))


def selector(message: Any) -> Selector:
    """Convert a `LabelSelector` message."""
    rules = (
        LabelRule(x.label_key, tuple(sorted(x.label_values)), "NOT_IN" in name_of(x, "operator"))
        for x in message.label_constraints
    )
    return tuple(sorted(rules))


def devices(used: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return the device indexes of each type of accelerator in a worker's `used_resources`."""
    slots = ((key, used[key].resource_slots) for key in used if _is_a_device(key))
    return {Name.parse(key).plain: sorted(x.slot for x in each) for key, each in slots}


def _is_a_device(key: str) -> bool:
    """Return whether a resource is an accelerator. Other resources have no per-device slots."""
    return Name.parse(key).plain in ACCELERATORS


def worker(row: Any) -> WorkerRow:
    address = row.worker_address
    return WorkerRow(
        id=address.worker_id.hex(),
        dead=not row.is_alive,
        node_id=_node_id(address),
        port=address.port,
        reaped_by=reaper_named_in(row.exit_detail),
        job_id=id_of(getattr(row, "job_id", b"")),
        is_driver=name_of(row, "worker_type") == "DRIVER",
        ended=row.end_time_ms / 1000,
        started=row.start_time_ms / 1000,
    )


def owners(table: Iterable[Any]) -> list[WorkerRow]:
    """Convert the rows of the processes that can own a task, which are workers and drivers.

    Ray's I/O workers, which spill and restore objects, never own a task.
    """
    return [worker(row) for row in table if name_of(row, "worker_type") in ("WORKER", "DRIVER")]


def group(row: Any) -> PlacementGroup:
    bundles = [
        Bundle(x.bundle_id.bundle_index, id_of(x.node_id), dict(x.unit_resources), _selectors(x))
        for x in row.bundles
    ]
    return PlacementGroup(
        row.placement_group_id.hex(),
        row.name,
        row.stats.creation_request_received_ns / 1e9,
        bundles,
        name_of(row, "state"),
        detached=row.is_detached,
        strategy=name_of(row, "strategy"),
        same_label=next(iter(getattr(row, "topology_strategy", ())), None),
        creator=actor_in(row.creator_actor_id.hex()),
    )


def task(
    info: Any, since: float | None = None, worker_id: str | None = None, node_id: str | None = None
) -> Task:
    """Convert a task from its owner's list of tasks, or from the GCS's task events."""
    task_id, is_constructor = info.task_id.hex(), name_of(info, "type") == "ACTOR_CREATION_TASK"
    return Task(
        task_id,
        sys.intern(info.name or info.func_or_class_name),
        _interned_resources(info.required_resources),
        since,
        worker_id,
        job_id=id_of(info.job_id),
        # The id of an actor's creation task ends with the id of the actor.
        actor_id=task_id[-32:] if is_constructor else None,
        selectors=_selectors(info),
        parent_id=sys.intern(info.parent_task_id.hex()) or None,
        node_id=node_id,
    )


def task_event(row: Any) -> Task:
    updates = row.state_updates
    # The events were filtered by state, so the latest change is the change into that state.
    since = max(updates.state_ts_ns.values(), default=0) / 1e9
    return task(row.task_info, since or None, id_of(updates.worker_id), id_of(updates.node_id))


def _interned_resources(resources: Mapping[str, float]) -> Resources:
    """Return a dict of the resources that is shared by all the rows with equal amounts.

    Tens of thousands of rows ask for the same few amounts, so this saves memory.
    """
    return _resources_from(tuple(sorted(resources.items())))


@lru_cache(maxsize=256)
def _resources_from(amounts: tuple[tuple[str, float], ...]) -> Resources:
    return dict(amounts)


def _node_id(address: Any) -> str | None:
    found = id_of(address.node_id if hasattr(address, "node_id") else address.raylet_id)
    return found and sys.intern(found)
