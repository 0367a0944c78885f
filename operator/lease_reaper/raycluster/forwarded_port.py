"""Detects that the user has forwarded only the GCS's port, as with `kubectl port-forward`.

The GCS then answers, but no node can be reached. Without this check, the error for each node would
blame a firewall, which is the wrong advice.
"""

import asyncio
from collections.abc import Sequence

from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.model.facts import Node
from lease_reaper.raycluster.address import Address, ip_of, is_host

_MAX_NODES_TO_TRY = 3


async def refuse_a_forwarded_port(gcs: Address, nodes: Sequence[Node], seconds: float) -> None:
    """Raise GcsError if the GCS is on loopback and the newest raylets all cannot be reached."""

    async def accepts(node: Node) -> bool:
        try:
            async with asyncio.timeout(seconds):
                _, writer = await asyncio.open_connection(node.address, node.raylet_port)
        except (OSError, OverflowError, UnicodeError):
            return False
        writer.close()
        return True

    ip = ip_of(gcs.host)
    is_local = ip.is_loopback if ip else gcs.host.lower() == "localhost"
    if not is_local or any(node.address == gcs.host for node in nodes):
        return
    newest_first = sorted((x for x in nodes if is_host(x.address)), key=lambda x: -x.started)
    if (tried := newest_first[:_MAX_NODES_TO_TRY]) and not any(
        await asyncio.gather(*map(accepts, tried))
    ):
        raise GcsError(
            Cause.UNREACHABLE,
            f"{gcs} looks like a forwarded port: the GCS answers, but its nodes, such as "
            f"{tried[0].address}, cannot be reached from here. Instead of --address, give "
            "raycluster/NAME, rayservice/NAME or rayjob/NAME with -n NAMESPACE.",
        )
