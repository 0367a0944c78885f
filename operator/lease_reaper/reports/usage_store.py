"""Writes GpuUsage records to the API server, and deletes those that have expired."""

from collections.abc import Sequence
from datetime import timedelta

from lease_reaper.kube.api import GPU_USAGES, Api, ApiError
from lease_reaper.reports.gpu_usage import GpuUsage, day_of
from lease_reaper.reports.usage_ledger import Stretch, add_to_day
from lease_reaper.runtime import clock


async def store_usage(api: Api, namespace: str, stretches: Sequence[Stretch]) -> None:
    """Add counted time to a namespace's records. After an ApiError it is safe to call again."""
    for day in sorted({day_of(x) for each in stretches for x in (each.start, each.end - 1)}):
        stored = await api.get(GPU_USAGES, namespace, day.isoformat())
        empty = {"apiVersion": GPU_USAGES.api_version, "kind": "GpuUsage"}
        metadata = {"namespace": namespace, "name": day.isoformat()}
        record = GpuUsage.read(stored or {**empty, "metadata": metadata})
        status = record.status
        if add_to_day(status, day, stretches):
            record.status = status
            # The resourceVersion makes this fail if anyone has written since the read.
            await (api.replace if stored else api.create)(GPU_USAGES, record.to_json())


async def expire_usage(api: Api, namespaces: Sequence[str | None], days: int) -> set[str]:
    """Delete the records older than `days`. Returns the namespaces that still have GPU-seconds."""
    oldest, in_use = day_of(clock.wall_time()) - timedelta(days=days), set()
    for namespace in namespaces:
        async for body in api.list(GPU_USAGES, namespace):
            record = GpuUsage.read(body)
            if record.day and record.day < oldest:
                try:
                    await api.delete(GPU_USAGES, body)
                except ApiError as error:
                    if error.status not in (404, 409):
                        raise
            elif record.day and record.status.rows:
                in_use.add(record.place[0])
    return in_use
