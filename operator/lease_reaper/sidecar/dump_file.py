"""Reads a raylet's dump, `debug_state.txt`, directly from the file.

A sidecar therefore works on a node that has no dashboard agent.
"""

import os
import time

from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.processes.raylet import Raylet
from lease_reaper.raycluster.agent import FetchedDump, dump_too_large
from lease_reaper.raycluster.dump import LARGEST_DUMP_BYTES, TornDump, parse_dump


async def read_dump_file(raylet: Raylet) -> FetchedDump:
    """Read the raylet's dump. Raises TornDump if the raylet rewrites the file during the read."""
    # The file stays after the raylet exits, and must not be taken for a live node's dump.
    raylet.check_alive()
    path = raylet.logs / "debug_state.txt"
    try:
        with path.open("rb") as file:
            written = os.fstat(file.fileno())
            if written.st_size > LARGEST_DUMP_BYTES:
                raise dump_too_large()
            content = file.read(written.st_size)
            if os.fstat(file.fileno()).st_mtime != written.st_mtime:
                raise TornDump
    except OSError as error:
        message = f"The raylet's dump cannot be read from {path}: {error.strerror}."
        raise ReadError(Cause.UNREACHABLE, message) from None
    return FetchedDump(content, (written.st_mtime, time.time()))


async def node_id_of(raylet: Raylet) -> str:
    """Return the raylet's node id.

    An old raylet generates the id itself. The id is then in the dump, but not on the command line.
    """
    return raylet.flags.get("node_id") or parse_dump((await read_dump_file(raylet)).content).node_id
