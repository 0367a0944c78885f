"""Tests of bundles that outlive their placement group, on the model."""

import pytest

from lease_reaper.kinds.registry import REMOTE_KINDS
from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.facts import Bundle
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Policy
from tests.support.model import GPU

pytestmark = pytest.mark.looptime

LONG = 1000


async def test_only_the_removed_groups_bundle_is_released(world, node):
    (removed, _), (live, _) = world.group(node, state="REMOVED"), world.group(node)
    status = await world.run(LONG)
    assert (world.releases, list(node.bundles)) == ([removed], [live])
    assert (world.reclaimed_gpus, status.complete) == (1, True)


async def test_a_sidecar_that_takes_over_checks_a_busy_bundle_at_once(world, node):
    world.policy = Policy(delegated=REMOTE_KINDS)
    world.healthy_actor(node, resources=world.group(node, state="REMOVED")[1])
    await world.run(62, check_interval=5)
    world.policy = Policy()
    assert not (await world.run(20)).complete
    await world.run(60)
    assert world.outcomes == [(Outcome.HELD, Hold.WORK_INSIDE)]


async def test_an_audit_releases_nothing(world, node):
    world.policy = Policy()
    world.group(node, state="REMOVED")
    await world.run(LONG)
    assert (world.releases, world.outcomes) == ([], [(Outcome.WOULD_REAP, None)])


@pytest.mark.parametrize(
    "hold", [Hold.WORK_INSIDE, Hold.NO_GCS_ROW, Hold.GROUP_NOT_REMOVED, Hold.UNSUPPORTED_CALL]
)
async def test_a_bundle_that_cannot_safely_be_released_is_held_with_the_reason(world, node, hold):
    group_id, inside = world.group(node, state="REMOVED")
    match hold:
        case Hold.WORK_INSIDE:
            world.healthy_actor(node, resources=inside)
        case Hold.NO_GCS_ROW:
            world.groups.clear()
        case Hold.GROUP_NOT_REMOVED:
            world.change_group(group_id, state="CREATED", bundles=[Bundle(0, "another", GPU)])
    world.is_old = hold is Hold.UNSUPPORTED_CALL
    await world.run(LONG)
    assert (world.releases, world.outcomes) == ([], [(Outcome.HELD, hold)])


async def test_work_that_is_placed_inside_after_the_last_dump_is_spared(world, node):
    _, inside = world.group(node, state="REMOVED")
    world.before["refresh"].append(lambda: world.healthy_actor(node, resources=inside))
    await world.run(LONG)
    assert world.releases == []


async def test_the_placement_groups_row_is_read_again_in_the_last_check(world, node):
    group_id, _ = world.group(node, state="REMOVED")
    world.before["refresh"].append(lambda: world.change_group(group_id, state="CREATED"))
    await world.run(LONG)
    assert world.releases == []


@pytest.mark.parametrize("state", ["PENDING", "PREPARED", "RESCHEDULING"])
async def test_a_placement_group_that_is_being_placed_is_no_finding(world, node, state):
    world.change_group(world.group(node)[0], state=state, bundles=[Bundle(0, None, GPU)])
    await world.run(LONG)
    assert world.events == []


async def test_a_placement_group_that_is_removed_between_two_dumps_is_no_finding(world, node):
    world.group(node, state="REMOVED")
    world.before["placement_group"].append(node.bundles.clear)
    await world.run(LONG)
    assert world.events == []


async def test_an_unreadable_placement_group_makes_the_scan_incomplete_and_stops_no_reap(
    world, node
):
    def fail():
        raise GcsError(Cause.UNREACHABLE, "The GCS did not answer in time.")

    world.group(node)
    orphan = world.orphan(node)
    world.before["placement_group"] += [fail] * 1000
    status = await world.run(200)
    assert (orphan.alive, status.complete) == (False, False)
