"""Fetches a node's dump from its dashboard agent or, failing that, through the head's dashboard."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import aiohttp

from lease_reaper.core.errors import Cause, GcsError, ReadError
from lease_reaper.core.facts import Dump
from lease_reaper.engine import clock
from lease_reaper.engine.node import oldest_dump
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.dump import LARGEST_DUMP, TornDump, parse_dump

_TRIES_IF_TORN = 3
# `Date` is cut to whole seconds, so our estimate of a node's clock wobbles by one.
_CLOCK_WOBBLE = 2


class Fetched(NamedTuple):
    content: bytes
    # By the node's own clock: when the file was written, and when it was read.
    times: tuple[float, float] | None


Route = Callable[[], Awaitable[Fetched]]


def too_large() -> ReadError:
    return ReadError(Cause.TOO_LARGE, f"Its dump is larger than {LARGEST_DUMP >> 20} MiB.")


async def download(
    http: aiohttp.ClientSession, url: str, server: str, credentials: Credentials
) -> Fetched:
    try:
        # A redirect would take the token somewhere else.
        async with http.get(url, headers=credentials.headers, allow_redirects=False) as reply:
            if reply.status in (401, 403):
                raise ReadError(Cause.UNAUTHENTICATED, credentials.refused_by(server))
            if reply.status != 200:
                message = f"{server} answers HTTP {reply.status} for debug_state.txt."
                raise ReadError(Cause.UNREACHABLE, message)
            content = bytearray()
            async for chunk in reply.content.iter_any():
                content += chunk
                if len(content) > LARGEST_DUMP:
                    raise too_large()
            return Fetched(bytes(content), _times(reply))
    except aiohttp.ClientPayloadError:
        raise TornDump from None
    except (aiohttp.ClientError, TimeoutError) as error:
        fault = "did not answer in time" if isinstance(error, TimeoutError) else "cannot be reached"
        cure = "Check that it runs (it needs ray[default]) and that no firewall is in the way."
        raise ReadError(Cause.UNREACHABLE, f"{server} {fault}. {cure}") from None


def _times(reply: aiohttp.ClientResponse) -> tuple[float, float] | None:
    try:
        written, read = (parsedate_to_datetime(reply.headers[h]) for h in ("Last-Modified", "Date"))
    except (KeyError, ValueError):
        return None
    return written.timestamp(), read.timestamp()


class DumpReader:
    """Reads one node's dumps, and works out when each was written, on our clock."""

    def __init__(self, routes: Sequence[Route], period: float) -> None:
        self._routes = list(routes)
        self._period = period
        self._offset: float | None = None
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
        dump, times = await self._whole(route)
        if self._last and dump.digest == self._last.digest:
            return self._last
        if times:
            written, read = times
            offset = clock.now() - read
            if self._offset is None or abs(offset - self._offset) > _CLOCK_WOBBLE:
                self._offset = offset
            return replace(dump, written=min(written + self._offset, clock.now() + _CLOCK_WOBBLE))
        if self._last is None:
            dump = await self._next_after(dump, route)
        return replace(dump, written=clock.now())

    async def _next_after(self, first: Dump, route: Route) -> Dump:
        """The relay does not say how old a dump is. It is known to be new once it has changed."""
        deadline = clock.now() + oldest_dump(self._period) - self._period / 2
        while clock.now() < deadline:
            await asyncio.sleep(self._period / 10)
            dump, _ = await self._whole(route)
            if dump.digest != first.digest:
                return dump
        message = "Its dump does not change. Check that the raylet is running."
        raise ReadError(Cause.OUTDATED, message)

    async def _whole(self, route: Route) -> tuple[Dump, tuple[float, float] | None]:
        for attempt in range(_TRIES_IF_TORN):
            await asyncio.sleep(0.1 * attempt)
            try:
                fetched = await route()
                return parse_dump(fetched.content), fetched.times
            except TornDump:
                continue
        raise TornDump
