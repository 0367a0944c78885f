"""Elects the one replica that scans and kills, on a Kubernetes Lease.

The client library's election compares the wall clocks of different machines, and tells of a lost
Lease only afterwards. Here every span is measured on one monotonic clock, and `leads` can be asked
at the instant of a kill.
"""

import asyncio
import contextlib
import logging
import math
import random
import secrets
import socket
from collections.abc import Callable
from datetime import UTC, datetime

from lease_reaper.kube.api import LEASES, Api, ApiError, Body
from lease_reaper.runtime import clock

log = logging.getLogger(__name__)

# The leader stops with a third of its Lease left, which is time for a kill under way to land.
_USED = 2 / 3
_RENEWALS_PER_LEASE = 7


class SoleReplica:
    """Stands in where leader election is off."""

    term = 0

    def leads(self, term: int | None = None) -> bool:
        return True

    async def run(self) -> None:
        await asyncio.Event().wait()

    async def resign(self) -> None:
        """There is no Lease to give up."""


class Election:
    """One replica's candidacy. `changed` is only a prompt: ask `leads` for the truth."""

    def __init__(
        self, api: Api, namespace: str, name: str, duration: int, changed: Callable[[], None]
    ) -> None:
        self._api = api
        self._metadata = {"namespace": namespace, "name": name}
        self._duration = duration
        self._changed = changed
        # A restarted container is a new candidate: it knows nothing of its last term.
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._leads_until = -math.inf
        self._seen: tuple[str, float] | None = None
        # It goes up whenever another replica may have led since this one last did.
        self.term = 0

    def leads(self, term: int | None = None) -> bool:
        """Whether it leads at this instant and, if a term is given, still in that one."""
        return clock.now() < self._leads_until and term in (None, self.term)

    async def run(self) -> None:
        led, last_fault = False, None
        while True:
            try:
                async with asyncio.timeout(self._duration / 3):
                    await self._campaign()
                last_fault = None
            except (ApiError, TimeoutError) as error:
                lost_a_race = isinstance(error, ApiError) and error.status == 409
                if not lost_a_race and str(error) != last_fault:
                    log.warning("The leader's Lease cannot be read or renewed. %s", error)
                last_fault = str(error)
            if led != self.leads():
                led = not led
                log.info("This replica is %s the leader.", "now" if led else "no longer")
                self._changed()
            # No back-off here: a leader has to try several times before its Lease runs out.
            await asyncio.sleep(self._duration / _RENEWALS_PER_LEASE * random.uniform(0.8, 1.2))

    async def resign(self) -> None:
        """Call once no kill is under way. It saves the next leader waiting for the Lease to end."""
        self._leads_until = -math.inf
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                # A renewal that was cancelled on its way may yet land, and foil the first try.
                for _ in range(2):
                    with contextlib.suppress(ApiError):
                        await self._release()
                        return

    async def _release(self) -> None:
        lease = await self._api.get(LEASES, **self._metadata)
        if lease and (lease.get("spec") or {}).get("holderIdentity") == self.identity:
            await self._api.replace(LEASES, self._written(lease, holder=""))

    async def _campaign(self) -> None:
        # Taken before the write, so our Lease ends no later than the others think it does.
        began = clock.now()
        lease = await self._api.get(LEASES, **self._metadata)
        if lease is None:
            # Someone may have deleted it under a leader whose Lease still runs.
            if self._seen and not self.leads() and not self._has_lapsed("deleted", self._duration):
                return
            self.term += not self.leads()
            new = {"apiVersion": LEASES.api_version, "kind": "Lease", "metadata": self._metadata}
            await self._api.create(LEASES, self._written(new, self.identity))
        else:
            spec, version = lease.get("spec") or {}, lease["metadata"]["resourceVersion"]
            if spec.get("holderIdentity") not in (None, "", self.identity):
                self._leads_until = -math.inf
                if not self._has_lapsed(version, spec.get("leaseDurationSeconds", self._duration)):
                    return
            self.term += spec.get("holderIdentity") != self.identity
            await self._api.replace(LEASES, self._written(lease, self.identity))
        self._leads_until = began + self._duration * _USED

    def _has_lapsed(self, version: str, duration: float) -> bool:
        if self._seen is None or self._seen[0] != version:
            self._seen = version, clock.now()
        return clock.now() - self._seen[1] > duration

    def _written(self, lease: Body, holder: str) -> Body:
        spec = dict(lease.get("spec") or {})
        now = datetime.fromtimestamp(clock.wall_time(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if holder and holder != spec.get("holderIdentity"):
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {"holderIdentity": holder, "renewTime": now, "leaseDurationSeconds": self._duration}
        return {**lease, "spec": spec}
