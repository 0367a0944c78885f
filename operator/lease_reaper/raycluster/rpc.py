"""Makes gRPC calls to a GCS, a raylet or a worker.

Every call has a deadline, and gRPC never repeats one. A failure becomes one sentence that names
its likely cause.
"""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.raycluster import schema, wire
from lease_reaper.raycluster.address import Address
from lease_reaper.raycluster.credentials import Credentials

T = TypeVar("T")

# A larger table is read as it arrives, so that many clusters can be read at once.
LARGEST_TABLE_READ_WHOLE_BYTES = 1 << 20

_CHANNEL_OPTIONS = (
    # A kill must never be sent twice (safety rule 5).
    ("grpc.enable_retries", 0),
    # Or a new channel inherits the back-off of an earlier one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
)


@dataclass(frozen=True)
class SizeLimits:
    """Bounds what one read may hold in memory. A read that needs more fails as `too-large`."""

    # For a reply that is no table, and for one row of a table.
    message_bytes: int = 16 << 20
    # For the rows that are kept of a table. This is ten times the actors of 2,000 nodes.
    rows: int = 400_000


@dataclass
class Caller:
    """What every call to one cluster carries."""

    credentials: Credentials
    timeout: float
    # The URL of a tunnel to the cluster. No proxy that the environment names is ever used.
    proxy: str | None = None
    limits: SizeLimits = field(default_factory=SizeLimits)
    cluster_id: dict[str, str] = field(default_factory=dict)
    # All of a cluster's servers run one version of Ray. See `shares_schema`.
    schemas: dict[str, ServiceDescriptor | None] = field(default_factory=dict)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (*self.credentials.headers.items(), *self.cluster_id.items())


class RpcClient:
    """Calls methods by name, with the server's own schema. Any failure becomes a ReadError."""

    role = "The server"
    cure = "Check that it is running, and that no firewall or NetworkPolicy is in the way."
    error: type[ReadError] = ReadError
    # The calls that are made with `call_for_table`.
    tables: tuple[str, ...] = ()

    def __init__(self, address: Address, caller: Caller, *, shares_schema: bool = False) -> None:
        """Fetching a schema costs more than a call. A client that only reads may use a peer's."""
        self.caller = caller
        self._address = address
        self._name = f"{self.role} at {address}"
        self._services: dict[str, ServiceDescriptor | None] = {}
        self._shared_schemas = caller.schemas if shares_schema else {}
        self._reflection_lock = asyncio.Lock()
        # The requests whose replies have been too large to read whole.
        self._requests_with_large_replies: set[tuple[str, bytes]] = set()
        target = f"dns:///{address}"
        proxy_option = (
            ("grpc.http_proxy", caller.proxy) if caller.proxy else ("grpc.enable_http_proxy", 0)
        )
        options = [
            *_CHANNEL_OPTIONS,
            proxy_option,
            ("grpc.service_config", _service_config(self.tables)),
        ]
        options.append(("grpc.max_receive_message_length", caller.limits.message_bytes))
        if address.name:
            options.append(("grpc.ssl_target_name_override", address.name))
            options.append(("grpc.default_authority", address.authority))
        if tls := caller.credentials.tls:
            identity = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate)
            self._channel = grpc.aio.secure_channel(target, identity, options)
        else:
            self._channel = grpc.aio.insecure_channel(target, options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close(None)

    async def offers(self, name: str) -> bool:
        return await self._method(name) is not None

    async def first_offered(self, *names: str) -> str | None:
        """For a call that has had several names."""
        for name in names:
            if await self.offers(name):
                return name
        return None

    async def request_fields(self, name: str, inside: str | None = None) -> set[str]:
        """The names of a request's fields, or of those inside one of them."""
        method = await self._method(name)
        fields = method.input_type.fields_by_name if method else {}
        if inside:
            message = fields[inside].message_type if inside in fields else None
            return set(message.fields_by_name) if message else set()
        return set(fields)

    async def call(
        self, name: str, read: Callable[[Any], T], timeout_factor: float = 1, /, **fields: object
    ) -> T:
        """Call `Service/Method`. A field that `read` does not find is an error, never a default."""
        with self._as_read_errors(name):
            reply_type, request = await self._prepare(name, fields)
            return read(reply_type.FromString(await self._send(name, request, timeout_factor)))

    async def call_for_table(
        self,
        name: str,
        read: Callable[[Any], Iterable[T]],
        timeout_factor: float = 1,
        /,
        **fields: object,
    ) -> list[T]:
        """As `call`, but `read` is given some rows at a time, and returns those to keep.

        Only for calls that change nothing: one with a large reply is made a second time.
        """
        kept: list[T] = []
        cutter = wire.Cutter(self.caller.limits.message_bytes)
        with self._as_read_errors(name):
            reply_type, request = await self._prepare(name, fields)
            # An empty table must have the fields that `read` expects, too.
            kept += read(reply_type())
            async with contextlib.aclosing(self._chunks(name, request, timeout_factor)) as chunks:
                async for chunk in chunks:
                    for piece in cutter.pieces(chunk):
                        kept += read(reply_type.FromString(piece))
                        self._limit_rows(name, len(kept))
                        # Other clusters share this loop.
                        await asyncio.sleep(0)
            cutter.finish()
        return kept

    def _limit_rows(self, name: str, rows: int) -> None:
        if rows > (most := self.caller.limits.rows):
            raise self._too_large(name, f"{most:,} rows")

    async def _chunks(
        self, name: str, request: bytes, timeout_factor: float
    ) -> AsyncGenerator[bytes]:
        if (name, request) not in self._requests_with_large_replies:
            try:
                yield await self._send(name, request, timeout_factor)
                return
            except grpc.aio.AioRpcError as error:
                # gRPC refuses a reply by the length in its first bytes, and stores none of it.
                if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise
            self._requests_with_large_replies.add((name, request))
        # Most processes never need it, and a sidecar's memory is paid for in every pod.
        from lease_reaper.raycluster import large_reply

        chunks = large_reply.receive(
            self._address,
            f"/{schema.full_name(name)}",
            request,
            metadata=self.caller.metadata,
            tls=self.caller.credentials.tls,
            proxy=self.caller.proxy,
            timeout_seconds=self.caller.timeout * timeout_factor,
        )
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def _prepare(self, name: str, fields: Mapping[str, object]) -> tuple[Any, bytes]:
        """The type of the reply, and the request."""
        method = await self._method(name)
        if method is None:
            raise self._unsupported(f"does not offer {name}")
        request = GetMessageClass(method.input_type)(**fields).SerializeToString()
        return GetMessageClass(method.output_type), request

    async def _send(self, name: str, request: bytes, timeout_factor: float) -> bytes:
        stub: Any = self._channel.unary_unary(f"/{schema.full_name(name)}")
        seconds = self.caller.timeout * timeout_factor
        reply: bytes = await stub(request, metadata=self.caller.metadata, timeout=seconds)
        return reply

    async def until_disconnected(self) -> None:
        await self._channel.wait_for_state_change(grpc.ChannelConnectivity.READY)

    async def _method(self, name: str) -> MethodDescriptor | None:
        service, _, method = name.partition("/")
        # Once a service is known nothing is waited for, not even the lock (safety rule 5).
        if service not in self._services:
            await self._reflect(service)
        found = self._services[service]
        return found.methods_by_name.get(method) if found else None

    async def _reflect(self, service: str) -> None:
        async with self._reflection_lock:
            if service not in self._services:
                with self._as_read_errors("reflection"):
                    found = self._shared_schemas.get(service) or await schema.describe(
                        self._channel, service, self.caller.metadata, self.caller.timeout
                    )
                self._services[service] = self._shared_schemas[service] = found

    @contextlib.contextmanager
    def _as_read_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise self._explain(error.code(), error.details() or "", name) from None
        except schema.SchemaTooLarge:
            raise self.error(Cause.TOO_LARGE, f"{self._name} sent too large a schema.") from None
        except wire.FieldTooLarge:
            size = f"{self.caller.limits.message_bytes >> 20} MiB in one row"
            raise self._too_large(name, size) from None
        except (AttributeError, DecodeError, KeyError, TypeError, ValueError) as error:
            raise self._unsupported(f"answers {name} in an unknown way ({error})") from None

    def _too_large(self, name: str, limit: str) -> ReadError:
        return self.error(Cause.TOO_LARGE, f"{self._name} answers {name} with over {limit}.")

    def _unsupported(self, fault: str) -> ReadError:
        message = f"{self._name} {fault}. This version of Ray cannot be inspected."
        return self.error(Cause.UNSUPPORTED, message)

    def _explain(self, code: grpc.StatusCode, details: str, name: str) -> ReadError:
        credentials, details = self.caller.credentials, details.lower()
        status = grpc.StatusCode

        def mentions(*words: str) -> bool:
            return any(word in details for word in words)

        if code is status.UNAUTHENTICATED and mentions("has token authentication disabled"):
            fault = "has token auth off, and refuses a call that carries a token."
            cure = "Set RAY_AUTH_MODE=disabled, or remove the annotation token-secret."
            return self.error(Cause.UNAUTHENTICATED, f"{self._name} {fault} {cure}")
        if code in (status.UNAUTHENTICATED, status.PERMISSION_DENIED) and not mentions("cluster"):
            return self.error(Cause.UNAUTHENTICATED, credentials.refused_by(self._name))
        if code is status.RESOURCE_EXHAUSTED:
            limit = re.search(r"vs\. (\d{1,12})", details)
            return self._too_large(name, f"{int(limit[1]) >> 20} MiB" if limit else "the limit")
        if code is status.UNIMPLEMENTED or mentions("http1", "http2", "settings frame"):
            return self.error(Cause.NOT_RAY, f"{self._name} does not speak Ray's gRPC. {self.cure}")
        if mentions("ssl", "tls", "certificate", "peer name", "empty address list"):
            fault = f"failed the TLS handshake ({details[-160:]})"
            cure = "Check that the cluster uses TLS, and that the certificates are its own."
            return self.error(Cause.UNAUTHENTICATED, f"{self._name} {fault}. {cure}")
        if code is status.ABORTED:
            return self.error(Cause.UNREACHABLE, f"{self._name} could not carry out {name}.")
        if code is status.DEADLINE_EXCEEDED:
            fault = "did not answer in time."
        elif mentions("connection refused"):
            fault = "refused the connection."
        elif mentions("dns", "resolv", "lookup"):
            fault = "has a name that does not resolve."
        elif mentions("socket closed", "connection reset", "end of tcp stream", "broken pipe"):
            # Once some server of the cluster has answered, TLS is not what is wrong.
            hint = "" if self.caller.cluster_id else f" {credentials.tls_cure}"
            if self.caller.proxy:
                hint = f" Port forwarding does that if nothing listens there.{hint}"
            fault = f"closed the connection.{hint}"
        else:
            fault = f"cannot be reached ({code.name}: {details[-160:]})."
        return self.error(Cause.UNREACHABLE, f"{self._name} {fault} {self.cure}")


def _service_config(tables: Iterable[str]) -> str:
    """Gives the calls for tables a lower limit on their replies than the channel has."""
    paths = (schema.full_name(name).partition("/") for name in tables)
    names = [{"service": service, "method": method} for service, _, method in paths]
    config = {"name": names, "maxResponseMessageBytes": LARGEST_TABLE_READ_WHOLE_BYTES}
    return json.dumps({"methodConfig": [config]} if names else {})


def id_of(raw: bytes) -> str | None:
    """Ray leaves an id unset either as nothing or as all ones."""
    return raw.hex() if raw.strip(b"\xff") else None


def name_of(message: Any, enum_field: str) -> str:
    return _names(message.DESCRIPTOR, enum_field)[getattr(message, enum_field)]


@lru_cache(maxsize=32)
def _names(message: Any, enum_field: str) -> dict[int, str]:
    return {x.number: x.name for x in message.fields_by_name[enum_field].enum_type.values}
