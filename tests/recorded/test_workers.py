"""What workers and their raylet say, on replies that were recorded from real Ray."""

from dataclasses import replace

import pytest

from lease_reaper.model.errors import Cause, ReadError


@pytest.fixture
def ask(client, node):
    async def ask(row):
        async with client.worker(node, row) as worker:
            return await worker.get_stats()

    return ask


async def test_only_the_worker_of_the_stale_lease_has_never_been_used(ask, row_of, workers):
    for name in workers.keys() - {"victim"}:
        stats, expected = await ask(await row_of(name)), workers[name]
        assert (stats.id, stats.pid) == (expected["worker_id"], expected["pid"])
        assert stats.actor_id == expected.get("actor_id")
        assert (stats.is_unused, stats.runs_tasks) == (name == "orphan", name != "driver")


async def test_a_worker_with_a_task_says_what_it_holds(ask, row_of, workers):
    stats, expected = await ask(await row_of("task")), workers["task"]
    assert (stats.tasks_running, stats.job_id) == (1, expected["job_id"])
    assert (stats.resources, stats.devices) == ({"GPU": 1}, {"GPU": expected["gpus"]})


async def test_a_worker_that_has_submitted_tasks_owns_them(ask, row_of):
    assert (await ask(await row_of("owner"))).owned >= 3


@pytest.mark.parametrize(
    ("field", "counted_as"),
    [
        ("num_owned_objects", "owned"),
        ("num_owned_actors", "owned"),
        ("num_pending_tasks", "owned"),
        ("num_object_refs_in_scope", "owned"),
        ("num_running_tasks", "tasks_running"),
        ("task_queue_length", "tasks_running"),
        ("num_executed_tasks", "tasks_run"),
    ],
)
async def test_any_one_sign_of_use_marks_a_worker_as_used(replay, ask, row_of, field, counted_as):
    for reply in replay.replies("GetCoreWorkerStats"):
        reply["core_worker_stats"][field] = 1
    stats = await ask(await row_of("orphan"))
    assert (getattr(stats, counted_as), stats.is_unused) == (1, False)


async def test_another_worker_on_the_same_port_is_not_believed(client, node, ask, row_of):
    row = replace(await row_of("trainer"), port=(await row_of("orphan")).port)
    assert await ask(row) is None
    assert await client.worker_tasks(node, row, 1000) is None


@pytest.mark.parametrize("code", ["UNAVAILABLE", "DEADLINE_EXCEEDED"])
async def test_a_worker_that_does_not_answer_is_silent(replay, client, node, ask, row_of, code):
    replay.fail("GetCoreWorkerStats", code)
    assert await ask(await row_of("orphan")) is None
    assert await client.worker_tasks(node, await row_of("owner"), 1000) is None


async def test_a_worker_that_refuses_the_call_is_not_taken_for_silent(replay, ask, row_of):
    replay.fail("GetCoreWorkerStats", "UNAUTHENTICATED")
    with pytest.raises(ReadError) as failure:
        await ask(await row_of("orphan"))
    assert failure.value.cause is Cause.UNAUTHENTICATED


async def test_a_running_task_is_claimed_by_its_worker_and_its_owner(client, node, row_of, facts):
    ids = facts["tasks"]
    worker = await client.worker_tasks(node, await row_of("task"), 1000)
    owner = await client.worker_tasks(node, await row_of("owner"), 1000)
    assert (worker.running, owner.is_whole) == ({ids["running"]}, True)
    assert (ids["running"] in owner.owned, ids["finished"] in owner.owned) == (True, False)
    assert [(task.id, task.resources) for task in owner.waiting] == [(ids["waiting"], {"slot": 1})]


async def test_an_owners_list_that_is_cut_short_says_so(client, node, row_of):
    assert not (await client.worker_tasks(node, await row_of("owner"), 1)).is_whole


async def test_the_raylet_passes_on_what_each_worker_says(client, node, ask, row_of, workers):
    stats = await client.node_stats(node)
    assert (stats.silent, workers["victim"]["worker_id"] in stats.workers) == (0, False)
    for name in ("orphan", "trainer", "owner", "task"):
        assert stats.workers[workers[name]["worker_id"]] == await ask(await row_of(name))


async def test_a_worker_that_the_raylet_cannot_reach_is_counted(replay, client, node, workers):
    [reply], pid = replay.replies("GetNodeStats"), workers["orphan"]["pid"]
    [entry] = [each for each in reply["core_workers_stats"] if each["pid"] == pid]
    entry.clear()
    stats = await client.node_stats(node)
    assert (stats.silent, pid in (each.pid for each in stats.workers.values())) == (1, False)


async def test_the_raylet_calls_no_live_worker_dead(replay, client, node, workers):
    dead = {x for x in workers if await client.is_worker_dead(node, workers[x]["worker_id"])}
    pids = await client.live_pids(node)
    if replay.is_old:
        assert (dead, pids) == (set(), None)
    else:
        assert dead == {name for name in workers if workers[name]["pid"] not in pids} == {"victim"}
