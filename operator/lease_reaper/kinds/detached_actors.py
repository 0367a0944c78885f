"""Finds the healthy actors that a death notice would kill on an older Ray.

A detached actor should outlive the worker that made it. But an older raylet learns that an actor is
detached only once its constructor has ended, and until then kills it on a notice of that worker's
death (ray#40864). A raylet that subscribes again also learns which nodes and jobs have ended, and
may kill such an actor for that reason.
"""

from lease_reaper.account.snapshot import NodeSnapshot
from lease_reaper.model.facts import Actor, ActorState
from lease_reaper.reads.session import Session
from lease_reaper.runtime import tasks


async def at_risk(
    snapshot: NodeSnapshot, deaths: tuple[str, ...], resubscribe: str | None
) -> list[str]:
    """The ids of the detached actors that may still be in their constructors.

    An actor counts if one of these dead workers made it, or if its node must subscribe again.
    """
    # No reply gives Ray's version. This call is newer than the fix.
    if await snapshot.ray.supports_kill_local_actor(snapshot.node):
        return []
    read = snapshot.session.shared(_still_starting, deaths, resubscribe)
    return await (read.fresh() if snapshot.is_last_check else read.recent())


async def _still_starting(
    session: Session, deaths: tuple[str, ...], resubscribe: str | None
) -> list[str]:
    ray, creators = session.ray, {*deaths, None}
    children = [
        actor
        for actor in (await session.actors.fresh()).detached
        if actor.creator in creators or (resubscribe and actor.node_id == resubscribe)
    ]
    nodes = (await ray.node_table()).alive if children else {}

    async def has_started(actor: Actor) -> bool:
        node = nodes.get(actor.node_id or "")
        if not (actor.state is ActorState.ALIVE and actor.worker_id and node):
            return False
        # A new GCS calls an actor ALIVE whose constructor is still running. Only its worker knows.
        row = await ray.worker_row(actor.worker_id)
        if row is None or row.dead:
            return False
        async with ray.worker(node, row) as worker:
            stats = await worker.get_stats()
        return stats is not None and stats.is_past_its_constructor

    started = await tasks.for_each(children, has_started, session.tuning.workers_at_once)
    return [actor.id for actor, has in zip(children, started, strict=True) if not has]
