"""Records who has released what, in places that outlast the command.

Every release is recorded in the GCS's key-value store, which lasts as long as the Ray cluster. A
cluster that was given by name gets Kubernetes Events too.
"""

import contextlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from lease_reaper.model.errors import Cause, GcsError, ReadError, ReaperError
from lease_reaper.model.jobs import whose
from lease_reaper.model.text import printable
from lease_reaper.reads.ports import RayControl
from lease_reaper.release.holding import Holding
from lease_reaper.release.names import label
from lease_reaper.runtime import clock

KV_NAMESPACE = b"lease-reaper-releases"
# The services that the call has belonged to, the newest first.
_WARNING_CALLS = ("ObservabilityPubSubService/ReportJobError", "JobInfoGcsService/ReportJobError")

# Writes one entry of the record, given its reason and its message.
_Place = Callable[[str, str], Awaitable[None]]


class Step(StrEnum):
    """What an entry of the record says. The values are the reasons of the Events."""

    REQUESTED = "ReleaseRequested"
    RELEASED = "Released"
    # Something stopped the release, so nothing was ended.
    ABANDONED = "ReleaseAbandoned"
    UNCONFIRMED = "ReleaseUnconfirmed"


@dataclass(frozen=True)
class Signer:
    """The person who releases."""

    user: str
    # Posts a Kubernetes Event. None for a cluster given by address.
    post_event: _Place | None = None


class Record:
    """The record of one release."""

    def __init__(self, ray: RayControl, holding: Holding, signer: Signer) -> None:
        target = holding.target
        self._gcs, self._holding, self._signer = ray.gcs_rpc, holding, signer
        self._title = (
            f"Release by {printable(signer.user)} of {label(target)} ({target.id}) of "
            f"{whose(target.job_id, holding.jobs)}"
        )
        self._places: list[_Place] = [signer.post_event] if signer.post_event else []
        self._places.append(self._store_in_the_gcs)
        self._places_with_the_request: list[_Place] = []

    async def write_request(self) -> None:
        """Write the first entry to every place, and raise ReaperError as soon as one fails."""
        for write in self._places:
            await write(Step.REQUESTED, f"{self._title}: It is about to be ended.")
            self._places_with_the_request.append(write)

    async def write_result(self, step: Step, sentence: str) -> list[ReaperError]:
        """Write the result to each place that has the request. Returns the errors, if any."""
        errors = []
        for write in self._places_with_the_request:
            try:
                await write(step, f"{self._title}: {sentence}")
            except ReaperError as error:
                errors.append(error)
        return errors

    async def _store_in_the_gcs(self, reason: str, message: str) -> None:
        time = datetime.fromtimestamp(clock.wall_time(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        entry = {
            "time": time,
            "reason": reason,
            "user": self._signer.user,
            "id": self._holding.target.id,
            "message": message,
        }
        status = await self._gcs.call(
            "InternalKVGcsService/InternalKVPut",
            lambda reply: reply.status,
            namespace=KV_NAMESPACE,
            key=f"{time} {self._holding.target.id} {reason}".encode(),
            value=json.dumps(entry).encode(),
        )
        if status.code:
            raise GcsError(Cause.PARTIAL, f"The GCS did not store the record: {status.message}")

    async def warn_drivers(self) -> None:
        """Have the drivers print who asked, since Ray's own error will blame a call in their code.

        A finished job has no driver to warn, so a release does not depend on this.
        """
        ended = (self._holding.target, *self._holding.actors, *self._holding.dependents)
        with contextlib.suppress(ReadError):
            if name := await self._gcs.first_offered(*_WARNING_CALLS):
                for job_id in {each.job_id for each in ended}:
                    warning = {
                        "job_id": bytes.fromhex(job_id),
                        "type": "lease_reaper_release",
                        "error_message": f"{self._title} was requested with lease-reaper.",
                        "timestamp": clock.wall_time() * 1000,
                    }
                    await self._gcs.call(name, lambda _: None, job_error=warning)
