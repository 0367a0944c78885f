"""Adds the calls of a release to the model of Ray, and a person who makes them."""

import contextlib
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lease_reaper.model.facts import ActorState
from lease_reaper.model.waiting import Type
from lease_reaper.release import steps, wording
from lease_reaper.release.record import Signer
from lease_reaper.runtime import clock
from tests.support.connection import ScriptedConnection, Server
from tests.support.model import GPU

KILL, REMOVE, PUT = "KillActorViaGcs", "RemovePlacementGroup", "InternalKVPut"


class Worker(Server):
    async def call(self, name, read, *, intended_actor_id, force_kill):
        await self.connection.kill(self.process, intended_actor_id.hex(), "It was released.")


class Connection(ScriptedConnection):
    """The model, with the calls of a release. Those in `ignored` succeed and do nothing."""

    ignored = ()

    def __init__(self, cluster):
        super().__init__(cluster)
        # The entries that the GCS has stored, the status of its replies, and the warned jobs.
        self.stored, self.status_code, self.warned = [], 0, []

    @property
    def gcs_rpc(self):
        return self

    def worker(self, node, row):
        return contextlib.nullcontext(Worker(self, node, self.cluster.worker(row.id)))

    async def first_offered(self, *names):
        return names[0]

    async def call(self, name, read, **fields):
        world, method = self.cluster, name.partition("/")[2]
        await self.request(method)
        if method == KILL and KILL not in self.ignored:
            actor = world.actors[fields["actor_id"].hex()]
            restarts = actor.max_restarts and not fields.get("no_restart")
            state = ActorState.RESTARTING if restarts else ActorState.DEAD
            world.actors[actor.id] = replace(actor, state=state)
            if actor.worker_id and "worker" not in self.ignored:
                world.end(world.worker(actor.worker_id))
        elif method == REMOVE and REMOVE not in self.ignored:
            world.change_group(group_id := fields["placement_group_id"].hex(), state="REMOVED")
            if "bundles" not in self.ignored:
                for raylet in world.raylets.values():
                    world.deliver_release(raylet, group_id)
        elif method == PUT and not self.status_code:
            self.stored.append(json.loads(fields["value"]))
        elif method == "ReportJobError":
            self.warned.append(fields["job_error"]["job_id"].hex())
        return read(SimpleNamespace(status=SimpleNamespace(code=self.status_code, message="No.")))


class Person:
    """Looks a holder up, and later releases it. `events` are the reasons that were posted."""

    def __init__(self, world):
        self.world, self.ray = world, Connection(world)
        self.events, self.warnings = [], []

    async def look_up(self, name, kind=Type.ACTOR):
        self.shown = await steps.look_up(self.ray, kind, name, "user")
        return "\n".join(wording.description(self.shown, clock.wall_time()))

    async def release(self, *, yes=False):
        async def post_event(reason, _):
            await self.ray.request("event")
            self.events.append(reason)

        return await steps.release(
            self.ray,
            self.shown,
            source=self.world,
            signer=Signer("alice", post_event),
            user_key="user",
            even_if_used=yes,
            warn=self.warnings.append,
        )

    @property
    def stored(self):
        return [entry["reason"] for entry in self.ray.stored]

    @contextlib.contextmanager
    def ends_nothing(self, match, error=steps.NotReleased):
        with pytest.raises(error, match=match):
            yield
        assert not {KILL, REMOVE} & set(self.world.calls)


def actor(world, raylet, name, resources=GPU, **row):
    process = world.healthy_actor(raylet, resources=resources)
    actor_id = process.says.actor_id
    row = {"name": name, "resources": resources, "started": 1, **row}
    world.actors[actor_id] = replace(world.actors[actor_id], **row)
    return process


def group(world, raylet):
    group_id, inside = world.group(raylet)
    world.change_group(group_id, name="sweep", created=2000)
    return group_id, inside


def raising(error):
    def fail():
        raise error

    return fail
