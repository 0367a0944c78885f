"""Replies and schemas of absurd size, from a server that has the few calls of a GCS that matter."""

import asyncio
import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha import reflection
from hypothesis import given, settings
from hypothesis import strategies as st

from lease_reaper.model.errors import ReadError
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.credentials import Credentials
from lease_reaper.raycluster.gcs import GcsClient
from lease_reaper.raycluster.rpc import MOST_ROWS, Caller
from lease_reaper.raycluster.schema import LARGEST_SCHEMA
from lease_reaper.raycluster.wire import FIELDS_A_PIECE, pieces
from tests.support.tiers import ROOT

EMPTY_ROW = b"\x0a\x00"
# What the chart allows the whole operator.
MEMORY_CAP = 1 << 30


@contextlib.contextmanager
def serving(reply, padding=0):
    """`Table/Rows` answers with those bytes. Yields the port."""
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
    handlers = {"Rows": grpc.unary_unary_rpc_method_handler(lambda *_: reply)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("ray.rpc.Table", handlers)]
    )
    reflection.enable_server_reflection([], server, pool)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(0).wait()


async def count_rows(port):
    async with GcsClient(Address("127.0.0.1", port), Caller(Credentials(), 60)) as gcs:
        try:
            return sum(await gcs.call_for_table("Table/Rows", lambda reply: len(reply.rows)))
        except ReadError as error:
            return error.cause.value


def count_side_by_side(*ports):
    """In one process under the memory cap, as the operator would."""
    capped = ["prlimit", f"--data={MEMORY_CAP}", sys.executable, "-m", __name__, *map(str, ports)]
    return json.loads(subprocess.run(capped, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(
    "absurd",
    [
        lambda: serving(bytes(GcsClient.largest_reply + 1)),
        lambda: serving(bytes(MEMORY_CAP)),
        lambda: serving(EMPTY_ROW * (MOST_ROWS * 100)),
        lambda: serving(b"", padding=LARGEST_SCHEMA),
    ],
    ids=["just over", "more than there is memory", "too many rows", "schema"],
)
def test_what_is_too_large_is_refused_and_another_cluster_is_read_meanwhile(absurd):
    with absurd() as bad, serving(EMPTY_ROW * MOST_ROWS) as good:
        assert count_side_by_side(bad, good) == ["too-large", MOST_ROWS]


def test_a_reply_just_under_the_limit_fits_in_memory():
    rows = (GcsClient.largest_reply >> 10) - 1
    with serving((b"\x0a\xfd\x07" + bytes(1021)) * rows) as port:
        assert count_side_by_side(port) == [rows]


@pytest.mark.parametrize("rows", [0, 1, FIELDS_A_PIECE, 2 * FIELDS_A_PIECE + 1])
def test_the_pieces_of_a_table_have_each_row_once(rows):
    table = FileDescriptorSet(file=[{"name": "x" * number} for number in range(rows)])
    parts = [FileDescriptorSet.FromString(piece) for piece in pieces(table.SerializeToString())]
    assert [row for part in parts for row in part.file] == list(table.file)
    assert max(len(part.file) for part in parts) == min(rows, FIELDS_A_PIECE)


@settings(derandomize=True, database=None, deadline=None)
@given(st.binary())
def test_any_bytes_are_refused_or_passed_on_whole(message):
    with contextlib.suppress(DecodeError):
        assert b"".join(pieces(message)) == message


async def main(ports):
    print(json.dumps(await asyncio.gather(*map(count_rows, ports))))


if __name__ == "__main__":
    asyncio.run(main(map(int, sys.argv[1:])))
