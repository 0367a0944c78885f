"""Reads the GCS's counters of its own outgoing calls, from gRPC's read-only channelz service."""

from collections import defaultdict
from typing import Any, NamedTuple
from urllib.parse import unquote

from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.replies import Channel, Link
from lease_reaper.raycluster.rpc import RpcClient, name_of

_LIST_CHANNELS = "grpc.channelz.v1.Channelz/GetTopChannels"


class _ChannelRow(NamedTuple):
    """One channel as channelz lists it. Both times are on the GCS's clock."""

    id: int
    target: str
    channel: Channel
    # It has no connection and no call, and is not trying to connect.
    is_unused: bool
    last_call: float
    # None if the GCS keeps no trace of the channel's states.
    last_state_change: float | None


async def read_links(gcs: RpcClient) -> dict[str, Link]:
    """The GCS's links to other servers, by `HOST:PORT`. Empty if it does not serve channelz."""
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
    return [_row(channel) for channel in reply.channel], reply.end


def _row(message: Any) -> _ChannelRow:
    data, channel_id = message.data, message.ref.channel_id
    state = name_of(data.state, "state")
    # A subchannel is one connection. A channel that names several is not taken to share any.
    subchannels = [each.subchannel_id for each in message.subchannel_ref]
    connection = subchannels[0] if len(subchannels) == 1 else channel_id
    # These are the channel's counts. The socket's own count of successes lags on old Ray.
    channel = Channel(
        connection=connection if state == "READY" else None,
        state_changes=data.trace.num_events_logged,
        started=data.calls_started,
        succeeded=data.calls_succeeded,
        failed=data.calls_failed,
    )
    return _ChannelRow(
        id=channel_id,
        # Newer versions of Ray put `dns:///` in front.
        target=unquote(data.target).rpartition("/")[2],
        channel=channel,
        is_unused=state in ("IDLE", "UNKNOWN") and not channel.open_calls,
        last_call=_seconds(data.last_call_started_timestamp),
        last_state_change=max((_seconds(x.timestamp) for x in data.trace.events), default=None),
    )


def _link(rows: list[_ChannelRow]) -> Link:
    # The GCS calls each raylet every second, so its latest call tells the time on its clock.
    now = max(row.last_call for row in rows)
    age = min(now - (row.last_state_change or now) for row in rows)
    return Link({row.id: row.channel for row in rows if not row.is_unused}, age)


def _seconds(timestamp: Any) -> float:
    return float(timestamp.seconds + timestamp.nanos / 1e9)
