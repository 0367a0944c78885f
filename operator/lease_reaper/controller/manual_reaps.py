"""Records manual reaps, which a person makes with `scan --enforce` or `watch --enforce` by name.

Only the operator writes a LeaseReport, so that no two writers can overwrite each other's counts.
The command posts each result as an Event, with the details as JSON in an annotation. The operator
lists those Events, and adds each one to the report once.
"""

import asyncio
import contextlib
import itertools
import json
import logging
from collections.abc import AsyncIterator
from functools import partial

from pydantic import ValidationError

from lease_reaper.controller.events import MANUAL_REAP, EventRecorder
from lease_reaper.kube.api import EVENTS, Api, ApiError, Body, Resource
from lease_reaper.kube.objects import Cluster
from lease_reaper.model.outcomes import Outcome
from lease_reaper.reads.shared import SharedRead
from lease_reaper.reports.build import fits_a_report
from lease_reaper.reports.manual_reap import Posted, Result
from lease_reaper.runtime import tasks
from lease_reaper.scanner import events
from lease_reaper.scanner.finding import PendingKill
from lease_reaper.views.documents import finding_document, total
from lease_reaper.views.log import is_warning
from lease_reaper.views.sentences import sentence

log = logging.getLogger(__name__)

_WHO_AM_I = Resource("authentication.k8s.io/v1", "selfsubjectreviews")
_FLUSH_SECONDS = 30


class ManualReapRecorder:
    """Posts an Event before each of a command's kills, and another Event with the result."""

    def __init__(self, api: Api, user: str) -> None:
        self._events = EventRecorder(api)
        self._user = user
        self._serials = itertools.count()
        self._announced: set[tuple[str, str]] = set()
        self._last_error: str | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, api: Api) -> AsyncIterator["ManualReapRecorder"]:
        recorder = cls(api, await user_name(api) or "an unknown user")
        posting = asyncio.create_task(recorder._events.run())
        try:
            yield recorder
        finally:
            await recorder._events.flush(_FLUSH_SECONDS)
            await tasks.cancel(posting)

    async def announce(self, cluster: Cluster, kill: PendingKill) -> bool:
        """Post the Event that precedes a kill, and return whether it exists.

        Repeated attempts on one finding share one Event.
        """
        key = kill.finding.node.id, kill.finding.subject
        if key not in self._announced:
            message = self._signed(events.KillPending(kill.finding))
            try:
                await self._events.post_now(cluster, "ReapRequested", message)
            except ApiError as error:
                if str(error) != self._last_error:
                    log.warning("The reap cannot be recorded as an Event. %s", error)
                self._last_error = str(error)
                return False
            self._announced.add(key)
        return True

    def record(self, cluster: Cluster, event: events.Event) -> None:
        """Post the result of a kill. Only the operator posts Events about other findings."""
        if self._last_error and not self._announced:
            # No Event could be posted, and the user has been told so.
            return
        result = Result(user=self._user, serial=next(self._serials))
        match event:
            case events.FindingChanged(finding) if finding.outcome is Outcome.REAPED:
                reason, result.finding = "LeakReaped", finding_document(finding)
            case events.FindingChanged(finding) if finding.outcome is Outcome.FAILED:
                reason, result.finding = "ReapFailed", finding_document(finding)
            case events.Reclaimed(resources):
                reason, result.reclaimed = "ResourcesReclaimed", total(resources)
            case events.KillUnverified():
                reason, result.unverified = "ReapUnverified", True
            case events.BreakerOpened():
                reason = "BreakerOpened"
            case _:
                return
        facts = json.dumps(result.model_dump(), default=str)
        self._events.post(
            cluster, reason, self._signed(event), warning=is_warning(event), manual_reap=facts
        )

    def _signed(self, event: events.Event) -> str:
        return f"Manual reap by {self._user}: {sentence(event)}"


async def user_name(api: Api) -> str | None:
    """Ask the API server for the user's name. Kubernetes before 1.28 cannot answer."""
    review = {"apiVersion": _WHO_AM_I.api_version, "kind": "SelfSubjectReview"}
    try:
        answer = await api.create(_WHO_AM_I, {**review, "metadata": {"namespace": None}})
        return str(answer["status"]["userInfo"]["username"])
    except (ApiError, KeyError):
        return None


class ManualReapReader:
    """Lists the results of manual reaps for the operator. A namespace's clusters share one list."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lists: dict[str, SharedRead[list[Posted]]] = {}
        self._failing: set[str] = set()

    async def read(self, cluster: Cluster, max_age: float) -> list[Posted]:
        """Return a cluster's results, oldest first, or none if the Events cannot be listed now."""
        namespace = cluster.namespace
        if namespace not in self._lists:
            self._lists[namespace] = SharedRead(partial(self._list, namespace))
        posted = await self._lists[namespace].recent(max_age)
        return [each for each in posted if each.cluster_uid == cluster.uid]

    async def _list(self, namespace: str) -> list[Posted]:
        try:
            found = [_parse(x) async for x in self._api.list(EVENTS, namespace, MANUAL_REAP)]
        except ApiError as error:
            if namespace not in self._failing:
                log.warning("Manual reaps in %s cannot be counted just now. %s", namespace, error)
            self._failing.add(namespace)
            return []
        self._failing.discard(namespace)
        return sorted(filter(None, found), key=lambda each: (each.created, each.result.serial))


def _parse(event: Body) -> Posted | None:
    """Read the result in an Event, or return None if it is invalid or cannot be stored.

    The content is not trusted, since anyone who may create Events could have written it.
    """
    try:
        metadata = event["metadata"]
        result = Result.model_validate_json(metadata["annotations"][MANUAL_REAP])
        ids = metadata["uid"], event["involvedObject"]["uid"]
        posted = Posted(result, *ids, metadata["creationTimestamp"], event["message"])
    except (KeyError, ValidationError):
        return None
    return posted if result.finding is None or fits_a_report(result.finding) else None
