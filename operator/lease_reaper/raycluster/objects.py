"""Asks a worker on which nodes its objects are. Only an object's owner knows that."""

from collections import Counter
from typing import Any

from lease_reaper.model.autoscaler import OwnedObjects
from lease_reaper.raycluster.rpc import id_of
from lease_reaper.raycluster.worker import STATS, WorkerClient

_LOCATIONS = "CoreWorkerService/GetObjectLocationsOwner"
_MOST_OBJECTS = 1000


async def read_owned_objects(worker: WorkerClient) -> OwnedObjects:
    """Return where a worker's first `_MOST_OBJECTS` objects are.

    The answer is empty for an old Ray, which would take one call for each object.
    """
    if "object_ids" not in await worker.request_fields(_LOCATIONS):
        return OwnedObjects()

    def references(reply: Any) -> tuple[str | None, list[bytes]]:
        stats = reply.core_worker_stats
        # Ports are reused, so another worker may answer.
        rows = stats.object_refs if stats.worker_id.hex() == worker.worker_id else ()
        return id_of(stats.job_id), [row.object_id for row in rows if row.object_size > 0]

    def locations(reply: Any) -> OwnedObjects:
        sizes: Counter[str] = Counter()
        for row in reply.object_location_infos:
            sizes.update({node_id.hex(): row.object_size for node_id in row.node_ids})
        return OwnedObjects(job_id, sizes)

    job_id, ids = await worker.call(
        STATS, references, include_memory_info=True, limit=_MOST_OBJECTS
    )
    if not ids:
        return OwnedObjects()
    request = {
        "intended_worker_id": bytes.fromhex(worker.worker_id),
        "object_ids": ids[:_MOST_OBJECTS],
    }
    return await worker.call(_LOCATIONS, locations, **request)
