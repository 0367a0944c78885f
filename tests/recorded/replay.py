"""Serves recorded replies over real gRPC on loopback, with the schema of the Ray that sent them.

A reply is chosen by its server, its method and its request, so calls may come in any order and any
number of times. A request that was never recorded is refused.
"""

import contextlib
import json
from unittest import mock

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_reflection.v1alpha import reflection

from lease_reaper.raycluster.death_cause import death_cause
from lease_reaper.remedies.kill_worker import KillWorker
from tests.recorded.schemas import message_types, schema_of
from tests.support.remedies import send
from tests.support.tiers import ROOT

RECORDINGS = ROOT / "tests/data/replies"
VERSIONS = sorted(path.stem for path in RECORDINGS.glob("*.json"))
CAUSE = death_cause("host/1f2e", "stale-lease", "It was a test.")
UNKNOWN_ACTOR, UNKNOWN_GROUP, UNKNOWN_WORKER = "ab" * 16, "ab" * 18, "ab" * 28
# If no recorded request is identical, a request that differs only in these fields is used.
LOOSE_FIELDS = ("limit", "intended_task_id")


def address_in(target):
    return target.removeprefix("dns:///")


def method_in(path):
    """`Service/Method`, as our clients name it. None for reflection, which is not recorded."""
    return None if "reflection" in path else path.removeprefix("/").removeprefix("ray.rpc.")


async def kill_as(client, node, row, actor_id, *, through_the_worker=False):
    """Kill a worker if it is this actor. The recorder and the tests must send the same request."""
    remedy = KillWorker(row.id, actor_id)
    await send(remedy, client, node, CAUSE, through_the_worker=through_the_worker)


class Replay:
    """The servers of one recorded cluster."""

    def __init__(self, version):
        recording = json.loads((RECORDINGS / f"{version}.json").read_text())
        self.version, self.facts, self._calls = version, recording["facts"], recording["calls"]
        # These versions lack the raylet's newer calls, and the filter on task events.
        self.is_old = version in ("2.9.3", "2.40.0")
        # Each call that has arrived: its server, its method and its request.
        self.received = []

    @contextlib.asynccontextmanager
    async def serving(self):
        """Serve the recording. Meanwhile a gRPC channel to a recorded address reaches a replay."""
        connect, ports = grpc.aio.insecure_channel, {}

        def connect_to_stand_in(target, options):
            return connect(f"127.0.0.1:{ports[address_in(target)]}", options)

        async with contextlib.AsyncExitStack() as stack:
            for address in {call["server"] for call in self._calls}:
                server = grpc.aio.server(handlers=[_Handler(self, address)])
                reflection.enable_server_reflection([], server, schema_of(self.version))
                ports[address] = server.add_insecure_port("127.0.0.1:0")
                await server.start()
                stack.push_async_callback(server.stop, None)
            with mock.patch.object(grpc.aio, "insecure_channel", connect_to_stand_in):
                yield self

    def replies(self, method):
        """The recorded replies to a method, which a test may change to make a fault."""
        calls = [x for x in self._calls if x["method"].endswith(f"/{method}") and "reply" in x]
        assert calls, f"The recording has no reply to {method}."
        return [call["reply"] for call in calls]

    def add(self, server, method, request, reply):
        self._calls.append({"server": server, "method": method, "request": request, "reply": reply})

    def fail(self, method, code, details=""):
        for call in self._calls:
            if call["method"].endswith(f"/{method}"):
                call["error"] = {"code": code, "details": details}

    async def answer(self, server, method, serialized, context):
        request_type, reply_type = message_types(self.version, method)
        request = request_type.FromString(serialized)
        self.received.append((server, method, request))
        fields = MessageToDict(request, preserving_proto_field_name=True)
        calls = [x for x in self._calls if (x["server"], x["method"]) == (server, method)]
        same = [x for x in calls if x["request"] == fields]
        alike = [x for x in calls if _loosened(x["request"]) == _loosened(fields)]
        if not alike:
            advice = f"No reply to {fields} is recorded. See tests/recorded/record.py."
            print(method, advice)
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, advice)
        call = max(same or alike, key=lambda each: int(each["request"].get("limit", 0)))
        if error := call.get("error"):
            await context.abort(grpc.StatusCode[error["code"]], error["details"])
        return ParseDict(call["reply"], reply_type()).SerializeToString()


def _loosened(request):
    return {name: value for name, value in request.items() if name not in LOOSE_FIELDS}


class _Handler(grpc.GenericRpcHandler):
    def __init__(self, replay, server):
        self._replay, self._server = replay, server

    def service(self, details):
        if not (method := method_in(details.method)):
            return None

        async def answer(request, context):
            return await self._replay.answer(self._server, method, request, context)

        return grpc.unary_unary_rpc_method_handler(answer)
