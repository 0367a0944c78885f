"""Provides the base class of the gRPC clients for the GCS, raylets and workers.

Every call has a deadline, and gRPC never retries a call. A failure becomes a ReadError whose
message names the likely cause.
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

# A larger table is parsed as it arrives (see `large_reply.py`), so that many clusters can be read
# at once in little memory.
LARGEST_TABLE_READ_WHOLE_BYTES = 1 << 20

_CHANNEL_OPTIONS = (
    # A kill must never be sent twice (safety rule 5).
    ("grpc.enable_retries", 0),
    # Without this, a new channel inherits the reconnect back-off of an earlier channel to the same
    # address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
)


@dataclass(frozen=True)
class SizeLimits:
    """The limits on what one read may hold in memory. A larger read fails as `too-large`."""

    # The limit on one row of a table, and on a whole reply that is not a table.
    message_bytes: int = 16 << 20
    # The limit on the rows kept from one table. The default is ten times the number of actors on
    # 2,000 nodes.
    rows: int = 400_000


@dataclass
class Caller:
    """The credentials, options and cached schemas that all the clients of one cluster share."""

    credentials: Credentials
    timeout: float
    # The URL of an HTTP proxy that tunnels to the cluster. A proxy that an environment variable
    # names is never used.
    proxy: str | None = None
    limits: SizeLimits = field(default_factory=SizeLimits)
    # The gRPC metadata that carries the cluster id. It is empty until the GCS has given the id.
    cluster_id: dict[str, str] = field(default_factory=dict)
    # The schema of each service, for clients with `shares_schema`. Sharing is possible because all
    # the servers of a cluster run the same version of Ray.
    schemas: dict[str, ServiceDescriptor | None] = field(default_factory=dict)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (*self.credentials.headers.items(), *self.cluster_id.items())


class RpcClient:
    """A gRPC client that calls a server's methods by name, with the schema that the server gives.

    A method's name has the form `Service/Method`. Every failure becomes a ReadError.
    """

    # Subclasses set these three: what an error calls the server, the advice that ends the error's
    # message, and the error's class.
    role = "The server"
    cure = "Check that it is running, and that no firewall or NetworkPolicy is in the way."
    error: type[ReadError] = ReadError
    # The methods that are called through `call_for_table`.
    tables: tuple[str, ...] = ()

    def __init__(self, address: Address, caller: Caller, *, shares_schema: bool = False) -> None:
        """Create the channel, which connects at the first call.

        Fetching a schema costs more than a call does. So a client that only reads may set
        `shares_schema`, to reuse the schema of another server in the same cluster.
        """
        self.caller = caller
        self._address = address
        self._name = f"{self.role} at {address}"
        self._services: dict[str, ServiceDescriptor | None] = {}
        self._shared_schemas = caller.schemas if shares_schema else {}
        self._reflection_lock = asyncio.Lock()
        # The method and the bytes of each request whose reply was too large to read in one piece.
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
        """Return the first name that the server offers, for a method that Ray has renamed."""
        for name in names:
            if await self.offers(name):
                return name
        return None

    async def request_fields(self, name: str, inside: str | None = None) -> set[str]:
        """Return the field names of a method's request, or of the request's field `inside`."""
        method = await self._method(name)
        fields = method.input_type.fields_by_name if method else {}
        if inside:
            message = fields[inside].message_type if inside in fields else None
            return set(message.fields_by_name) if message else set()
        return set(fields)

    async def call(
        self, name: str, read: Callable[[Any], T], timeout_factor: float = 1, /, **fields: object
    ) -> T:
        """Call a method with the request `fields`, and return what `read` makes of the reply.

        The timeout is the caller's timeout times `timeout_factor`. If `read` uses a field that this
        server's schema lacks, the call fails. The field never gets a default value.
        """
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
        """Call a method that returns a table, without holding a large reply in memory.

        `read` gets the reply in pieces of some rows each, and returns the rows to keep. Use this
        only for calls that change nothing, because a call with a large reply is sent a second time.
        """
        kept: list[T] = []
        cutter = wire.Cutter(self.caller.limits.message_bytes)
        with self._as_read_errors(name):
            reply_type, request = await self._prepare(name, fields)
            # An empty reply has no pieces. Check that the schema has the fields that `read` uses
            # even then.
            kept += read(reply_type())
            async with contextlib.aclosing(self._chunks(name, request, timeout_factor)) as chunks:
                async for chunk in chunks:
                    for piece in cutter.pieces(chunk):
                        kept += read(reply_type.FromString(piece))
                        self._limit_rows(name, len(kept))
                        # Let the scans of other clusters run. They share this event loop.
                        await asyncio.sleep(0)
            cutter.finish()
        return kept

    def _limit_rows(self, name: str, rows: int) -> None:
        if rows > (most := self.caller.limits.rows):
            raise self._too_large(name, f"{most:,} rows")

    async def _chunks(
        self, name: str, request: bytes, timeout_factor: float
    ) -> AsyncGenerator[bytes]:
        """Yield a reply's bytes: at once if the reply is small, or else as they arrive."""
        if (name, request) not in self._requests_with_large_replies:
            try:
                yield await self._send(name, request, timeout_factor)
                return
            except grpc.aio.AioRpcError as error:
                # gRPC refuses a large reply as soon as it reads the length, and stores none of it.
                if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise
            self._requests_with_large_replies.add((name, request))
        # Imported late, because most processes never need this module, and every Ray pod pays for
        # its sidecar's memory.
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
        """Return the message class of the reply, and the serialized request."""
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
        # If the service's schema is known, do not wait for anything, not even for the lock. Nothing
        # may delay a kill after its last check (safety rule 5).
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
        """Turn a gRPC status into an error that gives the likely cause and what to do."""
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
            # Once the GCS has given its cluster id, the TLS settings are known to be right.
            hint = "" if self.caller.cluster_id else f" {credentials.tls_cure}"
            if self.caller.proxy:
                hint = f" Port forwarding does that if nothing listens there.{hint}"
            fault = f"closed the connection.{hint}"
        else:
            fault = f"cannot be reached ({code.name}: {details[-160:]})."
        return self.error(Cause.UNREACHABLE, f"{self._name} {fault} {self.cure}")


def _service_config(tables: Iterable[str]) -> str:
    """Return a gRPC service config that gives the methods for tables a lower limit on replies."""
    paths = (schema.full_name(name).partition("/") for name in tables)
    names = [{"service": service, "method": method} for service, _, method in paths]
    config = {"name": names, "maxResponseMessageBytes": LARGEST_TABLE_READ_WHOLE_BYTES}
    return json.dumps({"methodConfig": [config]} if names else {})


def id_of(raw: bytes) -> str | None:
    """Return a Ray id in hex, or None if the id is unset: either empty, or all 0xff bytes."""
    return raw.hex() if raw.strip(b"\xff") else None


def name_of(message: Any, enum_field: str) -> str:
    """Return the name of an enum field's value, such as "ALIVE"."""
    return _names(message.DESCRIPTOR, enum_field)[getattr(message, enum_field)]


@lru_cache(maxsize=32)
def _names(message: Any, enum_field: str) -> dict[int, str]:
    return {x.number: x.name for x in message.fields_by_name[enum_field].enum_type.values}
