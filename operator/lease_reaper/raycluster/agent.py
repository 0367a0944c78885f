"""Fetches a node's dump from its dashboard agent or, failing that, through the head's dashboard."""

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
# The agent makes it of the file's time in nanoseconds, and its size.
_ETAG = re.compile(r'"([0-9a-f]{1,17})-[0-9a-f]+"')


class FetchedDump(NamedTuple):
    """A dump's bytes, as one route has delivered them."""

    content: bytes
    # By the node's own clock: when the file was written, and when it was read.
    times: tuple[float, float] | None


Route = Callable[[], Awaitable[FetchedDump]]


def dump_too_large() -> ReadError:
    return ReadError(
        Cause.TOO_LARGE, f"The raylet's dump is larger than {LARGEST_DUMP_BYTES >> 20} MiB."
    )


async def download(
    http: aiohttp.ClientSession, url: str, server: str, credentials: Credentials, authority: str
) -> FetchedDump:
    headers = {**credentials.headers, "host": authority}
    try:
        # A redirect would take the token somewhere else.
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
    try:
        written, read = (_unix_time(reply.headers[name]) for name in ("Last-Modified", "Date"))
    except (KeyError, ValueError):
        return None
    # `Last-Modified` has only whole seconds.
    tag = _ETAG.fullmatch(reply.headers.get("ETag", ""))
    exact = int(tag[1], 16) / 1e9 if tag else 0
    return exact if abs(exact - written) <= 1 else written, read


# The thousands of replies of one scan have a few dates among them.
@lru_cache(maxsize=64)
def _unix_time(http_date: str) -> float:
    return parsedate_to_datetime(http_date).timestamp()


class DumpReader:
    """Reads one node's dumps, by the first route that works."""

    def __init__(self, routes: Sequence[Route], timing: DumpTiming) -> None:
        self._routes = list(routes)
        self._timing = timing
        self._last: Dump | None = None

    async def read(self) -> Dump:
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
                # Next time, do not wait for a dead agent before using what works.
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
        """The relay does not say how old a dump is. It is known to be new once it has changed."""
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
        for attempt in range(_ATTEMPTS_FOR_A_TORN_DUMP):
            await asyncio.sleep(0.1 * attempt)
            try:
                fetched = await route()
                return parse_dump(fetched.content, self._last), fetched.times
            except TornDump:
                continue
        raise TornDump
