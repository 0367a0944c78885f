"""Publishes the notices of workers' deaths again, for a raylet that missed them.

These are the notices that the GCS itself sends, and none of its tables is written. Each raylet then
ends the leases that those dead workers owned. The raylet knows each lease's real owner, so a true
notice cannot end a lease whose owner is alive.
"""

import asyncio
import contextlib
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.account.unexplained import unlisted_task_grants
from lease_reaper.model.outcomes import Hold
from lease_reaper.model.text import counted
from lease_reaper.reads.ports import RayControl, Rpc
from lease_reaper.remedies.kill_worker import result_of_ending
from lease_reaper.remedies.remedy import Done, Remedy, Result, Spared, StillThere, call_once

# The names that the call has had, the newest first.
PUBLISH_CALLS = ("ControlPlanePubSubGcsService/GcsPublish", "InternalPubSubGcsService/GcsPublish")
# A raylet answers `NotifyGCSRestart` before it has subscribed, and nothing shows when it has.
_SECONDS_TO_SUBSCRIBE = 1


class Servers(NamedTuple):
    """The GCS, and the raylet of the finding's node."""

    gcs: Rpc
    raylet: Rpc


@dataclass(frozen=True)
class PublishDeaths(Remedy[Servers]):
    """Tells every raylet again that these workers are dead.

    No field is compared, so that a death during the grace period does not start that period again.
    """

    worker_ids: tuple[str, ...] = field(default=(), compare=False)
    # The id of the node, if its raylet must subscribe to the GCS again to receive the notices.
    resubscribe: str | None = field(default=None, compare=False)
    # The worker whose lease should end, and its count of tasks. None for the unlisted leases.
    holder_id: str | None = field(default=None, compare=False)
    tasks_run: int | None = field(default=None, compare=False)

    hold_after_failure = Hold.NO_RECORDED_DEATH
    # A lease that survives true notices has a live owner, and nothing was harmed.
    failure_counts_for_breaker = False

    def is_harmless_despite(self, hold: Hold | None) -> bool:
        """A silent worker may be the lease's owner, and alive. Then the raylet keeps the lease."""
        return hold is Hold.OWNER_SILENT and bool(self.worker_ids)

    def prepare(
        self, ray: RayControl, snapshot: NodeSnapshot
    ) -> AbstractAsyncContextManager[Servers]:
        return contextlib.nullcontext(Servers(ray.gcs_rpc, ray.raylet(snapshot.node)))

    async def send(self, connection: Servers, cause: str) -> str | None:
        """The notices are sent even if this raylet cannot subscribe: they may cure other nodes."""
        gcs, raylet = connection
        error = await _resubscribe(raylet) if self.resubscribe else None
        notices = [
            {
                "channel_type": "GCS_WORKER_DELTA_CHANNEL",
                "key_id": worker_id,
                "worker_delta_message": {"worker_id": worker_id},
            }
            for worker_id in map(bytes.fromhex, self.worker_ids)
        ]
        name = await gcs.first_offered(*PUBLISH_CALLS)
        return await call_once(gcs, name, pub_messages=notices) or error

    async def result(self, snapshot: NodeSnapshot) -> Result:
        if self.holder_id is None:
            return StillThere() if await unlisted_task_grants(snapshot) else Done()
        if lease := await snapshot.find_lease(self.holder_id):
            worker = await snapshot.ask_worker_of(lease)
            is_in_use = worker and (worker.actor_id or worker.tasks_run != self.tasks_run)
            return Spared() if is_in_use else StillThere()
        return await result_of_ending(self.holder_id, snapshot)

    def also_does(self, other: Remedy[Any]) -> bool:
        """Notices reach every raylet, so one publication can cure leaks on many nodes."""
        return (
            isinstance(other, PublishDeaths)
            and bool(other.worker_ids)
            and set(other.worker_ids) <= set(self.worker_ids)
            and other.resubscribe in (None, self.resubscribe)
        )

    @property
    def action(self) -> str:
        return f"Publishing {counted(len(self.worker_ids), 'death notice')} again, to end"


async def _resubscribe(raylet: Rpc) -> str | None:
    """Repeat the call with which a new GCS announces itself. An old Ray tries it only once.

    The raylet and its workers then subscribe to the GCS's notices. Subscribing twice is harmless.
    """
    if error := await call_once(raylet, "NodeManagerService/NotifyGCSRestart"):
        return error
    await asyncio.sleep(_SECONDS_TO_SUBSCRIBE)
    return None
