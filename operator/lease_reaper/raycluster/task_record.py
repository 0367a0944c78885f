"""Reads Ray's task events, to learn when actors and placement groups were last used."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lease_reaper.model.last_use import MOST_RECORDED_TASKS, RecordedTask, TaskRecord
from lease_reaper.raycluster.gcs import GcsClient
from lease_reaper.raycluster.rpc import id_of, name_of

_TASKS = "TaskInfoGcsService/GetTaskEvents"


class _Page(NamedTuple):
    tasks: list[RecordedTask]
    # The earliest end of a task that finished without an error.
    earliest_finish: float
    has_dropped_some: bool


async def read_task_record(gcs: GcsClient, actor_id: str | None) -> TaskRecord:
    """Return the record of one actor's constructor and calls, or else that of the whole cluster."""
    offered = await gcs.request_fields(_TASKS, "filters")
    filters: Mapping[str, object] = {}
    if actor_id:
        actor = {"actor_id": bytes.fromhex(actor_id)}
        is_new = "actor_filters" in offered
        filters = {"actor_filters": [{"predicate": "EQUAL", **actor}]} if is_new else actor
    page = await _read(gcs, filters)
    # An old Ray's filter lets through every task that is of no actor.
    tasks = [task for task in page.tasks if actor_id in (None, task.actor_id)]
    # The GCS lists the finished tasks first, from the latest back, and drops the earliest first.
    # So a list that is cut short still has every task that finished after its earliest one. The
    # failed tasks come last, and have to be asked for.
    if len(tasks) >= MOST_RECORDED_TASKS and not actor_id and "state_filters" in offered:
        failed = {"state_filters": [{"predicate": "EQUAL", "state": "FAILED"}]}
        tasks += (await _read(gcs, failed)).tasks
    tasks.sort(key=lambda task: task.changed, reverse=True)
    return TaskRecord(tasks, page.earliest_finish if page.has_dropped_some else 0)


async def _read(gcs: GcsClient, filters: Mapping[str, object]) -> _Page:
    finishes, dropped = [], 0

    def read(reply: Any) -> list[RecordedTask]:
        nonlocal dropped
        dropped += reply.num_status_task_events_dropped + reply.num_truncated
        tasks = []
        for row in reply.events_by_task:
            info, times = row.task_info, _times(row.state_updates)
            changed = max(times.values(), default=0)
            ids = id_of(info.placement_group_id), id_of(info.actor_id)
            error = name_of(row.state_updates.error_info, "error_type")
            has_ended = "FINISHED" in times or error == "TASK_EXECUTION_EXCEPTION"
            tasks.append(RecordedTask(changed, *ids, has_ended))
            if "FINISHED" in times:
                finishes.append(changed)
        return tasks

    tasks = await gcs.read_table(_TASKS, read, limit=MOST_RECORDED_TASKS, filters=filters)
    latest = max((task.changed for task in tasks), default=0)
    return _Page(tasks, min(finishes, default=latest), dropped > 0)


def _times(updates: Any) -> dict[str, float]:
    """When a task entered each of its states, by the state's name."""
    if hasattr(updates, "state_ts_ns"):
        states = updates.DESCRIPTOR.file.pool.FindEnumTypeByName("ray.rpc.TaskStatus")
        return {states.values_by_number[x].name: ns / 1e9 for x, ns in updates.state_ts_ns.items()}
    # An old Ray has a field for each state, such as `finished_ts`.
    fields = ((field.name, ns) for field, ns in updates.ListFields())
    return {name[:-3].upper(): ns / 1e9 for name, ns in fields if name.endswith("_ts")}
