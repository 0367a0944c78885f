"""Posts Events on RayClusters and their owners, in the background: none may delay a reap.

Repeats that are still waiting become one Event with a count, as client-go has it. So a backlog
stays small, and nothing has to be dropped to make room. One that is given up on is logged.
"""

import asyncio
import logging
import secrets
import socket
from dataclasses import dataclass

from lease_reaper.kube.api import EVENTS, Api, ApiError, Body
from lease_reaper.kube.objects import Cluster, Reference
from lease_reaper.model.findings import Hold, Kind, Outcome
from lease_reaper.model.text import printable
from lease_reaper.reporting.documents import timestamp
from lease_reaper.reporting.log import is_warning
from lease_reaper.reporting.sentences import explanation, sentence
from lease_reaper.runtime import clock, tasks
from lease_reaper.scanner import events

log = logging.getLogger(__name__)

_COMPONENT = "ray-lease-reaper"
# The label of an Event that the operator is to count, and the annotation that has its facts.
MANUAL_REAP = "leasereaper.dev/manual-reap"
# With this many waiting, those of one cluster and reason are merged whatever their messages.
_BACKLOG = 100
# About two minutes. The log and the report have the same news.
_ATTEMPTS = 12
_BY_OUTCOME = {
    Outcome.WOULD_REAP: "LeakFound",
    Outcome.REAPED: "LeakReaped",
    Outcome.HELD: "ReapHeld",
    Outcome.FAILED: "ReapFailed",
    Outcome.ADVICE: "GpuIdle",
}
# Most advice is about an idle GPU.
_BY_KIND = {
    Kind.STALE_REQUEST: "LeakExpected",
    Kind.FORGOTTEN_ACTOR: "WorkBlocked",
    Kind.UNSCHEDULABLE_REQUEST: "WorkBlocked",
    Kind.PINNED_ARGUMENTS: "WorkBlocked",
}
_BY_TYPE = {
    events.KillRefused: "ReapRefused",
    events.KillUnverified: "ReapUnverified",
    events.GcsRestarted: "GcsRestarted",
    events.BreakerOpened: "BreakerOpened",
}


@dataclass
class _Waiting:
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
    """One for the whole process. `run` posts what `record` and `post` have queued."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: dict[tuple[str, str, str | None], _Waiting] = {}
        # Nothing more is merged into an Event once its first attempt has begun.
        self._sending: Body | None = None
        self._queued = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()

    def record(self, cluster: Cluster, event: events.Event) -> None:
        """Queue the Event for what a scanner has told, if that is worth one."""
        reason = _BY_TYPE.get(type(event))
        match event:
            case events.FindingChanged(finding, previous) if finding.hold is Hold.UNCONFIRMED:
                # The failure that interrupted its proof gets an Event of its own, if it lasts.
                reason = None if previous and previous.is_leaking else "LeakFound"
            case events.FindingChanged(finding):
                reason = _BY_KIND.get(finding.evidence.kind) or _BY_OUTCOME.get(finding.outcome)
            case events.KillSent(finding) if finding.outcome is Outcome.SUSPECT:
                # Under enforce, a leak is proven and killed in one step.
                self.post(cluster, "LeakFound", f"{sentence(event)} {explanation(finding)}")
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
        """People know a RayService or RayJob by its own name, so it gets a copy."""
        itself = Reference("RayCluster", cluster.name, cluster.uid)
        self._queue(cluster.namespace, itself, reason, message, warning, manual_reap)
        if cluster.owner:
            copy = f"RayCluster {cluster.name}: {message}"
            self._queue(cluster.namespace, cluster.owner, reason, copy, warning)

    async def post_now(self, cluster: Cluster, reason: str, message: str) -> None:
        """Post one Event ahead of the queue, and raise ApiError if that fails."""
        itself, now = Reference("RayCluster", cluster.name, cluster.uid), clock.wall_time()
        event = _Waiting(cluster.namespace, itself, reason, message, False, now, now)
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
            # Each is counted, so none may be merged with another.
            key = about.uid, reason, manual_reap
        elif key not in self._waiting and len(self._waiting) >= _BACKLOG:
            key = about.uid, reason, None
        if waiting := self._waiting.get(key):
            waiting.count, waiting.last = waiting.count + 1, now
            waiting.message = message if key[2] else f"(combined from similar events): {message}"
        else:
            self._waiting[key] = _Waiting(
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
        """Before the process exits."""
        if not await clock.wait(self._idle, seconds):
            for body in filter(None, [self._sending, *map(_body, self._waiting.values())]):
                _log_drop(body, "The reaper is stopping.")

    async def _send(self, body: Body) -> None:
        backoff = tasks.Backoff(1, 15)
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                await self._api.create(EVENTS, body)
                return
            except ApiError as error:
                # An earlier attempt has arrived, and its reply was lost.
                if error.status == 409:
                    return
                if attempt == _ATTEMPTS or (error.status or 500) < 429:
                    _log_drop(body, str(error))
                    return
            await asyncio.sleep(backoff.next())


def _log_drop(body: Body, why: str) -> None:
    cluster = "{namespace}/{name}".format_map(body["involvedObject"])
    said = body["reason"], cluster, why, body["message"]
    log.warning("The Event %s of %s was dropped. %s It said: %s", *said)


def _body(event: _Waiting) -> Body:
    about = event.about
    # Named here, so that a retry after a lost reply makes no second Event.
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
