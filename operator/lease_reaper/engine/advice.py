"""Gathers the evidence for `starved-gpu` and `idle-placement-group`."""

import logging
from collections.abc import Mapping, Sequence

from lease_reaper.core import advice
from lease_reaper.core.docket import Inspection
from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.core.facts import LiveActors, Load, PlacementGroup
from lease_reaper.core.findings import Claim, Kind
from lease_reaper.core.resources import Resources
from lease_reaper.engine.ports import Approve, Look
from lease_reaper.engine.session import Session, SharedRead

log = logging.getLogger(__name__)


class _Usage:
    """The cluster's loads and groups, with what is worked out from them once for all nodes."""

    def __init__(self, loads: Mapping[str, Load], groups: Sequence[PlacementGroup]) -> None:
        self.loads = loads
        self.unmet: list[Resources] = advice.unmet_gpu_requests(loads)
        # A group may span nodes. It is reported once, on the first that holds one of its GPUs.
        self.groups: dict[str, list[PlacementGroup]] = {}
        for group in groups:
            if homes := [node for node, held in group.reserved.items() if held.get("GPU")]:
                self.groups.setdefault(min(homes), []).append(group)


class Adviser:
    kinds = frozenset({Kind.STARVED_GPU, Kind.IDLE_PLACEMENT_GROUP})

    def __init__(self, session: Session) -> None:
        self._session = session
        self._usage = SharedRead(self._read)

    async def prepare(self) -> None:
        await self._usage.fresh()

    async def inspect(self, look: Look) -> Inspection:
        if not look.node.resources.get("GPU") or look.node.draining:
            return Inspection()
        claims = await self._judge(look, await self._usage.recent())
        if any(claim.subject in look.suspects for claim in claims):
            # The second look must not reuse the reads of the first.
            claims = await self._judge(look, await self._usage.fresh())
        return Inspection(claims)

    async def reap(self, look: Look, claim: Claim, approve: Approve) -> None:
        raise AssertionError("advice is never reaped")

    async def _judge(self, look: Look, usage: _Usage) -> list[Claim]:
        least_age = self._session.tuning.graces.idle_placement_group
        groups = usage.groups.get(look.node.id, ())
        claims = [advice.judge_group(group, usage.loads, least_age) for group in groups]
        if usage.unmet and (load := usage.loads.get(look.node.id)):
            actors = await self._actors()
            claims.append(advice.judge_starvation(look.dump, load, usage.unmet, actors))
        return [claim for claim in claims if claim]

    async def _loads(self) -> Mapping[str, Load]:
        return await self._session.loads.fresh()

    async def _actors(self) -> LiveActors:
        return await self._session.actors.recent()

    async def _read(self) -> _Usage:
        try:
            loads = await self._loads()
            # The table keeps removed groups too, so it is read only while a group has a free GPU.
            free = (item for load in loads.values() for item in load.available.items())
            reserved = any(name.startswith("GPU_group_") and amount > 0 for name, amount in free)
            return _Usage(loads, await self._session.ray.placement_groups() if reserved else ())
        except ReadError as error:
            if error.cause not in (Cause.UNSUPPORTED, Cause.TOO_LARGE):
                raise
            log.debug("No advice can be given: %s", error)
            return _Usage({}, ())
