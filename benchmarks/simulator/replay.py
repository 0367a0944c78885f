"""Serves gRPC with a recording's schema."""

import inspect
from typing import NamedTuple

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection


class NodeSize(NamedTuple):
    """A simulated node's GPUs, and its actors and tasks, which hold one GPU each."""

    gpus: int
    actors: int
    tasks: int


# Many leases make a scan expensive. Few real nodes have more than eight GPUs.
CROWDED, EIGHT_GPUS = NodeSize(32, 20, 8), NodeSize(8, 5, 2)


class Replay:
    def __init__(self, recording, node_size):
        self.recording, self.node_size = recording, node_size
        self._pool = descriptor_pool.DescriptorPool()
        files = [self._pool.AddSerializedFile(file) for file in recording.files.values()]
        services = [service for file in files for service in file.services_by_name.values()]
        self._methods = {method.name: method for each in services for method in each.methods}

    def empty(self, name):
        return GetMessageClass(self._methods[name].output_type)()

    def reply(self, name):
        """A copy of what the real cluster said."""
        return self.empty(name).FromString(self.recording.replies[name])

    async def serve(self, *addresses, **answers):
        """Start a server. Each answer is a function from a request to a reply, or to its bytes."""
        server = grpc.aio.server()
        for name, answer in answers.items():
            method = self._methods[name]
            handler = grpc.unary_unary_rpc_method_handler(
                _handling(answer), GetMessageClass(method.input_type).FromString
            )
            service = method.containing_service.full_name
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, {name: handler})]
            )
        reflection.enable_server_reflection([], server, self._pool)
        for address in addresses:
            server.add_insecure_port(address)
        await server.start()
        return server


def _handling(answer):
    async def handle(request, _):
        reply = answer(request)
        reply = await reply if inspect.isawaitable(reply) else reply
        return reply if isinstance(reply, bytes) else reply.SerializeToString()

    return handle
