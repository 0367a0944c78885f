"""Carries connections from a laptop to a cluster's pods, through the API server's port forwarding.

Ray's ports are random, and each node has several. So this is an HTTP proxy on loopback, which gRPC
and aiohttp both know how to use. Addresses, TLS names and error messages then stay what they are
inside the cluster. It takes a password that only this process knows, and reaches only the pods of
the one RayCluster.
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

# Each message begins with its channel. The first on a channel only repeats the port.
_DATA, _ERRORS = b"\x00", b"\x01"
_CHUNK = 1 << 16


class Tunnel:
    """`serve` gives the proxy's URL."""

    def __init__(self, api: Api, hosts: PodHosts) -> None:
        self._api = api
        self._hosts = hosts
        self._login = f"reaper:{secrets.token_hex(16)}"
        self._connections: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        # gRPC would go round the proxy for what `no_proxy` lists, as it often does pods' addresses.
        os.environ["no_grpc_proxy"] = ""  # noqa: SIM112
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        try:
            yield f"http://{self._login}@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()
            await tasks.cancel(*self._connections)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._carry(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Whatever goes wrong closes the connection, and its client reports that."""
        failures = (ApiError, OSError, EOFError, ValueError, asyncio.LimitOverrunError)
        with contextlib.closing(writer), contextlib.suppress(*failures, aiohttp.ClientError):
            request, *headers = (await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")
            method, target, version = request.decode().split(" ")
            url = urlsplit(target if "://" in target else f"//{target}")
            address = Address(url.hostname or "", url.port or 80)
            pods = self._hosts.at(address.host)
            if not (pods and self._is_ours(headers)):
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

    def _is_ours(self, headers: list[bytes]) -> bool:
        wanted = b"Basic " + base64.b64encode(self._login.encode())
        given = (x.partition(b":")[2].strip() for x in headers if x.lower().startswith(b"proxy-"))
        return any(secrets.compare_digest(each, wanted) for each in given)


async def _splice(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    stream: aiohttp.ClientWebSocketResponse,
) -> None:
    """Until either side closes."""

    async def send() -> None:
        while data := await reader.read(_CHUNK):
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
