"""Makes one gRPC call over plain HTTP/2, and yields the reply in chunks as the bytes arrive.

Ray sends each table as a single message, with no paging. The gRPC library holds three copies of a
message in memory before it returns any of it: 130 MiB for 100,000 dead workers. This module uses
HTTP/2 flow control instead, so that all but a small window of the reply stays on the server. Only
calls that change nothing are made this way.
"""

import asyncio
import base64
import contextlib
import os
import ssl
from collections.abc import AsyncGenerator, Awaitable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar
from urllib.parse import urlsplit

import grpc
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.credentials import Tls

T = TypeVar("T")

# This is Ray's own limit on a message, `max_grpc_message_size`.
LARGEST_REPLY_BYTES = 512 << 20
# How far the server may send ahead of what we have read. This allows 5 MiB per second over a link
# with a round trip of 100 ms.
_WINDOW_BYTES = 512 << 10
_CHUNK_BYTES = 64 << 10
# A gRPC message begins with a one-byte compression flag and a four-byte length.
_PREFIX_BYTES = 5
# The timeout restarts each time this many bytes have arrived. A single deadline for the whole call
# would include our own time for parsing, so a busy process would never finish a large table.
_PROGRESS_BYTES = 1 << 20
# Parsing takes most of the time. Reading more replies at once would not be faster, and would starve
# the process's other work.
_REPLIES_AT_ONCE = 2
# Once a call has spent this long in total waiting for its server, it frees its slot for the next
# call, and continues without a slot.
_SLOW_SERVER_SECONDS = 2
_STREAM_ID = 1
_STATUS_BY_NUMBER = {str(code.value[0]): code for code in grpc.StatusCode}


async def receive(
    address: Address,
    path: str,
    request: bytes,
    *,
    metadata: Sequence[tuple[str, str]],
    tls: Tls | None,
    proxy: str | None,
    timeout_seconds: float,
) -> AsyncGenerator[bytes]:
    """Send one request, and yield the bytes of the reply in chunks.

    A failure raises the same error as the gRPC library would. That can happen after some chunks
    have been yielded, so the reply is complete only if the generator ends without an error.
    """
    headers = [
        (":method", "POST"),
        (":scheme", "https" if tls else "http"),
        (":path", path),
        (":authority", address.authority),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
        *metadata,
    ]
    with _as_grpc_errors(), contextlib.ExitStack() as stack:
        loop = asyncio.get_running_loop()
        await _read_slots(loop).acquire()
        slot = stack.enter_context(contextlib.closing(_ReadSlot(loop)))
        now = loop.time
        deadline, next_progress = now() + timeout_seconds, _PROGRESS_BYTES
        async with asyncio.timeout_at(deadline):
            reader, writer = await slot.wait_for(_connect(address, tls, proxy, stack))
        connection, reply = _begin_call(headers, request), _Reply()
        while not reply.has_ended:
            writer.write(connection.data_to_send())
            if reply.received_bytes >= next_progress:
                deadline = now() + timeout_seconds
                next_progress = reply.received_bytes + _PROGRESS_BYTES
            async with asyncio.timeout_at(deadline):
                data = await slot.wait_for(reader.read(_CHUNK_BYTES))
            if not data:
                raise EOFError
            yield b"".join(reply.take(event, connection) for event in connection.receive_data(data))


@lru_cache(maxsize=1)
def _read_slots(_: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Return the semaphore that limits concurrent large reads, across all clusters."""
    return asyncio.Semaphore(_REPLIES_AT_ONCE)


class _ReadSlot:
    """One acquired slot of `_read_slots`.

    The slot is released early if the server is slow, so that this server does not delay the reads
    from other servers.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._read_slots: asyncio.Semaphore | None = _read_slots(loop)
        self._seconds_left: float = _SLOW_SERVER_SECONDS

    async def wait_for(self, server: Awaitable[T]) -> T:
        """Wait for the server, and count the wait towards `_SLOW_SERVER_SECONDS`."""
        began, timer = self._loop.time(), self._loop.call_later(self._seconds_left, self.close)
        try:
            return await server
        finally:
            timer.cancel()
            self._seconds_left -= self._loop.time() - began

    def close(self) -> None:
        if self._read_slots:
            self._read_slots.release()
        self._read_slots = None


class _Reply:
    """Follows the reply on a connection's only stream, and checks that all of it arrives."""

    def __init__(self) -> None:
        self.has_ended = False
        self._prefix = b""
        self.received_bytes = 0
        self._headers: dict[object, object] = {}

    def take(self, event: events.Event, connection: H2Connection) -> bytes:
        """Handle one HTTP/2 event, and return the bytes of the message that the event carries."""
        match event:
            case events.DataReceived():
                connection.acknowledge_received_data(event.flow_controlled_length, _STREAM_ID)
                return self._without_prefix(event.data)
            case events.ResponseReceived() | events.TrailersReceived():
                self._headers.update(event.headers)
            case events.StreamEnded():
                self._check_status_and_length()
                self.has_ended = True
            case events.StreamReset() if not self.has_ended:
                raise ConnectionResetError("connection reset")
        return b""

    @property
    def _announced_bytes(self) -> int:
        return int.from_bytes(self._prefix[1:])

    def _without_prefix(self, data: bytes) -> bytes:
        missing = _PREFIX_BYTES - len(self._prefix)
        self._prefix += data[:missing]
        self.received_bytes += len(data[missing:])
        if max(self._announced_bytes, self.received_bytes) > LARGEST_REPLY_BYTES:
            raise _failure(grpc.StatusCode.RESOURCE_EXHAUSTED, f"(vs. {LARGEST_REPLY_BYTES})")
        return data[missing:]

    def _check_status_and_length(self) -> None:
        code = _STATUS_BY_NUMBER.get(str(self._headers.get("grpc-status")), grpc.StatusCode.UNKNOWN)
        if code is not grpc.StatusCode.OK:
            raise _failure(code, str(self._headers.get("grpc-message", "")))
        if self._prefix != _prefix_for(self.received_bytes):
            raise _failure(grpc.StatusCode.INTERNAL, "its reply is not one whole message")


def _begin_call(headers: Sequence[tuple[str, str]], request: bytes) -> H2Connection:
    connection = H2Connection(H2Configuration(header_encoding="latin-1"))
    connection.initiate_connection()
    connection.send_headers(_STREAM_ID, headers)
    connection.increment_flow_control_window(_WINDOW_BYTES)
    connection.increment_flow_control_window(_WINDOW_BYTES, _STREAM_ID)
    connection.send_data(_STREAM_ID, _prefix_for(len(request)) + request, end_stream=True)
    return connection


def _prefix_for(message_bytes: int) -> bytes:
    return message_bytes.to_bytes(_PREFIX_BYTES)


async def _connect(
    address: Address, tls: Tls | None, proxy: str | None, stack: contextlib.ExitStack
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    url = urlsplit(proxy or f"//{address}")
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    stack.callback(writer.transport.abort)
    if proxy:
        login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        request = f"CONNECT {address} HTTP/1.1\r\nProxy-Authorization: Basic {login}\r\n\r\n"
        writer.write(request.encode())
        if (await reader.readuntil(b"\r\n\r\n")).split()[1:2] != [b"200"]:
            raise ConnectionRefusedError("connection refused")
    if tls:
        await writer.start_tls(_tls_context(tls), server_hostname=address.name or address.host)
    return reader, writer


def _tls_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    context.load_verify_locations(cadata=tls.authority.decode("ascii", errors="ignore"))
    with _as_a_file(tls.certificate) as certificate, _as_a_file(tls.key) as key:
        context.load_cert_chain(certificate, key, password="")
    return context


@contextlib.contextmanager
def _as_a_file(content: bytes) -> Iterator[str]:
    """Yield the path of a pipe that holds the content.

    Python's `ssl` loads a private key only from a path, and the key must not be written to a disk.
    """
    reading, writing = os.pipe()
    try:
        try:
            # Content that is too large for the pipe is cut short and fails to load. A blocking
            # write would hang the process instead.
            os.set_blocking(writing, False)
            os.write(writing, content)
        finally:
            os.close(writing)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)


@contextlib.contextmanager
def _as_grpc_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise _failure(grpc.StatusCode.DEADLINE_EXCEEDED, "") from None
    except EOFError:
        raise _failure(grpc.StatusCode.UNAVAILABLE, "socket closed") from None
    except (OSError, H2Error, asyncio.LimitOverrunError) as error:
        raise _failure(grpc.StatusCode.UNAVAILABLE, str(error)) from None


def _failure(code: grpc.StatusCode, details: str) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
