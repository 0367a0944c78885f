"""The calls that end an actor or a placement group, and the proof that its resources are back.

Ray answers these calls with success whatever comes of them, so only later reads count.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from lease_reaper.account.balance import held_by_no_work, reservations_in
from lease_reaper.model.errors import ReadError, ReaperError
from lease_reaper.model.facts import Actor, ActorState, PlacementGroup
from lease_reaper.model.resources import (
    ACCELERATORS,
    Name,
    Resources,
    added,
    common,
    describe,
    fits,
    plain,
)
from lease_reaper.model.text import printable
from lease_reaper.reads.ports import Ray, RayControl
from lease_reaper.release.holding import Holding, Place, read_place
from lease_reaper.release.names import label
from lease_reaper.runtime import clock

# Resources are usually free within a second. Waiting work that takes them has to start a worker.
TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.5
# How long the GCS gets to end an actor's worker, before the worker itself is asked to exit.
_SECONDS_FOR_THE_GCS = 5


class Unconfirmed(ReaperError):
    """The calls may have ended the holder, but its resources have not been seen to come back."""


@dataclass(frozen=True)
class Freed:
    """What has come back on one node."""

    place: Place
    resources: Resources
    # False if other work has taken it already.
    is_still_free: bool


async def end(ray: RayControl, holding: Holding) -> None:
    """End the actors for good, and then the placement group.

    In the other order, Ray would try for ever to restart an actor inside the removed group.
    """
    for actor in holding.actors:
        await ray.gcs_rpc.call(
            "ActorInfoGcsService/KillActorViaGcs",
            _ignore_reply,
            actor_id=bytes.fromhex(actor.id),
            force_kill=True,
            no_restart=True,
        )
    if isinstance(holding.target, PlacementGroup):
        await ray.gcs_rpc.call(
            "PlacementGroupInfoGcsService/RemovePlacementGroup",
            _ignore_reply,
            placement_group_id=bytes.fromhex(holding.target.id),
        )


async def until_free(ray: RayControl, holding: Holding) -> Sequence[Freed]:
    """Wait until the holder has ended and its resources are back, or raise Unconfirmed."""
    began, has_asked_workers = clock.now(), False
    while True:
        try:
            await _confirm_the_end(ray, holding)
            return [await _confirm_freed(ray, holding, place) for place in holding.places]
        except (Unconfirmed, ReadError) as doubt:
            if clock.now() - began > TIMEOUT_SECONDS:
                raise Unconfirmed(f"After {TIMEOUT_SECONDS} s: {doubt}") from None
        if clock.now() - began > _SECONDS_FOR_THE_GCS and not has_asked_workers:
            has_asked_workers = True
            for actor in holding.actors:
                await _ask_worker_to_exit(ray, holding, actor)
        await asyncio.sleep(_POLL_SECONDS)


async def _confirm_the_end(ray: Ray, holding: Holding) -> None:
    for actor in holding.actors:
        if not await _is_dead(ray, actor):
            raise Unconfirmed(f"The GCS still has the {label(actor)} as alive.")
        # A raylet reports a worker's death to the GCS when it takes back the worker's lease.
        row = await ray.worker_row(actor.worker_id) if actor.worker_id else None
        if row and not row.dead:
            raise Unconfirmed(f"The {label(actor)} is dead, but its pid {actor.pid} still runs.")
    if isinstance(holding.target, PlacementGroup):
        group = await ray.placement_group(holding.target.id)
        if group and group.state != "REMOVED":
            raise Unconfirmed(f"The GCS still has the {label(group)} as {group.state}.")


async def _is_dead(ray: Ray, actor: Actor) -> bool:
    row = await ray.actor(actor.id)
    return row is None or row.state is ActorState.DEAD


async def _confirm_freed(ray: Ray, holding: Holding, before: Place) -> Freed:
    held, node = _worth_confirming(before.held), before.node
    now = await read_place(ray, node, held)
    where = printable(node.pod or node.address)
    if holding.target.id in reservations_in(now.load.total, now.load.available):
        raise Unconfirmed(f"{where} still reserves the placement group's bundles.")
    for actor in holding.actors:
        # The GCS may have no row for the worker. It must not pass for waiting work below.
        if now.stats and actor.worker_id in now.stats.workers:
            raise Unconfirmed(f"The {label(actor)} is dead, but its pid {actor.pid} still runs.")

    free_before = {name: before.load.available.get(name, 0) for name in held}
    if fits(added([free_before, held]), now.load.available):
        return Freed(before, plain(held), is_still_free=True)
    # Something has taken them. After a failover that can be a stale request, which is a new leak.
    # What no work used before is no excuse: that may have been a worker that has started since.
    unused = held_by_no_work(now.load, now.stats) if now.stats else plain(held)
    if lost := common(unused, plain(held)):
        raise Unconfirmed(
            f"It has ended, but {printable(describe(lost))} on {where} is neither free nor seen to "
            "be used by other work. A worker may be starting, or a leak may have taken it."
        )
    return Freed(before, plain(held), is_still_free=False)


def _worth_confirming(held: Resources) -> Resources:
    """Its accelerators if it has any, because a node's CPUs change hands all the time."""
    counted = {name: amount for name, amount in held.items() if Name.parse(name).is_counted}
    devices = {name: x for name, x in counted.items() if Name.parse(name).plain in ACCELERATORS}
    return devices or counted


async def _ask_worker_to_exit(ray: RayControl, holding: Holding, actor: Actor) -> None:
    """After a failover, some versions of the GCS mark an actor dead and never tell its worker.

    The call names the actor, so no other worker would obey it. An actor that the GCS still has as
    alive is left alone, because it would only restart.
    """
    node = next((x.node for x in holding.places if x.node.id == actor.node_id), None)
    # A worker that obeys exits before it replies, so an error here says nothing.
    with contextlib.suppress(ReadError):
        row = await ray.worker_row(actor.worker_id) if actor.worker_id else None
        if node and row and not row.dead and await _is_dead(ray, actor):
            async with ray.worker(node, row) as worker:
                await worker.call(
                    "CoreWorkerService/KillActor",
                    _ignore_reply,
                    intended_actor_id=bytes.fromhex(actor.id),
                    force_kill=True,
                )


def _ignore_reply(_: object) -> None:
    pass
