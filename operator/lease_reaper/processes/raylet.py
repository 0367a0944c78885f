"""Finds the raylet's process in this PID namespace.

The raylet's command line and environment tell the sidecar the GCS's address, the folder of the
dump, and the cluster's credentials.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.processes.table import Process, Table

# A `RAY_*` variable whose name ends in one of these holds the path of a file.
_FILE_SUFFIXES = ("_PATH", "_CERT", "_KEY")


@dataclass(frozen=True)
class Raylet:
    """A raylet's process, with the flags on its command line."""

    process: Process
    flags: Mapping[str, str]

    @property
    def logs(self) -> Path:
        return self.path(self.flags.get("log_dir") or f"{self.flags.get('session_dir')}/logs")

    def check_alive(self) -> None:
        if not self.process.is_alive():
            raise _no_processes("The raylet has exited. The sidecar waits for a new raylet.")

    def path(self, path_in_raylet: str) -> Path:
        """Translate a path in the raylet's container to a path that the sidecar can open.

        The result goes through /proc/PID, so the two containers do not need to share a volume.
        """
        base = "root" if path_in_raylet.startswith("/") else "cwd"
        return self.process.folder / base / path_in_raylet.lstrip("/")

    def ray_environment(self) -> dict[str, str]:
        """Return the raylet's `RAY_*` variables and `HOME`, with paths that the sidecar can open.

        This is how the sidecar gets the cluster's token. KubeRay gives the token only to Ray's
        container, and chooses the token's Secret too late for `inject` to copy the reference.
        """
        try:
            entries = (self.process.folder / "environ").read_bytes().split(b"\0")
        except OSError:
            return {}
        found = {}
        for name, _, value in (os.fsdecode(entry).partition("=") for entry in entries):
            if name == "HOME" or (name.startswith("RAY_") and name.endswith(_FILE_SUFFIXES)):
                found[name] = str(self.path(value))
            elif name.startswith("RAY_"):
                found[name] = value
        return found


def _no_processes(message: str) -> GcsError:
    """Return the error for when Ray's processes cannot be seen.

    This must be an error, so that a process that cannot be seen is never taken for a dead one.
    """
    return GcsError(Cause.NO_PROCESSES, message)


def find_raylet(temp_dir: str | None = None) -> Raylet:
    """Return the only raylet in this PID namespace, or the only one that uses `temp_dir`.

    Raises GcsError if there is not exactly one such raylet, or if the sidecar may not read it.
    """
    found = [_read(row.process) for row in Table().rows.values() if row.name == "raylet"]
    raylets = [
        raylet
        for raylet in found
        if raylet and (not temp_dir or Path(raylet.flags.get("temp_dir", "")) == Path(temp_dir))
    ]
    if not raylets:
        raise _no_processes(
            "No raylet can be seen. If Ray is running, share its PID namespace "
            "(shareProcessNamespace: true in a pod)."
        )
    if len(raylets) > 1:
        raise _no_processes("Several raylets run here. Choose one with LEASE_REAPER_RAY_TEMP_DIR.")
    _check_access(raylets[0].process)
    return raylets[0]


def _read(process: Process) -> Raylet | None:
    """Parse a process's command line. Returns None if the process is gone or is not a raylet."""
    try:
        words = (process.folder / "cmdline").read_bytes().split(b"\0")
    except OSError:
        return None
    pairs = (os.fsdecode(word).removeprefix("--").partition("=") for word in words[1:])
    flags = {name.replace("-", "_"): value for name, _, value in pairs}
    return Raylet(process, flags) if "gcs_address" in flags else None


def _check_access(raylet: Process) -> None:
    """Raise GcsError unless the raylet has our PID namespace and our uid, and can be read."""
    try:
        lines = (raylet.folder / "status").read_text(errors="replace").splitlines()
    except OSError:
        raise _no_processes("The raylet has exited.") from None
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    if len(status.get("NSpid", ())) > 1:
        # Each pid in the raylet's dump would mean a different process in our namespace.
        raise _no_processes(
            "The raylet is in a nested PID namespace. Run the sidecar in that namespace."
        )
    # Root could read any user's raylet, but is refused too. The raylet's flags choose which files
    # the sidecar opens, and another user must not make that choice for root.
    if int(status["Uid"][0]) != os.getuid() or not raylet.open_files():
        user = f"uid {status['Uid'][0]} and gid {status['Gid'][0]}"
        raise _no_processes(
            f"The sidecar may not read Ray's processes. Run the sidecar with {user}."
        )
