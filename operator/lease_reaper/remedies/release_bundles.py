"""Releases the bundles of a removed placement group, as the GCS should have done."""

import contextlib
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.facts import Bundle
from lease_reaper.reads.ports import RayControl, Rpc
from lease_reaper.remedies.remedy import Done, Remedy, Result, StillThere, call_once

# The names that the call has had, the newest first.
RELEASE_BUNDLE_CALLS = (
    "NodeManagerService/RemovePlacementGroupBundles",
    "NodeManagerService/CancelResourceReserve",
)


@dataclass(frozen=True)
class ReleaseBundles(Remedy[Rpc]):
    """Asks one raylet to release the bundles that it reserves for one placement group."""

    group_id: str
    bundles: tuple[Bundle, ...]

    def prepare(self, ray: RayControl, snapshot: NodeSnapshot) -> AbstractAsyncContextManager[Rpc]:
        return contextlib.nullcontext(ray.raylet(snapshot.node))

    async def send(self, connection: Rpc, cause: str) -> str | None:
        group = {"placement_group_id": bytes.fromhex(self.group_id)}
        specs = [
            {"bundle_id": {**group, "bundle_index": each.index}, "unit_resources": each.resources}
            for each in self.bundles
        ]
        name = await connection.first_offered(*RELEASE_BUNDLE_CALLS)
        if name and "bundle_spec" in await connection.request_fields(name):
            # An old Ray takes one bundle in each call.
            errors = [await call_once(connection, name, bundle_spec=spec) for spec in specs]
            return next(filter(None, errors), None)
        return await call_once(connection, name, **group, bundle_specs=specs)

    async def result(self, snapshot: NodeSnapshot) -> Result:
        return StillThere() if self.group_id in snapshot.balance.reservations else Done()

    @property
    def action(self) -> str:
        return "Releasing"
