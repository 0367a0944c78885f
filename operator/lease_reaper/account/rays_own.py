"""Reads what it takes to tell Ray's own actors and placement groups from those of users."""

from collections.abc import Sequence

from lease_reaper.model.facts import Actor
from lease_reaper.model.rays_own import RaysOwn
from lease_reaper.reads.session import Session


async def read_whole_actors(session: Session) -> Sequence[Actor]:
    """Every field of every live actor. That is expensive, so a kind should ask for it last."""
    return await session.ray.live_actors(whole=True)


async def read_rays_own(session: Session) -> RaysOwn:
    actors = await session.shared(read_whole_actors).recent()
    return RaysOwn(actors, await session.ray.placement_groups())
