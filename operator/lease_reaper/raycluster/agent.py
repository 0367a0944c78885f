"""Fetches a raylet's dump over HTTP, and works out how old the dump is.

The dump normally comes from the dashboard agent on the raylet's node. If the agent cannot be
reached, the head's dashboard can relay the file. Each way to get a dump is called a "route".
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import NamedTuple

import aiohttp

from lease_reaper.model.dump import Dump, oldest_dump
from lease_reaper.model.errors import Cause, GcsError, ReadError
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.dump import LARGEST_DUMP_BYTES, TornDump, parse_dump
from lease_reaper.raycluster.dump_timing import DumpTiming
from lease_reaper.runtime import clock

_ATTEMPTS_FOR_A_TORN_DUMP = 3
# The agent builds the ETag from the file's modification time in nanoseconds and the file's size,
# both in hex.
_ETAG = re.compile(r'"([0-9a-f]{1,17})-[0-9a-f]+"')


class FetchedDump(NamedTuple):
    """The bytes of a dump as a route delivered them, before they are parsed."""

    content: bytes
    # When the file was written and when it was read, both by the node's own clock. None if the
    # route does not say.
    times: tuple[float, float] | None


Route = Callable[[], Awaitable[FetchedDump]]


def dump_too_large() -> ReadError:
    return ReadError(
        Cause.TOO_LARGE, f"The raylet's dump is larger than {LARGEST_DUMP_BYTES >> 20} MiB."
    )


async def download(
    http: aiohttp.ClientSession, url: str, server: str, credentials: Credentials, authority: str
) -> FetchedDump:
    """Download a dump. `server` names the server in errors, and `authority` is the Host header."""
    headers = {**credentials.headers, "host": authority}
    try:
        # Following a redirect would send the cluster's token to another server.
        async with http.get(url, headers=headers, allow_redirects=False) as reply:
            if reply.status in (401, 403):
                raise ReadError(Cause.UNAUTHENTICATED, credentials.refused_by(server))
            if reply.status != 200:
                message = f"{server} answers HTTP {reply.status} for debug_state.txt."
                raise ReadError(Cause.UNREACHABLE, message)
            content = bytearray()
            async for chunk in reply.content.iter_any():
                content += chunk
                if len(content) > LARGEST_DUMP_BYTES:
                    raise dump_too_large()
            return FetchedDump(bytes(content), _write_and_read_times(reply))
    except aiohttp.ClientPayloadError:
        raise TornDump from None
    except (aiohttp.ClientError, TimeoutError) as error:
        fault = "did not answer in time" if isinstance(error, TimeoutError) else "cannot be reached"
        cure = "Check that it runs (it needs ray[default]) and that no firewall is in the way."
        raise ReadError(Cause.UNREACHABLE, f"{server} {fault}. {cure}") from None


def _write_and_read_times(reply: aiohttp.ClientResponse) -> tuple[float, float] | None:
    """Return when the file was written and when it was served, or None if a header is missing."""
    try:
        written, read = (_unix_time(reply.headers[name]) for name in ("Last-Modified", "Date"))
    except (KeyError, ValueError):
        return None
    # `Last-Modified` has only whole seconds. Use the exact time in the ETag if the two agree.
    tag = _ETAG.fullmatch(reply.headers.get("ETag", ""))
    exact = int(tag[1], 16) / 1e9 if tag else 0
    return exact if abs(exact - written) <= 1 else written, read


# The thousands of replies in one scan have only a few different dates, so cache the parsing.
@lru_cache(maxsize=64)
def _unix_time(http_date: str) -> float:
    return parsedate_to_datetime(http_date).timestamp()


class DumpReader:
    """Reads and parses one node's dumps, through the first route that can be reached."""

    def __init__(self, routes: Sequence[Route], timing: DumpTiming) -> None:
        self._routes = list(routes)
        self._timing = timing
        self._last: Dump | None = None

    async def read(self) -> Dump:
        """Return the node's current dump. If all routes fail, raise the first route's error."""
        first_error = None
        for route in list(self._routes):
            try:
                dump = await self._read(route)
            except GcsError:
                raise
            except ReadError as error:
                if error.cause is not Cause.UNREACHABLE:
                    raise first_error or error from None
                first_error = first_error or error
            else:
                # Try this route first next time, instead of waiting for a dead agent again.
                self._routes.sort(key=lambda each: each is not route)
                self._last = dump
                return dump
        assert first_error
        raise first_error

    async def _read(self, route: Route) -> Dump:
        dump, times = await self._fetch_complete_dump(route)
        if self._last and dump.digest == self._last.digest:
            return self._last
        if times:
            return self._timing.stamped(dump, *times)
        if self._last is None:
            dump = await self._wait_for_next_dump(dump, route)
        return self._timing.just_written(dump)

    async def _wait_for_next_dump(self, first: Dump, route: Route) -> Dump:
        """Poll until the dump differs from `first`, and return the new dump.

        The dashboard's relay does not say how old a dump is. A dump is known to be recent only once
        it has been seen to change.
        """
        period = self._timing.period
        deadline = clock.now() + oldest_dump(period) - period / 2
        while clock.now() < deadline:
            await asyncio.sleep(period / 10)
            dump, _ = await self._fetch_complete_dump(route)
            if dump.digest != first.digest:
                return dump
        message = "The raylet's dump does not change. Check that the raylet is running."
        raise ReadError(Cause.OUTDATED, message)

    async def _fetch_complete_dump(self, route: Route) -> tuple[Dump, tuple[float, float] | None]:
        """Fetch and parse a dump. Try again if the raylet was in the middle of writing the file."""
        for attempt in range(_ATTEMPTS_FOR_A_TORN_DUMP):
            await asyncio.sleep(0.1 * attempt)
            try:
                fetched = await route()
                return parse_dump(fetched.content, self._last), fetched.times
            except TornDump:
                continue
        raise TornDump
