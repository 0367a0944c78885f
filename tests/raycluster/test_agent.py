"""Fetching dumps, from a local server that replays a real one with faults."""

import asyncio
import time
from email.utils import formatdate

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from lease_reaper.core.errors import Cause, ReadError
from lease_reaper.engine import clock
from lease_reaper.raycluster.agent import DumpReader, Fetched, download
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.dump import LARGEST_DUMP
from tests.raycluster.test_dump import NEWEST


def nth(number):
    return NEWEST.rstrip() + str(number).encode()


def replaying(*replies):
    left = list(replies)

    async def route():
        reply = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(reply, Exception):
            raise reply
        return reply

    return route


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
            return await download(http, url, "Its agent", Credentials("sesame"))
        finally:
            assert [each.headers["Authorization"] for each in requests] == ["Bearer sesame"]


async def test_the_time_of_writing_comes_from_the_headers():
    written = int(time.time()) - 7
    headers = {"Last-Modified": formatdate(written, usegmt=True)}
    fetched = await fetch(web.Response(body=NEWEST, headers=headers))
    assert (fetched.content, fetched.times[0]) == (NEWEST, written)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda: web.Response(status=302, headers={"Location": "/elsewhere"}), Cause.UNREACHABLE),
        (lambda: web.Response(status=404), Cause.UNREACHABLE),
        (lambda: web.Response(status=403), Cause.UNAUTHENTICATED),
        (lambda: web.Response(body=bytes(LARGEST_DUMP + 1)), Cause.TOO_LARGE),
    ],
)
async def test_a_bad_answer_is_named_and_no_redirect_is_followed(answer, cause):
    with pytest.raises(ReadError) as refused:
        await fetch(answer())
    assert refused.value.cause is cause
    assert "sesame" not in str(refused.value)


@pytest.mark.looptime
class TestReader:
    async def test_a_node_whose_clock_is_wrong_still_gives_the_right_age(self):
        dump = await DumpReader([replaying(Fetched(NEWEST, (93, 100)))], 10).read()
        assert clock.now() - dump.written == pytest.approx(7, abs=0.01)

    async def test_an_empty_file_is_read_again(self):
        route = replaying(Fetched(b"", (100, 100)), Fetched(NEWEST, (100, 100)))
        assert (await DumpReader([route], 10).read()).leases

    async def test_a_file_that_stays_empty_is_an_error(self):
        with pytest.raises(ReadError, match="cut short"):
            await DumpReader([replaying(Fetched(b"", None))], 10).read()

    async def test_the_relay_stands_in_and_is_believed_once_the_dump_changes(self):
        agent = replaying(ReadError(Cause.UNREACHABLE, "down"))
        relay = replaying(*[Fetched(nth(1), None)] * 4, Fetched(nth(2), None))
        began = clock.now()
        dump = await DumpReader([agent, relay], 10).read()
        assert dump.written - began == pytest.approx(4, abs=0.01)

    async def test_a_relayed_dump_that_never_changes_is_outdated(self):
        with pytest.raises(ReadError) as refused:
            await DumpReader([replaying(Fetched(NEWEST, None))], 10).read()
        assert refused.value.cause is Cause.OUTDATED

    async def test_a_dump_that_is_read_again_keeps_its_age(self):
        reader = DumpReader([replaying(Fetched(nth(1), None), Fetched(nth(2), None))], 10)
        first = await reader.read()
        await asyncio.sleep(100)
        assert (await reader.read()).written == first.written
