"""Loads the gRPC schema of one Ray version from that version's own Python package.

Ray's protos are not part of this repository, so a recording holds only values by field name.
`make schemas` puts the generated modules of each recorded version in `.tools/schemas`.
"""

import ast
import functools

from google.protobuf import (
    any_pb2,
    descriptor_pb2,
    descriptor_pool,
    duration_pb2,
    timestamp_pb2,
    wrappers_pb2,
)
from google.protobuf.message_factory import GetMessageClass
from grpc_channelz.v1 import channelz_pb2

from lease_reaper.raycluster.schema import full_name
from tests.support.tiers import TOOLS, unavailable

STANDARD_FILES = (any_pb2, duration_pb2, timestamp_pb2, wrappers_pb2, channelz_pb2)


@functools.cache
def schema_of(version):
    """A descriptor pool with the services of the GCS, the raylet and the worker."""
    modules = list((TOOLS / "schemas" / version).glob("*_pb2.py"))
    if not modules:
        unavailable("recorded replies", f"`make schemas` has not fetched Ray {version}")
    serialized = [*map(_descriptor_in, modules)]
    serialized += [module.DESCRIPTOR.serialized_pb for module in STANDARD_FILES]
    files = {x.name: x for x in map(descriptor_pb2.FileDescriptorProto.FromString, serialized)}
    pool = descriptor_pool.DescriptorPool()

    def add(name):
        if file := files.pop(name, None):
            for dependency in file.dependency:
                add(dependency)
            pool.Add(file)

    for name in [name for name, file in files.items() if file.service]:
        add(name)
    return pool


def message_types(version, method):
    """The classes of the request and of the reply of `Service/Method`."""
    found = schema_of(version).FindMethodByName(full_name(method).replace("/", "."))
    return GetMessageClass(found.input_type), GetMessageClass(found.output_type)


def _descriptor_in(module):
    """Return a module's serialized descriptor, by parsing the module instead of importing it.

    Two versions of Ray would clash in one process.
    """
    nodes = ast.walk(ast.parse(module.read_bytes()))
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    return max((value for value in constants if isinstance(value, bytes)), key=len)
