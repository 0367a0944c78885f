"""Reads how many calls the GCS has made to each raylet, and how many of them were answered.

The counters come from channelz, a read-only debugging service that is built into gRPC. They show
whether a raylet's replies reach the GCS. That tells a stale lease from a healthy lease whose reply
is still on its way.
"""

from collections import defaultdict
from typing import Any, NamedTuple
from urllib.parse import unquote

from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.replies import Channel, Link
from lease_reaper.raycluster.rpc import RpcClient, name_of

_LIST_CHANNELS = "grpc.channelz.v1.Channelz/GetTopChannels"


class _ChannelRow(NamedTuple):
    """One gRPC channel as channelz lists it. Both times are by the GCS's clock."""

    id: int
    target: str
    channel: Channel
    # True if the channel has no connection and no open call, and is not trying to connect.
    is_unused: bool
    last_call: float
    # None if the GCS keeps no trace of the channel's states.
    last_state_change: float | None


async def read_links(gcs: RpcClient) -> dict[str, Link]:
    """Return the GCS's channels to each other server, by that server's `HOST:PORT`.

    The result is empty if the GCS does not serve channelz.
    """
    by_target: dict[str, list[_ChannelRow]] = defaultdict(list)
    next_id, count, is_last_page = 0, 0, not await gcs.offers(_LIST_CHANNELS)
    while not is_last_page:
        rows, is_last_page = await gcs.call(_LIST_CHANNELS, _read_page, 1, start_channel_id=next_id)
        for row in rows:
            by_target[row.target].append(row)
            next_id, count = row.id + 1, count + 1
        if not (rows or is_last_page):
            raise GcsError(Cause.PARTIAL, "The GCS cut the list of its gRPC channels short.")
        if count > (most := gcs.caller.limits.rows):
            raise GcsError(Cause.TOO_LARGE, f"The GCS has over {most:,} gRPC channels.")
    return {target: _link(rows) for target, rows in by_target.items()}


def _read_page(reply: Any) -> tuple[list[_ChannelRow], bool]:
    """Return the channels in one reply, and whether that reply is the last page."""
    return [_row(channel) for channel in reply.channel], reply.end


def _row(message: Any) -> _ChannelRow:
    data, channel_id = message.data, message.ref.channel_id
    state = name_of(data.state, "state")
    # A subchannel is one connection, which several channels may share. A channel with several
    # subchannels, or with none, is treated as having a connection of its own.
    subchannels = [each.subchannel_id for each in message.subchannel_ref]
    connection = subchannels[0] if len(subchannels) == 1 else channel_id
    # Use the channel's counters and not the socket's. On old versions of Ray, the socket's count of
    # successful calls lags behind.
    channel = Channel(
        connection=connection if state == "READY" else None,
        state_changes=data.trace.num_events_logged,
        started=data.calls_started,
        succeeded=data.calls_succeeded,
        failed=data.calls_failed,
    )
    return _ChannelRow(
        id=channel_id,
        # Newer versions of Ray put `dns:///` in front of the address.
        target=unquote(data.target).rpartition("/")[2],
        channel=channel,
        is_unused=state in ("IDLE", "UNKNOWN") and not channel.open_calls,
        last_call=_seconds(data.last_call_started_timestamp),
        last_state_change=max((_seconds(x.timestamp) for x in data.trace.events), default=None),
    )


def _link(rows: list[_ChannelRow]) -> Link:
    # The GCS calls each raylet every second, so the time of its latest call is close to the present
    # time on the GCS's clock.
    now = max(row.last_call for row in rows)
    age = min(now - (row.last_state_change or now) for row in rows)
    return Link({row.id: row.channel for row in rows if not row.is_unused}, age)


def _seconds(timestamp: Any) -> float:
    return float(timestamp.seconds + timestamp.nanos / 1e9)
