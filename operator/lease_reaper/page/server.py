"""Serves the page to the one person who has its link.

Other users of the machine can connect to a loopback port, and so can any web site that the user has
open. A random token in the path keeps both out. The check of `Host` also stops a site whose name
has been pointed at 127.0.0.1. No cookie is set, because a browser would send it to every port.
"""

import contextlib
import logging
import secrets
import socket
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from aiohttp import web

from lease_reaper.model.errors import UsageError
from lease_reaper.page.assets import CONTENT_SECURITY_POLICY
from lease_reaper.runtime import clock

Route = Callable[[web.BaseRequest], Awaitable[web.Response]]

_HOST = "127.0.0.1"
# How long a browser may take to start and to ask for its one-time link.
_ONE_TIME_LINK_SECONDS = 120
_HEADERS = {
    "Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; connect-src 'self'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_REFUSAL = "Open the link that `lease-reaper ui` printed. Each run of the command has a new link."


class PageServer:
    """Checks each request, and passes it to the route that its path names after the token."""

    def __init__(self, routes: Mapping[str, Route], port: int) -> None:
        self._routes = routes
        self._host = f"{_HOST}:{port}"
        self._token = secrets.token_urlsafe(24)
        self._one_time_token, self._one_time_deadline = "", 0.0

    @property
    def link(self) -> str:
        return f"http://{self._host}/{self._token}/"

    def one_time_link(self) -> str:
        """A link for a browser's command line, which every user of the machine can read.

        It leads to the real link once, and is worthless afterwards.
        """
        self._one_time_token = secrets.token_urlsafe(24)
        self._one_time_deadline = clock.now() + _ONE_TIME_LINK_SECONDS
        return f"http://{self._host}/{self._one_time_token}/"

    async def answer(self, request: web.BaseRequest) -> web.Response:
        try:
            response = await self._route(request)
        except Exception:
            traceback.print_exc()
            text = "This is a bug. Please report it, with the lines that `lease-reaper ui` printed."
            response = web.Response(status=500, text=text)
        response.headers.update(_HEADERS)
        return response

    async def _route(self, request: web.BaseRequest) -> web.Response:
        token, slash, path = request.rel_url.raw_path.removeprefix("/").partition("/")
        if request.headers.get("Host") != self._host:
            return web.Response(status=403, text=_REFUSAL)
        if request.method != "GET":
            return web.Response(status=405, text="The page only reads.", headers={"Allow": "GET"})
        if clock.now() < self._one_time_deadline and _is_same(token, self._one_time_token):
            self._one_time_deadline = 0
            return web.Response(status=303, headers={"Location": self.link})
        if not _is_same(token, self._token):
            return web.Response(status=403, text=_REFUSAL)
        if not slash or path not in self._routes:
            return web.Response(status=303, headers={"Location": self.link})
        return await self._routes[path](request)


def _is_same(given: str, token: str) -> bool:
    return given.isascii() and secrets.compare_digest(given, token)


@contextlib.asynccontextmanager
async def serving(routes: Mapping[str, Route], port: int = 0) -> AsyncIterator[PageServer]:
    """Serve the routes on loopback during the block. Port 0 means any free port."""
    try:
        listening = socket.create_server((_HOST, port))
    except OSError as error:
        cure = "Choose another --port, or leave the flag out."
        raise UsageError(f"Cannot listen on {_HOST}:{port}: {error.strerror}. {cure}") from None
    server = PageServer(routes, listening.getsockname()[1])
    # aiohttp logs the first line of a malformed request, and that line may have the token.
    silent = logging.getLogger(f"{__name__}.aiohttp")
    silent.disabled = True
    handler = web.Server(server.answer, access_log=None, logger=silent)
    runner = web.ServerRunner(handler, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listening).start()
        yield server
    finally:
        await runner.cleanup()
