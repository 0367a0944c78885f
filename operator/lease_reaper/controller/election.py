"""Elects the one replica that scans and kills, using a Kubernetes Lease.

The client library's own election compares the wall clocks of different machines, and reports a lost
Lease only afterwards. Here every duration is measured on one monotonic clock, and `leads` gives the
right answer at the instant of a kill.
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

# A leader that cannot renew stops after this fraction of its Lease. The rest gives a kill that was
# already sent time to arrive before another replica takes over.
_LEADING_FRACTION = 2 / 3
_RENEWALS_PER_LEASE = 7


class SoleReplica:
    """Replaces `Election` when leader election is off. This replica always leads."""

    term = 0

    def leads(self, term: int | None = None) -> bool:
        return True

    async def run(self) -> None:
        await asyncio.Event().wait()

    async def resign(self) -> None:
        """There is no Lease to give up."""


class Election:
    """One replica's part in the election.

    `changed` is called after the leadership changes, but may be late. Always ask `leads` before
    acting.
    """

    def __init__(
        self, api: Api, namespace: str, name: str, duration: int, changed: Callable[[], None]
    ) -> None:
        self._api = api
        self._metadata = {"namespace": namespace, "name": name}
        self._duration = duration
        self._changed = changed
        # The random part makes a restarted container a new candidate, since it has lost its state.
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._leads_until = -math.inf
        self._seen: tuple[str, float] | None = None
        # The term increases whenever another replica may have led since this one last did.
        self.term = 0

    def leads(self, term: int | None = None) -> bool:
        """Whether this replica leads right now and, if a term is given, is still in that term."""
        return clock.now() < self._leads_until and term in (None, self.term)

    async def run(self) -> None:
        led, last_error = False, None
        while True:
            try:
                async with asyncio.timeout(self._duration / 3):
                    await self._campaign()
                last_error = None
            except (ApiError, TimeoutError) as error:
                lost_a_race = isinstance(error, ApiError) and error.status == 409
                if not lost_a_race and str(error) != last_error:
                    log.warning("The leader's Lease cannot be read or renewed. %s", error)
                last_error = str(error)
            if led != self.leads():
                led = not led
                log.info("This replica is %s the leader.", "now" if led else "no longer")
                self._changed()
            # There is no back-off, because a leader needs several tries before its Lease expires.
            await asyncio.sleep(self._duration / _RENEWALS_PER_LEASE * random.uniform(0.8, 1.2))

    async def resign(self) -> None:
        """Give up the Lease, so the next leader need not wait. Call it once no kill is running."""
        self._leads_until = -math.inf
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                # A cancelled renewal may still arrive, and make the first attempt conflict.
                for _ in range(2):
                    with contextlib.suppress(ApiError):
                        await self._release()
                        return

    async def _release(self) -> None:
        lease = await self._api.get(LEASES, **self._metadata)
        if lease and (lease.get("spec") or {}).get("holderIdentity") == self.identity:
            await self._api.replace(LEASES, self._with_holder(lease, holder=""))

    async def _campaign(self) -> None:
        """Make one attempt to acquire or renew the Lease."""
        # Read the clock before the write, so our Lease ends no later than other replicas assume.
        began = clock.now()
        lease = await self._api.get(LEASES, **self._metadata)
        if lease is None:
            # Someone may have deleted the Lease while another replica still leads, so wait it out.
            if self._seen and not self.leads() and not self._has_expired("deleted", self._duration):
                return
            self.term += not self.leads()
            new = {"apiVersion": LEASES.api_version, "kind": "Lease", "metadata": self._metadata}
            await self._api.create(LEASES, self._with_holder(new, self.identity))
        else:
            spec, version = lease.get("spec") or {}, lease["metadata"]["resourceVersion"]
            if spec.get("holderIdentity") not in (None, "", self.identity):
                self._leads_until = -math.inf
                if not self._has_expired(version, spec.get("leaseDurationSeconds", self._duration)):
                    return
            self.term += spec.get("holderIdentity") != self.identity
            await self._api.replace(LEASES, self._with_holder(lease, self.identity))
        self._leads_until = began + self._duration * _LEADING_FRACTION

    def _has_expired(self, version: str, duration: float) -> bool:
        """Whether this replica has seen the same version of the Lease for its whole duration."""
        if self._seen is None or self._seen[0] != version:
            self._seen = version, clock.now()
        return clock.now() - self._seen[1] > duration

    def _with_holder(self, lease: Body, holder: str) -> Body:
        spec = dict(lease.get("spec") or {})
        now = datetime.fromtimestamp(clock.wall_time(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if holder and holder != spec.get("holderIdentity"):
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {"holderIdentity": holder, "renewTime": now, "leaseDurationSeconds": self._duration}
        return {**lease, "spec": spec}
