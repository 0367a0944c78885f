"""Tests that the page's server lets in only the holder of its link, and only reads."""

import asyncio
import logging
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest
from aiohttp import web

from lease_reaper.model.errors import UsageError
from lease_reaper.page import server as page_server
from lease_reaper.page.server import serving

SECRET = "the fleet"


async def secret(_):
    return web.Response(text=SECRET)


async def broken(_):
    raise RuntimeError("a bug")


@pytest.fixture
async def server():
    async with serving({"": secret, "broken": broken}) as started:
        yield started


async def fetch(url, method="GET", **options):
    async with aiohttp.request(method, url, allow_redirects=False, **options) as reply:
        return reply.status, await reply.text(), reply.headers


async def test_it_listens_only_on_loopback(server):
    port = urlsplit(server.link).port
    sockets = (x for x in psutil.Process().net_connections() if x.status == psutil.CONN_LISTEN)
    assert [x.laddr.ip for x in sockets if x.laddr.port == port] == ["127.0.0.1"]


async def test_only_the_token_of_this_run_opens_the_page(server):
    assert (await fetch(server.link))[:2] == (200, SECRET)
    origin, token = server.link[:-1].rsplit("/", 1)
    async with serving({}) as another:
        other_token = urlsplit(another.link).path
    for path in ("/", "//", other_token, f"/{token[:-1]}/", f"/{token}x/", f"/?{token}", "/é/"):
        status, text, _ = await fetch(origin + path)
        assert status == 403, path
        assert "Open the link that `lease-reaper ui` printed" in text


@pytest.mark.parametrize("host", ["example.com:{}", "localhost:{}", "127.0.0.1", "127.0.0.1:1"])
async def test_a_request_for_another_host_is_refused_although_it_has_the_token(server, host):
    headers = {"Host": host.format(urlsplit(server.link).port)}
    assert (await fetch(server.link, headers=headers))[0] == 403


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
async def test_only_get_is_answered(server, method):
    assert (await fetch(server.link, method))[0] == 405


async def test_every_reply_has_a_strict_policy_and_no_cookie(server):
    for url in (server.link, f"{server.link}broken", f"{server.link[:-2]}/"):
        headers = (await fetch(url))[2]
        policy = headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none';")
        assert "frame-ancestors 'none'" in policy
        assert not any(word in policy for word in ("unsafe", "http", "*"))
        assert (headers["Referrer-Policy"], headers["Cache-Control"]) == ("no-referrer", "no-store")
        assert "Set-Cookie" not in headers


async def test_the_link_for_a_browsers_command_line_works_once_and_not_late(server, monkeypatch):
    once = server.one_time_link()
    assert urlsplit(server.link).path not in once
    assert (await fetch(once))[2]["Location"] == server.link
    assert (await fetch(once))[0] == 403
    monkeypatch.setattr(page_server, "_ONE_TIME_LINK_SECONDS", -1)
    assert (await fetch(server.one_time_link()))[0] == 403


async def test_neither_a_malformed_request_nor_a_bug_logs_the_token(server, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    link = urlsplit(server.link)
    reader, writer = await asyncio.open_connection(link.hostname, link.port)
    writer.write(f"GET {link.path} NOT-HTTP\r\n\r\n".encode())
    assert b" 400 " in await reader.read()
    writer.close()
    assert (await fetch(f"{server.link}broken"))[0] == 500
    logged = caplog.text + "".join(capsys.readouterr())
    assert "a bug" in logged
    assert link.path.strip("/") not in logged


async def test_a_port_that_is_taken_gives_a_clear_error(server):
    with pytest.raises(UsageError, match="Choose another --port"):
        async with serving({}, urlsplit(server.link).port):
            pass
