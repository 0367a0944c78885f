"""Posts Events on RayClusters. They are a courtesy: none is worth delaying a reap for."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time

from lease_reaper.core.findings import Outcome
from lease_reaper.core.text import printable
from lease_reaper.engine import events
from lease_reaper.kube.api import EVENTS, Api, ApiError, Body
from lease_reaper.kube.objects import Cluster
from lease_reaper.reporting.documents import timestamp
from lease_reaper.reporting.log import is_warning
from lease_reaper.reporting.sentences import sentence

log = logging.getLogger(__name__)

_COMPONENT = "ray-lease-reaper"
_BACKLOG = 1000
_BY_OUTCOME = {
    Outcome.WOULD_REAP: "LeakFound",
    Outcome.REAPED: "LeakReaped",
    Outcome.HELD: "ReapHeld",
    Outcome.FAILED: "ReapFailed",
    Outcome.ADVICE: "GpuIdle",
}
_BY_TYPE = {
    events.KillUnverified: "ReapUnverified",
    events.GcsRestarted: "GcsRestarted",
    events.BreakerOpened: "BreakerOpened",
    events.NotInspected: "NotInspected",
}


class Herald:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._queue: asyncio.Queue[Body] = asyncio.Queue(_BACKLOG)

    def tell(self, cluster: Cluster, event: events.Event) -> None:
        reason = _BY_TYPE.get(type(event))
        if isinstance(event, events.FindingChanged):
            reason = _BY_OUTCOME.get(event.finding.outcome)
        elif isinstance(event, events.KillSent) and event.finding.outcome is Outcome.SUSPECT:
            # Under enforce, a leak is proven and killed in one step.
            self.post(cluster, "LeakFound", f"{sentence(event)} {event.finding.claim.reason}")
        if reason:
            self.post(cluster, reason, sentence(event), warning=is_warning(event))

    def post(self, cluster: Cluster, reason: str, message: str, *, warning: bool = True) -> None:
        now = timestamp(time.time())
        # Named here, so that a retry after a lost reply makes no second Event.
        name = f"{cluster.name[:200]}-{secrets.token_hex(8)}"
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": cluster.namespace, "name": name},
            "involvedObject": {
                "apiVersion": "ray.io/v1",
                "kind": "RayCluster",
                "namespace": cluster.namespace,
                "name": cluster.name,
                "uid": cluster.uid,
            },
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": printable(message, limit=1000),
            "source": {"component": _COMPONENT},
            "reportingComponent": _COMPONENT,
            "reportingInstance": socket.gethostname(),
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with contextlib.suppress(asyncio.QueueFull):
            self._queue.put_nowait(body)

    async def run(self) -> None:
        while True:
            body = await self._queue.get()
            for pause in (1, 5, 25, None):
                try:
                    await self._api.create(EVENTS, body)
                    break
                except ApiError as error:
                    if error.status == 409:
                        break
                    if pause is None or (error.status or 500) < 429:
                        log.warning("The Event %s was dropped. %s", body["reason"], error)
                        break
                    await asyncio.sleep(pause)
            self._queue.task_done()

    async def flush(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._queue.join(), seconds)
