"""Fetches a server's own schema, by gRPC reflection.

Field numbers change between Ray releases, and one release's stubs misread another's replies
without an error. So nothing is compiled in, and every field is read by name.
"""

import functools
from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import ServiceDescriptor
from grpc_reflection.v1alpha import reflection_pb2

_REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
# Ray 2.61's largest is under 100 KiB.
LARGEST_SCHEMA_BYTES = 4 << 20


class SchemaTooLarge(Exception):
    pass


def full_name(name: str) -> str:
    """A service or a method with its package, which is Ray's unless the name is gRPC's own."""
    return name if name.startswith("grpc.") else f"ray.rpc.{name}"


async def describe(
    channel: grpc.aio.Channel, service: str, metadata: Sequence[tuple[str, str]], seconds: float
) -> ServiceDescriptor | None:
    """None if the server does not have the service."""
    symbol = full_name(service)
    reflect: Any = channel.stream_stream(
        _REFLECT,
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    # On a new stream the server sends the file with everything that it imports.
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
    """Servers of one Ray version send the same bytes, and so share a pool."""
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
