"""The GCS's counters of its calls to a raylet, on replies that were recorded from real Ray."""

from dataclasses import replace

import pytest

from lease_reaper.model.errors import GcsError

LIST_CHANNELS = "grpc.channelz.v1.Channelz/GetTopChannels"


@pytest.fixture
def page(replay):
    [page] = replay.replies("GetTopChannels")
    return page


@pytest.fixture
def recorded(page, node):
    """What channelz says of the channels to the worker node's raylet. A test may change it."""
    channels = [x["data"] for x in page["channel"]]
    return [x for x in channels if x["target"].endswith(f":{node.raylet_port}")]


@pytest.fixture
def read_link(client, node):
    async def read():
        return (await client.links())[node.raylet_address]

    return read


async def test_polls_and_grants_share_one_connection_and_a_pending_actor_is_an_open_call(
    replay, read_link, recorded
):
    link = await read_link()
    channels = link.channels.values()
    assert len(channels) == (1 if replay.is_old else 2)
    assert len({each.connection for each in channels}) == 1
    assert link.is_settled
    assert link.successes == sum(int(each["calls_succeeded"]) for each in recorded)
    assert sum(each.open_calls for each in channels) == 1


async def test_a_failed_call_is_no_longer_open(read_link, recorded):
    for each in recorded:
        each |= {"calls_started": "9", "calls_succeeded": "5", "calls_failed": "3"}
    assert {each.open_calls for each in (await read_link()).channels.values()} == {1}


@pytest.mark.parametrize("state", ["CONNECTING", "TRANSIENT_FAILURE", "IDLE"])
async def test_a_channel_with_an_open_call_and_no_connection_is_not_settled(
    read_link, recorded, state
):
    recorded[0] |= {"state": {"state": state}, "calls_started": "100000"}
    assert not (await read_link()).is_settled


async def test_a_new_connection_is_noticed_and_is_not_settled(read_link, recorded):
    before, trace = await read_link(), recorded[0]["trace"]
    now = max(each["last_call_started_timestamp"] for each in recorded)
    trace["events"].append({"description": "Channel state change to READY", "timestamp": now})
    trace["num_events_logged"] = str(int(trace["num_events_logged"]) + 1)
    after = await read_link()
    assert after.connections != before.connections
    assert not after.is_settled


async def test_a_link_without_a_trace_is_not_settled_because_it_could_hide_a_new_connection(
    read_link, recorded
):
    del recorded[0]["trace"]
    assert not (await read_link()).is_settled


async def test_an_ipv6_address_is_matched(client, node, recorded):
    recorded[0]["target"] = f"dns:///%5Bfd00::3%5D:{node.raylet_port}"
    assert replace(node, address="fd00::3").raylet_address in await client.links()


async def test_every_page_of_the_list_of_channels_is_read(replay, client, facts, page):
    whole = await client.links()
    first, *rest = page["channel"]
    page |= {"channel": [first], "end": False}
    request = {"start_channel_id": str(int(first["ref"]["channel_id"]) + 1)}
    replay.add(facts["gcs"], LIST_CHANNELS, request, {"channel": rest, "end": True})
    assert await client.links() == whole


async def test_a_list_that_stops_before_its_end_is_a_failed_read(client, page):
    page |= {"channel": [], "end": False}
    with pytest.raises(GcsError, match="cut the list"):
        await client.links()
