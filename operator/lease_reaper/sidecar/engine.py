"""Puts the sidecar together."""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.findings import Kind
from lease_reaper.core.policy import Mode
from lease_reaper.engine.cluster import ClusterWatch
from lease_reaper.engine.events import Listener
from lease_reaper.engine.ports import Dormant, Inspector, Ray
from lease_reaper.engine.session import Session
from lease_reaper.processes.family import Family
from lease_reaper.processes.raylet import find_raylet
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.client import Target
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.gcs import SHUTDOWN_VARIABLE, shutdown_seconds
from lease_reaper.settings import Settings
from lease_reaper.sidecar.leases import Ghosts, OwnAdvice, OwnLeases
from lease_reaper.sidecar.local import LocalRay
from lease_reaper.sidecar.strays import Strays
from lease_reaper.sidecar.warden import SidecarWarden


def sidecar_engine(
    settings: Settings, gcs: Address | None, warden: SidecarWarden, listener: Listener
) -> ClusterWatch:
    family = Family()

    @contextlib.asynccontextmanager
    async def connect() -> AsyncIterator[Ray]:
        if warden.policy.mode is Mode.OFF:
            raise Dormant("The mode is off.")
        raylet = find_raylet(settings.ray_temp_dir)
        address = gcs or Address.parse(raylet.flags["gcs_address"])
        if address is None:
            raise ReadError(Cause.NOT_RAY, "The raylet's GCS address is unclear. Give --address.")
        theirs = raylet.ray_environment()
        env = theirs | {
            name: value for name, value in os.environ.items() if name.startswith("RAY_")
        }
        shutdown = shutdown_seconds(theirs.get(SHUTDOWN_VARIABLE, ""))
        target = Target(
            address,
            Credentials.from_environment(env),
            settings.call_timeout_seconds,
            graceful_shutdown=lambda: max(shutdown, warden.graceful_shutdown),
        )
        async with LocalRay(target, raylet) as ray:
            warden.node_id = await ray.own_node_id()
            yield ray

    def inspectors(session: Session) -> Sequence[Inspector]:
        leases = OwnLeases(session, warden)
        strays = Strays(session, family, settings.device_patterns)
        return [strays, leases, Ghosts(session, warden), OwnAdvice(session, warden, leases)]

    tuning = replace(settings.tuning(), look_interval=settings.look_interval_seconds)
    return ClusterWatch(connect, warden, tuning, [listener], inspectors, frozenset(Kind))
