"""Makes the five calls that change anything in a Ray cluster. Each is Ray's own narrowest.

Only `scanner/reap.py` may import this module. Each call is sent once, and only a later look can
tell whether it worked. Each function returns what went wrong if its call may not have arrived.

`ReleaseUnusedActorWorkers`, `ReleaseUnusedBundles` and `CancelLeasesWithResourceShapes` look like
cures too. Each can hit healthy work, and none is ever called.
"""

import asyncio
import secrets

from lease_reaper.model.errors import Cause, KillRefused, ReadError
from lease_reaper.model.remedies import PublishDeaths, ReleaseBundles, ReleaseLease
from lease_reaper.reads.ports import DROP_WORKER_CALL, PUBLISH_CALLS, RELEASE_BUNDLE_CALLS, Rpc

_NO_ACTOR = b"\xff" * 16
# A raylet answers `NotifyGCSRestart` before it has subscribed, and nothing shows when it has.
_SECONDS_TO_SUBSCRIBE = 1


async def kill_worker(
    *, raylet: Rpc | None, worker: Rpc, worker_id: str, actor_id: str | None, cause: str
) -> str | None:
    """Ray's compare-and-kill: a worker exits only if it is the actor that we take it for.

    For a worker that is no actor we name the nil actor, so one that has become an actor since our
    last read is spared by Ray itself. It goes through the raylet if this Ray has that call: the
    raylet finds the worker by its id, and SIGKILLs one that stays silent for 5 s.
    """
    fields: dict[str, object] = {
        "intended_actor_id": bytes.fromhex(actor_id) if actor_id else _NO_ACTOR,
        "force_kill": True,
    }
    if raylet:
        server, name = raylet, "NodeManagerService/KillLocalActor"
        fields["worker_id"] = bytes.fromhex(worker_id)
    else:
        server, name = worker, "CoreWorkerService/KillActor"
    # The last check has fetched the schema, so this waits for nothing.
    if "death_cause" in await server.request_fields(name):
        fields["death_cause"] = {"actor_died_error_context": {"error_message": cause}}
    return await _send(server, name, **fields)


async def drop_worker(raylet: Rpc, remedy: ReleaseLease) -> str | None:
    """Only for a worker that its raylet cannot reach. It is SIGKILLed in 5 s, whatever it is.

    The compare-and-kill does the same for a silent worker, but not once the raylet's connection to
    it has failed, as it does soon after Ray's dashboard has asked for the node's workers.
    """
    worker, no_such_task = bytes.fromhex(remedy.worker_id), secrets.token_bytes(24)
    fields = {"executor_worker_id": worker, "intended_task_id": no_such_task, "force_kill": True}
    return await _send(raylet, DROP_WORKER_CALL, **fields)


async def resubscribe(raylet: Rpc) -> str | None:
    """The call with which a new GCS announces itself. An older one tries it only once.

    The raylet and its workers subscribe to the GCS's notices again. To do so twice is harmless.
    """
    if error := await _send(raylet, "NodeManagerService/NotifyGCSRestart"):
        return error
    await asyncio.sleep(_SECONDS_TO_SUBSCRIBE)
    return None


async def publish_deaths(gcs: Rpc, remedy: PublishDeaths) -> str | None:
    """The notices that the GCS itself sends. None of its tables is written."""
    notices = [
        {
            "channel_type": "GCS_WORKER_DELTA_CHANNEL",
            "key_id": worker_id,
            "worker_delta_message": {"worker_id": worker_id},
        }
        for worker_id in map(bytes.fromhex, remedy.worker_ids)
    ]
    return await _send(gcs, await gcs.first_offered(*PUBLISH_CALLS), pub_messages=notices)


async def release_bundles(raylet: Rpc, remedy: ReleaseBundles) -> str | None:
    group = {"placement_group_id": bytes.fromhex(remedy.group_id)}
    specs = [
        {"bundle_id": {**group, "bundle_index": each.index}, "unit_resources": each.resources}
        for each in remedy.bundles
    ]
    name = await raylet.first_offered(*RELEASE_BUNDLE_CALLS)
    if name and "bundle_spec" in await raylet.request_fields(name):
        # An older Ray takes them one at a time.
        errors = [await _send(raylet, name, bundle_spec=spec) for spec in specs]
        return next(filter(None, errors), None)
    return await _send(raylet, name, **group, bundle_specs=specs)


async def _send(server: Rpc, name: str | None, /, **fields: object) -> str | None:
    if name is None:
        raise KillRefused("This Ray does not have the call.")
    try:
        await server.call(name, lambda _: None, 1, **fields)
    except ReadError as error:
        if error.cause is not Cause.UNREACHABLE:
            raise KillRefused(str(error)) from None
        # The success of a kill looks like this too: the worker exits before it replies.
        return str(error)
    return None
