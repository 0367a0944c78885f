"""Tests the gRPC client on very large replies and schemas, from a fake server with one table."""

import asyncio
import base64
import contextlib
import itertools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha import reflection
from hypothesis import given, settings
from hypothesis import strategies as st

from lease_reaper.model.errors import ReadError
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.credentials import Credentials, Tls
from lease_reaper.raycluster.gcs import GcsClient
from lease_reaper.raycluster.large_reply import LARGEST_REPLY_BYTES, receive
from lease_reaper.raycluster.rpc import LARGEST_TABLE_READ_WHOLE_BYTES, Caller, SizeLimits
from lease_reaper.raycluster.schema import LARGEST_SCHEMA_BYTES
from lease_reaper.raycluster.wire import FIELDS_PER_PIECE, Cutter, FieldTooLarge
from lease_reaper.runtime import tasks
from tests.support.tiers import ROOT

EMPTY_ROW = b"\x0a\x00"
KIB_ROW = b"\x0a\xfd\x07" + bytes(1021)
LARGE_ROWS = 2 * LARGEST_TABLE_READ_WHOLE_BYTES // len(KIB_ROW)
LIMITS = SizeLimits()
# This is a quarter of the memory that the chart allows the whole operator.
MEMORY_CAP_BYTES = 256 << 20


class TableClient(GcsClient):
    tables = ("Table/Rows",)


@contextlib.contextmanager
def serving(reply, padding=0, credentials=None):
    """Run a server, and yield its port.

    Its method `Table/Rows` answers with `reply`, which is either bytes or a gRPC handler. `padding`
    makes the server's schema larger by that many bytes.
    """
    rows = {"name": "rows", "number": 1, "label": "LABEL_REPEATED", "type": "TYPE_BYTES"}
    types = {"input_type": ".ray.rpc.Rows", "output_type": ".ray.rpc.Rows"}
    pool = descriptor_pool.DescriptorPool()
    pool.Add(
        FileDescriptorProto(
            name="table.proto",
            package="ray.rpc",
            message_type=[{"name": "Rows", "field": [rows]}],
            service=[{"name": "Table", "method": [{"name": "Rows", **types}]}],
            options={"java_package": "x" * padding},
        )
    )
    server = grpc.server(ThreadPoolExecutor())
    answer = reply if callable(reply) else lambda *_: reply
    handlers = {"Rows": grpc.unary_unary_rpc_method_handler(answer)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("ray.rpc.Table", handlers)]
    )
    reflection.enable_server_reflection([], server, pool)
    if credentials:
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(0).wait()


async def count_rows(port, credentials=None, seconds=60, proxy=None):
    caller = Caller(credentials or Credentials(), seconds, proxy)
    async with TableClient(Address("127.0.0.1", port), caller) as gcs:
        try:
            return len(await gcs.call_for_table("Table/Rows", lambda reply: map(len, reply.rows)))
        except ReadError as error:
            return error.cause.value


def count_side_by_side(*ports):
    """Read all the servers' tables at once, as the operator would, under the memory cap."""
    capped = [
        "prlimit",
        f"--data={MEMORY_CAP_BYTES}",
        sys.executable,
        "-m",
        __name__,
        *map(str, ports),
    ]
    return json.loads(subprocess.run(capped, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(
    "oversized_server",
    [
        lambda: serving(bytes(LARGEST_REPLY_BYTES + 1)),
        lambda: serving(b"\x0a\x80\x80\x80\x08" + bytes(LIMITS.message_bytes)),
        lambda: serving(EMPTY_ROW * (LIMITS.rows * 100)),
        lambda: serving(b"", padding=LARGEST_SCHEMA_BYTES),
    ],
    ids=["reply", "one row", "too many rows", "schema"],
)
def test_an_oversized_reply_is_refused_while_another_cluster_is_still_read(oversized_server):
    with oversized_server() as bad, serving(EMPTY_ROW * LIMITS.rows) as good:
        assert count_side_by_side(bad, good) == ["too-large", LIMITS.rows]


def test_many_large_tables_are_read_side_by_side_in_little_memory():
    """If gRPC read these tables whole, its copies of them would exceed the memory cap."""
    with serving(KIB_ROW * 15_000) as port:
        assert count_side_by_side(*[port] * 10) == [15_000] * 10


def large_at_first_and_then(second_answer):
    """Return a handler whose first reply is large, and whose later replies are `second_answer`.

    gRPC refuses the first reply for its size. The client then makes a second call, which is the
    call that reads in chunks.
    """
    calls = itertools.count()
    return lambda _, context: second_answer(context) if next(calls) else KIB_ROW * LARGE_ROWS


@pytest.mark.parametrize(
    ("second_answer", "cause"),
    [
        (lambda context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "no"), "unauthenticated"),
        (lambda context: context.cancel(), "unreachable"),
        (lambda _: (KIB_ROW * LARGE_ROWS)[:-1], "unsupported"),
    ],
    ids=["refused", "cancelled", "half a row"],
)
async def test_a_failed_read_of_a_large_table_is_never_taken_for_a_short_table(
    second_answer, cause
):
    with serving(large_at_first_and_then(second_answer)) as port:
        assert await count_rows(port) == cause


async def test_servers_that_hang_on_a_large_table_do_not_delay_another_server():
    """Three servers hang, which is more than the number of large tables read at once."""
    asked, let_go = threading.Semaphore(0), threading.Event()

    def hang(_):
        asked.release()
        let_go.wait(60)
        return b""

    with contextlib.ExitStack() as stack:
        hung = [stack.enter_context(serving(large_at_first_and_then(hang))) for _ in range(3)]
        good = stack.enter_context(serving(KIB_ROW * LARGE_ROWS))
        waiting = [asyncio.create_task(count_rows(port)) for port in hung]
        for _ in hung:
            assert await asyncio.to_thread(asked.acquire, timeout=30)
        assert await count_rows(good) == LARGE_ROWS
        assert not any(each.done() for each in waiting)
        let_go.set()
        await asyncio.gather(*waiting)


@contextlib.asynccontextmanager
async def proxy_to(port, fault=None):
    """Run an HTTP proxy like the tunnel to a cluster. A `fault` occurs halfway through a table."""

    async def copy(reader, writer):
        copied = 0
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                copied += len(data)
                if fault and len(connections) > 1 and copied > LARGE_ROWS * len(KIB_ROW) / 2:
                    return await asyncio.sleep(60 if fault == "stalls" else 0)
                writer.write(data)
        return None

    async def carry(reader, writer):
        request = await reader.readuntil(b"\r\n\r\n")
        assert request.startswith(b"CONNECT 127.0.0.1:%d " % port)
        assert base64.b64encode(b"user:word") in request
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    connections = []
    accept = lambda *ends: connections.append(asyncio.create_task(carry(*ends)))  # noqa: E731
    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        yield f"http://user:word@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await tasks.cancel(*connections)
    assert len(connections) == 2


@pytest.mark.parametrize("fault", [None, "closes", "stalls"])
async def test_a_large_table_comes_through_a_tunnel_whole_or_not_at_all(fault, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "")
    with serving(KIB_ROW * LARGE_ROWS) as port:
        async with proxy_to(port, fault) as proxy:
            result = await count_rows(port, seconds=2 if fault == "stalls" else 60, proxy=proxy)
    assert result == ("unreachable" if fault else LARGE_ROWS)


@contextlib.contextmanager
def serving_with_tls(answer, name="127.0.0.1"):
    """Run a server with mutual TLS, and yield its port and a client's credentials."""
    authority = trustme.CA()
    leaf, root = authority.issue_cert(name), authority.cert_pem.bytes()
    key, certificate = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
    identity = grpc.ssl_server_credentials([(key, certificate)], root, require_client_auth=True)
    with serving(answer, credentials=identity) as port:
        yield port, Credentials("secret", Tls(root, certificate, key))


async def test_a_large_table_is_read_with_the_token_and_the_certificate():
    def answer(_, context):
        assert ("authorization", "Bearer secret") in context.invocation_metadata()
        return KIB_ROW * LARGE_ROWS

    with serving_with_tls(answer) as (port, credentials):
        assert await count_rows(port, credentials) == LARGE_ROWS


async def test_a_large_read_refuses_a_server_whose_certificate_is_for_another_name():
    with serving_with_tls(KIB_ROW, name="other.example") as (port, credentials):
        way = {"metadata": (), "tls": credentials.tls, "proxy": None, "timeout_seconds": 60}
        with pytest.raises(grpc.aio.AioRpcError, match="certificate"):
            await anext(receive(Address("127.0.0.1", port), "/ray.rpc.Table/Rows", b"", **way))


def pieces(message, chunk_bytes):
    cutter = Cutter(LIMITS.message_bytes)
    for start in range(0, len(message), chunk_bytes):
        yield from cutter.pieces(message[start : start + chunk_bytes])
    cutter.finish()


@pytest.mark.parametrize("chunk_bytes", [7, 1 << 20])
@pytest.mark.parametrize("rows", [0, 1, FIELDS_PER_PIECE, 2 * FIELDS_PER_PIECE + 1])
def test_the_pieces_of_a_table_have_each_row_once(rows, chunk_bytes):
    table = FileDescriptorSet(file=[{"name": "x" * number} for number in range(rows)])
    parts = list(map(FileDescriptorSet.FromString, pieces(table.SerializeToString(), chunk_bytes)))
    assert [row for part in parts for row in part.file] == list(table.file)
    assert all(len(part.file) <= FIELDS_PER_PIECE for part in parts)


@settings(derandomize=True, database=None, deadline=None)
@given(st.binary(), st.integers(1, 20))
def test_the_cutter_either_refuses_arbitrary_bytes_or_returns_them_all(message, chunk_bytes):
    with contextlib.suppress(DecodeError, FieldTooLarge):
        assert b"".join(pieces(message, chunk_bytes)) == message


async def main(ports):
    print(json.dumps(await asyncio.gather(*map(count_rows, ports))))


if __name__ == "__main__":
    asyncio.run(main(map(int, sys.argv[1:])))
