"""The GCS's client, on replies that were recorded from real Ray."""

import pytest

from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.facts import ActorState
from lease_reaper.model.resources import shape
from tests.recorded.replay import UNKNOWN_ACTOR, UNKNOWN_GROUP, UNKNOWN_WORKER


async def test_the_clusters_id_and_settings_are_read(client):
    assert (len(client.gcs.cluster_id), client.gcs.dump_period) == (56, 1)


async def test_only_live_nodes_are_listed_and_the_dead_head_counts_as_a_start(client, node, facts):
    alive = {node_id for node_id, is_alive in facts["nodes"].items() if is_alive}
    assert {each.id for each in await client.nodes()} == alive
    assert (node.id, node.resources["GPU"]) == (facts["workers"]["trainer"]["node_id"], 5)
    table = await client.node_table()
    old_head, new_head = sorted(table.head_starts)
    assert table.alive.keys() == alive
    assert old_head < node.started < new_head


async def test_a_sidecar_reads_only_its_own_node(client, node):
    assert await client.gcs_rpc.nodes(only=node.id) == [node]


async def test_the_agents_port_is_its_http_port(client, node, facts):
    assert await client.gcs_rpc.agent_port(node) == facts["agent_port"]


async def test_each_live_actor_is_listed_with_its_worker(client, node, facts, workers):
    running = {workers[x]["actor_id"]: workers[x]["worker_id"] for x in ("trainer", "owner")}
    actors = await client.live_actors()
    assert {x.id: x.worker_id for x in actors} == running | {facts["waiting_actor"]: None}
    assert [each.node_id for each in actors] == [node.id] * 3


async def test_a_waiting_actor_has_the_class_and_resources_of_its_request(client, facts):
    [actor] = await client.waiting_actors()
    assert (actor.id, actor.state) == (facts["waiting_actor"], ActorState.PENDING_CREATION)
    assert (actor.class_name, actor.resources) == ("Model", {"GPU": 1, "CPU": 1, "slot": 1})


async def test_an_actor_that_is_read_by_its_id_is_alive_dead_or_unknown(client, workers):
    expected = workers["trainer"]
    actor = await client.actor(expected["actor_id"])
    assert (actor.state, actor.name, actor.detached) == (ActorState.ALIVE, "trainer", True)
    assert (actor.worker_id, actor.pid) == (expected["worker_id"], expected["pid"])
    assert (actor.devices, actor.creator) == (
        {"GPU": expected["gpus"]},
        workers["driver"]["worker_id"],
    )
    assert (await client.actor(workers["victim"]["actor_id"])).state is ActorState.DEAD
    assert await client.actor(UNKNOWN_ACTOR) is None


@pytest.mark.parametrize("rows_kept", [0, 1, 3])
async def test_an_actor_table_that_does_not_add_up_is_a_failed_read(replay, client, rows_kept):
    tables = replay.replies("GetAllActorInfo")
    [table] = [each for each in tables if len(each.get("actor_table_data", ())) == 2]
    table["actor_table_data"] = table["actor_table_data"][:1] * rows_kept
    with pytest.raises(GcsError) as failure:
        await client.live_actors()
    assert failure.value.cause is Cause.PARTIAL


@pytest.mark.parametrize(
    ("method", "read"),
    [
        ("GetAllActorInfo", lambda client: client.live_actors()),
        ("GetAllWorkerInfo", lambda client: client.live_workers()),
        ("GetAllPlacementGroup", lambda client: client.placement_groups()),
        ("GetActorInfo", lambda client: client.actor(UNKNOWN_ACTOR)),
        ("GetWorkerInfo", lambda client: client.worker_row(UNKNOWN_WORKER)),
    ],
)
async def test_a_failure_inside_a_reply_is_never_taken_for_no_rows(replay, client, method, read):
    for reply in replay.replies(method):
        reply.clear()
        reply["status"] = {"code": 5, "message": "The store is away."}
    with pytest.raises(GcsError, match="The store is away"):
        await read(client)


async def test_a_worker_is_among_the_living_or_among_the_dead(client, workers):
    living = {row.id for row in await client.live_workers()}
    dead = {row.id for row in await client.dead_workers([0], 1000)}
    for name, worker in workers.items():
        is_dead = name == "victim"
        assert (worker["worker_id"] in dead, worker["worker_id"] not in living) == (is_dead,) * 2


async def test_a_workers_row_has_its_node_and_says_whether_it_is_dead(client, node, row_of):
    trainer, driver, victim = [await row_of(name) for name in ("trainer", "driver", "victim")]
    assert (trainer.dead, trainer.node_id, trainer.reaped_by) == (False, node.id, None)
    assert (trainer.is_driver, driver.is_driver) == (False, True)
    assert (victim.dead, victim.reaped_by) == (True, "host/1f2e")
    assert 0 < victim.ended - node.started < 900
    assert await client.worker_row(UNKNOWN_WORKER) is None


async def test_a_removed_placement_group_is_not_listed_but_its_row_can_be_read(client, node, facts):
    ids = facts["groups"]
    listed = {group.id: group.reserved for group in await client.placement_groups()}
    assert listed == {ids["live"]: {node.id: {"GPU": 1}}, ids["waiting"]: {}}
    assert (await client.placement_group(ids["live"])).state == "CREATED"
    removed = await client.placement_group(ids["removed"])
    assert removed.state == "REMOVED"
    bundles = [(each.index, each.resources) for each in removed.bundles]
    assert bundles == [(0, {"GPU": 0.5}), (1, {"GPU": 0.25})]
    assert await client.placement_group(UNKNOWN_GROUP) is None


async def test_the_loads_have_what_is_free_what_is_queued_and_the_waiting_group(client, node):
    loads = await client.loads()
    queued = {shape({"GPU": 1, "CPU": 1, "slot": 1}): 1, shape({"slot": 1}): 1}
    for load in (loads[node.id], await client.load(node)):
        assert (load.available["GPU"], load.total["GPU"], load.queued) == (1, 5, queued)
    [group] = loads.waiting_groups
    assert (group.name, group.strategy) == ("waiting", "STRICT_PACK")
    assert (group.unplaced, group.creator) == ([{"GPU": 2}] * 2, None)


async def test_a_job_has_finished_only_once_its_driver_has_left(client, facts, workers):
    expected = {workers["driver"]["job_id"]: False, facts["finished_job"]: True}
    assert {key: job.finished for key, job in (await client.jobs("user")).items()} == expected


async def test_task_events_name_the_running_task_where_ray_can_filter_them(replay, client, facts):
    running = {task.id: task.worker_id for task in await client.tasks("RUNNING")}
    if replay.is_old:
        assert running == {}
    else:
        assert running[facts["tasks"]["running"]] == facts["workers"]["task"]["worker_id"]
        assert facts["tasks"]["waiting"] not in running


async def test_with_no_autoscaler_no_node_is_being_added(client):
    assert not (await client.autoscaler()).is_adding_nodes
