"""Tests of the calls that change a cluster. Each must equal the request that real Ray obeyed."""

import pytest

from lease_reaper.model.errors import KillRefused
from lease_reaper.remedies.drop_worker import DROP_WORKER_CALL, DropWorker
from lease_reaper.remedies.publish_deaths import PublishDeaths
from lease_reaper.remedies.release_bundles import ReleaseBundles
from tests.recorded.replay import CAUSE, kill_as
from tests.support.remedies import send

NO_ACTOR = b"\xff" * 16


async def sent_by(replay, remedy):
    """The calls that arrive while a remedy is sent, without the read of its worker's row."""
    replay.received.clear()
    await remedy
    return [call for call in replay.received if not call[1].endswith("/GetWorkerInfo")]


async def test_the_kill_of_a_stale_lease_is_sent_once_and_names_no_actor(
    replay, client, node, row_of
):
    row = await row_of("orphan")
    [(server, method, request)] = await sent_by(replay, kill_as(client, node, row, None))
    assert (request.intended_actor_id, request.force_kill) == (NO_ACTOR, True)
    if replay.is_old:
        assert (server, method) == (f"{node.address}:{row.port}", "CoreWorkerService/KillActor")
    else:
        assert (method, request.worker_id.hex()) == ("NodeManagerService/KillLocalActor", row.id)


async def test_the_kill_of_an_actor_names_that_actor(replay, client, node, row_of, workers):
    row, actor_id = await row_of("victim"), workers["victim"]["actor_id"]
    killing = kill_as(client, node, row, actor_id, through_the_worker=True)
    [(server, _, request)] = await sent_by(replay, killing)
    assert (server, request.intended_actor_id.hex()) == (f"{node.address}:{row.port}", actor_id)


async def test_a_kill_that_ray_refuses_for_its_token_is_an_error(replay, client, node, row_of):
    for method in ("KillActor", "KillLocalActor"):
        replay.fail(method, "UNAUTHENTICATED")
    with pytest.raises(KillRefused):
        await kill_as(client, node, await row_of("orphan"), None)


async def test_a_death_notice_names_only_the_dead_worker(replay, client, node, workers):
    victim = workers["victim"]["worker_id"]
    publishing = send(PublishDeaths((victim,)), client, node)
    [(_, _, request)] = await sent_by(replay, publishing)
    named = [(x.key_id.hex(), x.worker_delta_message.worker_id.hex()) for x in request.pub_messages]
    assert named == [(victim, victim)]


async def test_a_release_names_each_bundle_of_the_removed_group(replay, client, node, facts):
    group = await client.placement_group(facts["groups"]["removed"])
    releasing = send(ReleaseBundles(group.id, group.bundles), client, node)
    requests = [request for _, _, request in await sent_by(replay, releasing)]
    specs = [spec for x in requests for spec in getattr(x, "bundle_specs", None) or [x.bundle_spec]]
    named = [(x.bundle_id.placement_group_id.hex(), x.bundle_id.bundle_index) for x in specs]
    assert named == [(group.id, 0), (group.id, 1)]


async def test_a_worker_is_dropped_by_its_id_or_else_gets_the_compare_and_kill(
    replay, client, node, workers
):
    victim = workers["victim"]["worker_id"]
    if await client.raylet(node).offers(DROP_WORKER_CALL):
        [(_, _, request)] = await sent_by(replay, send(DropWorker(victim), client, node))
        assert request.executor_worker_id.hex() == victim
    else:
        orphan = workers["orphan"]["worker_id"]
        [(_, method, _)] = await sent_by(replay, send(DropWorker(orphan), client, node, CAUSE))
        assert "/Kill" in method
