"""Connects a command on a user's machine to a cluster's pods, through Kubernetes port forwarding.

Each Ray node listens on several random ports, so they cannot be forwarded in advance. Instead, this
module runs an HTTP proxy on loopback, which both gRPC and aiohttp can use. Addresses, TLS names and
error messages then stay the same as inside the cluster.

The proxy requires a password that only this process knows, and connects only to the pods of one
RayCluster.
"""

import asyncio
import base64
import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import aiohttp

from lease_reaper.kube.api import Api, ApiError
from lease_reaper.kube.hosts import PodHosts
from lease_reaper.raycluster.address import Address
from lease_reaper.runtime import tasks

# Each WebSocket message begins with a byte that names its channel. The first message on a channel
# then has the two bytes of the port number, which are not data.
_DATA, _ERRORS = b"\x00", b"\x01"
_CHUNK_BYTES = 1 << 16


class Tunnel:
    """An HTTP proxy on loopback that forwards each connection through the API server."""

    def __init__(self, api: Api, hosts: PodHosts) -> None:
        self._api = api
        self._hosts = hosts
        self._login = f"reaper:{secrets.token_hex(16)}"
        self._connections: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        """Run the proxy, and yield its URL with the password in it."""
        # gRPC would bypass the proxy for hosts in `no_proxy`, which often covers pod addresses.
        os.environ["no_grpc_proxy"] = ""  # noqa: SIM112
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        try:
            yield f"http://{self._login}@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()
            await tasks.cancel(*self._connections)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._forward(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one connection. Any failure closes it, and the client then reports the error."""
        failures = (ApiError, OSError, EOFError, ValueError, asyncio.LimitOverrunError)
        with contextlib.closing(writer), contextlib.suppress(*failures, aiohttp.ClientError):
            request, *headers = (await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")
            method, target, version = request.decode().split(" ")
            url = urlsplit(target if "://" in target else f"//{target}")
            address = Address(url.hostname or "", url.port or 80)
            pods = self._hosts.at(address.host)
            if not (pods and self._has_password(headers)):
                writer.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
                return
            async with self._api.forward(pods[0].namespace, pods[0].name, address.port) as stream:
                if method == "CONNECT":
                    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    path = url._replace(scheme="", netloc="").geturl()
                    kept = (x for x in headers if not x.lower().startswith(b"proxy-"))
                    line = f"{method} {path} {version}".encode()
                    await stream.send_bytes(_DATA + b"\r\n".join([line, *kept]))
                await _splice(reader, writer, stream)

    def _has_password(self, headers: list[bytes]) -> bool:
        wanted = b"Basic " + base64.b64encode(self._login.encode())
        given = (x.partition(b":")[2].strip() for x in headers if x.lower().startswith(b"proxy-"))
        return any(secrets.compare_digest(each, wanted) for each in given)


async def _splice(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    stream: aiohttp.ClientWebSocketResponse,
) -> None:
    """Copy data in both directions until either side closes."""

    async def send() -> None:
        while data := await reader.read(_CHUNK_BYTES):
            await stream.send_bytes(_DATA + data)

    async def receive() -> None:
        opened = set()
        async for message in stream:
            if message.type is not aiohttp.WSMsgType.BINARY:
                return
            channel, data = message.data[:1], message.data[1:]
            if channel not in opened:
                opened.add(channel)
                data = data[2:]
            if data and channel == _ERRORS:
                return
            writer.write(data)
            await writer.drain()

    both = [asyncio.create_task(send()), asyncio.create_task(receive())]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in both:
            task.cancel()
        await asyncio.gather(*both, return_exceptions=True)
