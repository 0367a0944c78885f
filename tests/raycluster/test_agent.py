"""Tests the fetching of dumps, from a local server that serves a real dump or a fault."""

import asyncio
import time
from email.utils import formatdate

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.raycluster.agent import DumpReader, FetchedDump, download
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.dump import LARGEST_DUMP_BYTES
from lease_reaper.raycluster.dump_timing import DumpTiming
from lease_reaper.runtime import clock
from tests.raycluster.test_dump import NEWEST


def numbered_dump(number):
    """Return a valid dump that differs from the dump for any other number."""
    return NEWEST.rstrip() + str(number).encode()


def replaying(*replies):
    """Return a route that gives or raises each reply in turn, and then repeats the last reply."""
    left = list(replies)

    async def route():
        reply = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(reply, Exception):
            raise reply
        return reply

    return route


def reader_of(routes):
    return DumpReader(routes, DumpTiming(10, 0))


async def fetch(answer):
    requests = []

    async def handle(request):
        requests.append(request)
        return answer

    app = web.Application()
    app.router.add_get("/{any}", handle)
    async with TestServer(app) as server, aiohttp.ClientSession() as http:
        try:
            url = str(server.make_url("/dump"))
            return await download(http, url, "The agent", Credentials("sesame"), "agent")
        finally:
            assert [each.headers["Authorization"] for each in requests] == ["Bearer sesame"]


@pytest.mark.parametrize(("tag", "fraction"), [("{:x}-7a", 0.25), ("7a-7a", 0), ("a hash", 0)])
async def test_a_dumps_write_time_comes_from_the_http_headers(tag, fraction):
    written = int(time.time()) - 7
    headers = {"Last-Modified": formatdate(written, usegmt=True)}
    headers["ETag"] = f'"{tag.format(written * 10**9 + 250_000_000)}"'
    fetched = await fetch(web.Response(body=NEWEST, headers=headers))
    assert fetched.content == NEWEST
    assert fetched.times[0] - written == pytest.approx(fraction, abs=0.001)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda: web.Response(status=302, headers={"Location": "/elsewhere"}), Cause.UNREACHABLE),
        (lambda: web.Response(status=404), Cause.UNREACHABLE),
        (lambda: web.Response(status=403), Cause.UNAUTHENTICATED),
        (lambda: web.Response(body=bytes(LARGEST_DUMP_BYTES + 1)), Cause.TOO_LARGE),
    ],
)
async def test_a_bad_http_reply_gets_its_cause_and_no_redirect_is_followed(answer, cause):
    with pytest.raises(ReadError) as refused:
        await fetch(answer())
    assert refused.value.cause is cause
    assert "sesame" not in str(refused.value)


@pytest.mark.looptime
class TestReader:
    async def test_a_dumps_age_is_right_even_if_the_nodes_clock_is_wrong(self):
        dump = await reader_of([replaying(FetchedDump(NEWEST, (93, 100)))]).read()
        assert clock.now() - dump.written == pytest.approx(7, abs=0.01)

    async def test_an_empty_dump_is_fetched_again(self):
        route = replaying(FetchedDump(b"", (100, 100)), FetchedDump(NEWEST, (100, 100)))
        assert (await reader_of([route]).read()).leases

    async def test_a_dump_that_stays_empty_is_an_error(self):
        with pytest.raises(ReadError, match="cut short"):
            await reader_of([replaying(FetchedDump(b"", None))]).read()

    async def test_with_the_agent_down_a_relayed_dump_is_used_once_it_changes(self):
        agent = replaying(ReadError(Cause.UNREACHABLE, "down"))
        relay = replaying(
            *[FetchedDump(numbered_dump(1), None)] * 4, FetchedDump(numbered_dump(2), None)
        )
        began = clock.now()
        dump = await reader_of([agent, relay]).read()
        assert dump.written - began == pytest.approx(4, abs=0.01)

    async def test_a_relayed_dump_that_never_changes_is_outdated(self):
        with pytest.raises(ReadError) as refused:
            await reader_of([replaying(FetchedDump(NEWEST, None))]).read()
        assert refused.value.cause is Cause.OUTDATED

    async def test_a_dump_that_is_read_again_keeps_its_age(self):
        reader = reader_of(
            [replaying(FetchedDump(numbered_dump(1), None), FetchedDump(numbered_dump(2), None))]
        )
        first = await reader.read()
        await asyncio.sleep(100)
        assert (await reader.read()).written == first.written
