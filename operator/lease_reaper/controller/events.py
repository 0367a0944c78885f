"""Posts Kubernetes Events on RayClusters and their owners.

Events are posted in the background, so that they never delay a reap. Repeats that are still in the
queue become one Event with a count, as in client-go. The queue therefore stays small, and nothing
is dropped to make room. An Event that cannot be posted is logged.
"""

import asyncio
import logging
import secrets
import socket
from dataclasses import dataclass

from lease_reaper.kube.api import EVENTS, Api, ApiError, Body
from lease_reaper.kube.objects import Cluster, Reference
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.text import printable
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner import events
from lease_reaper.views.documents import timestamp
from lease_reaper.views.log import is_warning
from lease_reaper.views.sentences import explanation, sentence

log = logging.getLogger(__name__)

_COMPONENT = "ray-lease-reaper"
# The label that marks the result of a manual reap, and the annotation that has it as JSON.
MANUAL_REAP = "leasereaper.dev/manual-reap"
# Once this many Events are queued, new ones with the same object and reason are merged, even if
# their messages differ.
_MERGE_BACKLOG = 100
# These attempts take about two minutes. The log and the report have the same information.
_MAX_ATTEMPTS = 12
_REASON_BY_OUTCOME = {
    Outcome.WOULD_REAP: "LeakFound",
    Outcome.REAPED: "LeakReaped",
    Outcome.HELD: "ReapHeld",
    Outcome.FAILED: "ReapFailed",
}
_REASON_BY_TYPE = {
    events.KillRefused: "ReapRefused",
    events.KillUnverified: "ReapUnverified",
    events.GcsRestarted: "GcsRestarted",
    events.BreakerOpened: "BreakerOpened",
}


@dataclass
class _QueuedEvent:
    namespace: str
    about: Reference
    reason: str
    message: str
    warning: bool
    first: float
    last: float
    count: int = 1
    manual_reap: str | None = None


class EventRecorder:
    """The process's queue of Events. `record` and `post` add to it, and `run` sends them."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: dict[tuple[str, str, str | None], _QueuedEvent] = {}
        # The Event that is being sent. It has left the queue, so nothing more is merged into it.
        self._sending: Body | None = None
        self._queued = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()

    def record(self, cluster: Cluster, event: events.Event) -> None:
        """Queue the Kubernetes Event for a scanner's event, if it has one."""
        reason = _REASON_BY_TYPE.get(type(event))
        match event:
            case events.FindingChanged(finding, previous) if finding.hold is Hold.UNCONFIRMED:
                # The read failure that interrupted the proof gets its own Event, if it lasts.
                reason = None if previous and previous.is_leaking else "LeakFound"
            case events.FindingChanged(finding):
                reason = finding.kind.event_reason or _REASON_BY_OUTCOME.get(finding.outcome)
            case events.KillSent(finding) if finding.outcome is Outcome.SUSPECT:
                # Under `enforce`, a suspect is proven and killed in one step, so announce it here.
                self.post(cluster, "LeakFound", f"{sentence(event)} {explanation(finding)}")
            case events.FindingCleared(finding) if finding.was_wrongly_proven:
                reason = "WouldBeReapWasHealthy"
            case events.FindingUnwatched(finding, False) if finding.outcome.is_leaking:
                reason = "NoLongerWatched"
        if reason:
            self.post(cluster, reason, sentence(event), warning=is_warning(event))

    def post(
        self,
        cluster: Cluster,
        reason: str,
        message: str,
        *,
        warning: bool = True,
        manual_reap: str | None = None,
    ) -> None:
        """Queue an Event on a cluster, and a copy on its owner, which is the name people know."""
        itself = Reference("RayCluster", cluster.name, cluster.uid)
        self._queue(cluster.namespace, itself, reason, message, warning, manual_reap)
        if cluster.owner:
            copy = f"RayCluster {cluster.name}: {message}"
            self._queue(cluster.namespace, cluster.owner, reason, copy, warning)

    async def post_now(self, cluster: Cluster, reason: str, message: str) -> None:
        """Post one Event ahead of the queue, and raise ApiError if that fails."""
        itself, now = Reference("RayCluster", cluster.name, cluster.uid), clock.wall_time()
        event = _QueuedEvent(cluster.namespace, itself, reason, message, False, now, now)
        await self._api.create(EVENTS, _body(event))

    def _queue(
        self,
        namespace: str,
        about: Reference,
        reason: str,
        message: str,
        warning: bool,
        manual_reap: str | None = None,
    ) -> None:
        now = clock.wall_time()
        key: tuple[str, str, str | None] = about.uid, reason, message
        if manual_reap:
            # The operator counts each manual reap's Event, so these must never be merged.
            key = about.uid, reason, manual_reap
        elif key not in self._waiting and len(self._waiting) >= _MERGE_BACKLOG:
            key = about.uid, reason, None
        if waiting := self._waiting.get(key):
            waiting.count, waiting.last = waiting.count + 1, now
            waiting.message = message if key[2] else f"(combined from similar events): {message}"
        else:
            self._waiting[key] = _QueuedEvent(
                namespace, about, reason, message, warning, now, now, 1, manual_reap
            )
        self._idle.clear()
        self._queued.set()

    async def run(self) -> None:
        while True:
            if not (self._sending or self._waiting):
                self._queued.clear()
                self._idle.set()
                await self._queued.wait()
            self._sending = self._sending or _body(self._waiting.pop(next(iter(self._waiting))))
            await self._send(self._sending)
            self._sending = None

    async def flush(self, seconds: float) -> None:
        """Before the process exits, wait for the queue to empty, and log the Events that remain."""
        if not await clock.wait(self._idle, seconds):
            for body in filter(None, [self._sending, *map(_body, self._waiting.values())]):
                _log_drop(body, "The reaper is stopping.")

    async def _send(self, body: Body) -> None:
        backoff = tasks.Backoff(1, 15)
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                await self._api.create(EVENTS, body)
                return
            except ApiError as error:
                # The Event exists already: an earlier attempt succeeded, but its reply was lost.
                if error.status == 409:
                    return
                if attempt == _MAX_ATTEMPTS or (error.status or 500) < 429:
                    _log_drop(body, str(error))
                    return
            await asyncio.sleep(backoff.next())


def _log_drop(body: Body, why: str) -> None:
    cluster = "{namespace}/{name}".format_map(body["involvedObject"])
    said = body["reason"], cluster, why, body["message"]
    log.warning("The Event %s of %s was dropped. %s It said: %s", *said)


def _body(event: _QueuedEvent) -> Body:
    about = event.about
    # The client picks the name, so that a retry after a lost reply creates no second Event.
    name = f"{about.name[:200]}-{secrets.token_hex(8)}"
    metadata: Body = {"namespace": event.namespace, "name": name}
    if event.manual_reap:
        metadata["labels"] = {MANUAL_REAP: "true"}
        metadata["annotations"] = {MANUAL_REAP: event.manual_reap}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": metadata,
        "involvedObject": {
            "apiVersion": "ray.io/v1",
            "kind": about.kind,
            "namespace": event.namespace,
            "name": about.name,
            "uid": about.uid,
        },
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": printable(event.message, limit=1000),
        "source": {"component": _COMPONENT},
        "reportingComponent": _COMPONENT,
        "reportingInstance": socket.gethostname(),
        "firstTimestamp": timestamp(event.first),
        "lastTimestamp": timestamp(event.last),
        "count": event.count,
    }
