"""Fetches a Ray server's own protobuf schema, through gRPC reflection.

Field numbers change between Ray releases, and one release's stubs misread another's replies without
an error. So no stubs are compiled in, and every field is read by name.
"""

import functools
from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import ServiceDescriptor
from grpc_reflection.v1alpha import reflection_pb2

_REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
# The largest schema in Ray 2.61 is under 100 KiB.
LARGEST_SCHEMA_BYTES = 4 << 20


class SchemaTooLarge(Exception):
    pass


def full_name(name: str) -> str:
    """Prefix a service's or method's name with Ray's package, unless the service is gRPC's own."""
    return name if name.startswith("grpc.") else f"ray.rpc.{name}"


async def describe(
    channel: grpc.aio.Channel, service: str, metadata: Sequence[tuple[str, str]], seconds: float
) -> ServiceDescriptor | None:
    """Fetch the schema of one service. Returns None if the server does not have the service."""
    symbol = full_name(service)
    reflect: Any = channel.stream_stream(
        _REFLECT,
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    # On a new stream, the server sends the service's .proto file and every file that it imports.
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol=symbol)
    call = reflect(iter([request]), metadata=metadata, timeout=seconds)
    try:
        reply = await call.read()
    finally:
        call.cancel()
    if reply is grpc.aio.EOF or not reply.HasField("file_descriptor_response"):
        return None
    files = tuple(reply.file_descriptor_response.file_descriptor_proto)
    if sum(map(len, files)) > LARGEST_SCHEMA_BYTES:
        raise SchemaTooLarge
    found: ServiceDescriptor = _pool(files).FindServiceByName(symbol)
    return found


@functools.lru_cache(maxsize=32)
def _pool(files: tuple[bytes, ...]) -> Any:
    """Build a descriptor pool from serialized .proto files.

    Servers of one Ray version send the same bytes, so the cache lets them share one pool.
    """
    pool = descriptor_pool.DescriptorPool()
    parsed = map(descriptor_pb2.FileDescriptorProto.FromString, files)
    pending = {file.name: file for file in parsed}

    def add(name: str) -> None:
        if file := pending.pop(name, None):
            for dependency in file.dependency:
                add(dependency)
            pool.Add(file)

    while pending:
        add(next(iter(pending)))
    return pool
