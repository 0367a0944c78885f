"""Tests of `gpus` on the model: races between its reads, failed reads, size and odd names."""

import asyncio
import json
from dataclasses import replace

import pytest
from rich.cells import cell_len

from lease_reaper.model.dump import Grant
from lease_reaper.model.errors import Cause, GcsError, ReadError
from lease_reaper.model.tuning import Tuning
from lease_reaper.reads.session import Session
from lease_reaper.scanner.allocation import AllocationReader
from lease_reaper.views import table
from lease_reaper.views.allocation_document import allocation_document
from lease_reaper.views.allocation_table import MOST_NODES, print_allocation
from tests.support.model import GPU
from tests.views.test_odd_names import ODD

pytestmark = pytest.mark.looptime


@pytest.fixture
def node(world):
    world.head.node = replace(world.head.node, resources={})
    raylet = world.add_node()
    raylet.node = replace(raylet.node, resources={"GPU": 4, "CPU": 4})
    return raylet


def actor(world, raylet, **row):
    process = world.healthy_actor(raylet)
    key = process.says.actor_id
    world.actors[key] = replace(world.actors[key], resources=GPU, **{"name": "model", **row})
    return process


async def read(world, since_the_dump=lambda: None):
    for raylet in world.raylets.values():
        raylet.write_dump()
    since_the_dump()
    async with world.connect() as ray:
        return await AllocationReader(Session(ray, Tuning()), "GPU", MOST_NODES).read()


def account(allocation):
    [node] = allocation_document(allocation)["nodes"]
    assert node["total"] == node["free"] + node["unaccounted"] + sum(
        each["amount"] for each in node["holders"]
    )
    return [each["kind"] or each["type"] for each in node["holders"]], node["unaccounted"]


def printed(allocation):
    out = table.console()
    with out.capture() as captured:
        print_allocation(allocation, out, 0)
    return captured.get()


async def test_a_node_with_only_actors_costs_its_dump_and_one_call_and_no_wait(world, node):
    actor(world, node)
    began = asyncio.get_running_loop().time()
    assert account(await read(world)) == (["actor"], 0)
    assert world.calls.count("node_stats") == 1
    assert asyncio.get_running_loop().time() - began < 1


async def test_work_that_has_come_and_gone_since_the_dump_is_no_leak(world, node):
    ended = actor(world, node)

    def churn():
        del world.actors[ended.says.actor_id]
        world.end(ended)
        actor(world, node)
        world.task(node, world.owner(node))

    assert account(await read(world, churn)) == (["actor", "task"], 0)


async def test_an_actor_or_a_task_that_starts_between_two_reads_is_no_leak(world, node):
    placed, stream = world.orphan(node), world.task(node, world.owner(node), runs=False)

    def move_on():
        world.start_actor_on(placed)
        world.actors[placed.says.actor_id] = replace(
            world.actors[placed.says.actor_id], resources=GPU
        )
        stream.become(tasks_run=5)

    world.after["node_stats"] += [None, move_on]
    world.waiting_actor(node, class_name="Slow")
    node.starting.append(Grant("Slow.__init__", GPU))
    assert account(await read(world)) == (["actor", "task", "actor"], 0)


async def test_gpus_names_each_kind_of_leak_and_counts_what_nobody_holds(world, node):
    node.node = replace(node.node, resources={"GPU": 8, "CPU": 8})
    world.zombie(node), world.orphan(node), world.task(node, world.owner(node)).finish()
    world.group(node, state="REMOVED")
    node.lost.append({"GPU": 2})
    kinds = ["zombie-actor", "stale-lease", "orphaned-task", "leaked-bundle"]
    assert account(await read(world)) == (kinds, 2)


@pytest.mark.parametrize("call", ["dump", "node_stats", "placement_groups", "jobs"])
async def test_a_failed_read_makes_the_answer_incomplete_and_the_rest_is_still_shown(
    world, node, call
):
    def fail():
        raise (ReadError if call in ("dump", "node_stats") else GcsError)(Cause.UNREACHABLE, "No.")

    actor(world, node), world.task(node, world.owner(node)), world.group(node)
    world.before[f"dump {node.node.id}" if call == "dump" else call] += [fail] * 9
    allocation = await read(world)
    holders, _ = account(allocation)
    assert (allocation.complete, holders[0], holders[-1]) == (False, "actor", "placement-group")


async def test_2000_nodes_fit_on_one_page_with_the_leaking_node_first(world, node):
    for _ in range(2000):
        raylet = world.add_node(started=10**6)
        world.task(raylet, world.owner(raylet))
    raylet.node = replace(raylet.node, pod="troubled", resources={"GPU": 2, "CPU": 2})
    world.orphan(raylet)
    lines = printed(await read(world)).splitlines()
    assert lines[0] == "2001 of 2005 GPU in use on 2001 nodes, 1 leaked."
    assert (lines[2].split()[0], len(lines) < 50) == ("troubled", True)
    assert world.calls.count("node_stats") < 2 * MOST_NODES


@pytest.mark.parametrize("name", [ODD, "\N{CJK UNIFIED IDEOGRAPH-6F22}" * 90])
async def test_names_stay_text_within_80_columns(world, node, name):
    node.node = replace(node.node, pod=name)
    actor(world, node, name=name)
    world.change_group(world.group(node)[0], name=name)
    waiting = world.waiting_actor(node, {"GPU": 4, name: 1})
    world.actors[waiting] = replace(world.actors[waiting], name=name)
    node.live_requests.append({"GPU": 4, name: 1})
    allocation = await read(world)
    text = printed(allocation)
    assert text.replace("\n", "").isprintable()
    assert max(map(cell_len, text.splitlines())) <= 80
    assert text.count(name[:3]) >= 4
    assert json.loads(json.dumps(allocation_document(allocation)))["waiting"][0]["name"] == name


async def test_two_applications_with_a_deployment_of_one_name_get_a_row_each(world, node):
    for number, application in enumerate(("chat", "chat", "search", "default")):
        class_name = f"ServeReplica:{application}:Model"
        actor(
            world, node, name=f"SERVE_REPLICA::{number}", namespace="serve", class_name=class_name
        )
    text = printed(await read(world))
    assert text.count("Serve Model") == 3
    assert "Serve Model (chat) x2" in text
    assert "Serve Model (search) " in text
