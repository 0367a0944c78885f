"""Tests of the accountant, beside a scanner, on the model of Ray."""

import asyncio
import contextlib

import pytest

from lease_reaper.account.states import gpus_by_state
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.policy import Mode, Policy
from lease_reaper.model.tuning import Tuning
from lease_reaper.runtime import tasks
from lease_reaper.scanner.accountant import Accountant

pytestmark = pytest.mark.looptime


@contextlib.asynccontextmanager
async def accounting(world):
    world.policy = Policy(Mode.AUDIT)
    world.start()
    accountant = Accountant(world.connect, Tuning(), 60, world.scanner.status)
    task = asyncio.create_task(accountant.run())
    yield accountant
    await tasks.cancel(task)


def states(accountant):
    return {k: x for k, x in gpus_by_state(accountant.latest.nodes).items() if x}


async def test_a_leak_shows_once_the_scanner_reports_it(world, node):
    async with accounting(world) as accountant:
        await asyncio.sleep(20)
        assert states(accountant) == {"free": 2}
        world.orphan(node)
        await asyncio.sleep(130)
        [finding] = world.scanner.status().findings
        [holder] = [x for each in accountant.latest.nodes for x in each.holders]
        assert (holder.kind, holder.id) == (finding.kind.name, finding.subject)
        assert states(accountant) == {"free": 1, "leaked": 1}


async def test_a_node_that_cannot_be_read_is_uninspected(world, node):
    async with accounting(world) as accountant:
        node.fault = ReadError(Cause.UNREACHABLE, "It cannot be reached.")
        await asyncio.sleep(70)
        assert states(accountant) == {"free": 1, "uninspected": 1}


async def test_the_account_is_an_error_while_the_gcs_is_down_and_then_returns(world, node):
    async with accounting(world) as accountant:
        await asyncio.sleep(20)
        world.gcs_is_up = False
        world.break_connection()
        await asyncio.sleep(1)
        assert (accountant.latest.complete, accountant.latest.nodes) == (False, ())
        world.gcs_is_up = True
        await asyncio.sleep(30)
        assert states(accountant) == {"free": 2}


async def test_a_node_that_the_scanner_has_not_inspected_is_uninspected(world, node):
    """The accountant can read the node, but judges nothing, so the node may hide a leak."""
    async with accounting(world) as accountant:
        await asyncio.sleep(20)
        await world.scanner.stop()
        world.add_node()
        await asyncio.sleep(20)
        assert states(accountant) == {"free": 2, "uninspected": 1}


async def test_it_asks_no_old_raylet_whose_answer_would_make_a_frozen_worker_unkillable(
    world, node
):
    world.is_old, frozen = True, world.orphan(node)
    frozen.answers = False
    world.before["node_stats"].append(lambda: setattr(frozen, "given_up_on", True))
    async with accounting(world) as accountant:
        world.policy = Policy(Mode.ENFORCE, reap_unresponsive_workers=True)
        await world.run(100)
        assert states(accountant)["leaked"] == 1
        await world.run(300)
    assert not frozen.alive
