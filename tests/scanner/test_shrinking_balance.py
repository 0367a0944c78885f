"""Tests that an unexplained amount on a large node does not shrink unnoticed."""

from dataclasses import replace

import pytest

from lease_reaper.model.dump import Grant
from lease_reaper.views.documents import total
from tests.scanner.test_balance import big
from tests.support.model import GPU

pytestmark = pytest.mark.looptime


async def test_an_overcounted_grant_hides_no_leak_beside_a_worker_that_runs_task_after_task(
    world, node
):
    """The dump counts one lease for the busy worker, so only one of the two grants can be real."""
    busy = world.task(node, big(world, node), GPU)
    node.overcounted.append(Grant("train", GPU))
    world.orphan(node, GPU)
    for _ in range(60):
        busy.says = replace(busy.says, tasks_run=busy.says.tasks_run + 1)
        status = await world.run(5)
    assert total(status.leaked)["GPU"] == 1


async def test_a_leak_that_leaves_an_unexplained_amount_keeps_its_age(world):
    # This node is younger than the head, so the named leak gets the long grace period.
    node = world.add_node(started=10**6)
    big(world, node)
    idle = world.idle_worker(node)
    node.lost.append({"licence": 1})
    orphan = world.orphan(node, GPU)
    assert total((await world.run(300)).leaked)["GPU"] == 1

    # Without the idle worker, the stale lease can be named. The licence stays unexplained.
    world.end(idle)
    while orphan.alive:
        status = await world.run(1)
        is_reported = total(status.leaked).get("GPU") == 1
        assert is_reported or not status.complete or not orphan.alive
