"""Finds the raylet in this PID namespace, and through it the GCS, the dump and the credentials."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lease_reaper.model.errors import Cause, GcsError
from lease_reaper.processes.table import Process, Table

_FILE_SUFFIXES = ("_PATH", "_CERT", "_KEY")


@dataclass(frozen=True)
class Raylet:
    """A raylet's process, and the flags on its command line."""

    process: Process
    flags: Mapping[str, str]

    @property
    def logs(self) -> Path:
        return self.path(self.flags.get("log_dir") or f"{self.flags.get('session_dir')}/logs")

    def check_alive(self) -> None:
        if not self.process.is_alive():
            raise _no_processes("The raylet has exited. The sidecar waits for a new raylet.")

    def path(self, path_in_raylet: str) -> Path:
        """Through its root, so it works whether or not the two containers share the volume."""
        base = "root" if path_in_raylet.startswith("/") else "cwd"
        return self.process.folder / base / path_in_raylet.lstrip("/")

    def ray_environment(self) -> dict[str, str]:
        """KubeRay gives the token to Ray's container alone, from a Secret that it names late."""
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
    """Not seeing Ray's processes is never taken for their death."""
    return GcsError(Cause.NO_PROCESSES, message)


def find_raylet(temp_dir: str | None = None) -> Raylet:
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
    try:
        words = (process.folder / "cmdline").read_bytes().split(b"\0")
    except OSError:
        return None
    pairs = (os.fsdecode(word).removeprefix("--").partition("=") for word in words[1:])
    flags = {name.replace("-", "_"): value for name, _, value in pairs}
    return Raylet(process, flags) if "gcs_address" in flags else None


def _check_access(raylet: Process) -> None:
    try:
        lines = (raylet.folder / "status").read_text(errors="replace").splitlines()
    except OSError:
        raise _no_processes("The raylet has exited.") from None
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    if len(status.get("NSpid", ())) > 1:
        # Every pid in its dump would name another process here.
        raise _no_processes(
            "The raylet is in a nested PID namespace. Run the sidecar in that namespace."
        )
    # As root we could read it all, but another user's flags must not choose what root opens.
    if int(status["Uid"][0]) != os.getuid() or not raylet.open_files():
        user = f"uid {status['Uid'][0]} and gid {status['Gid'][0]}"
        raise _no_processes(
            f"The sidecar may not read Ray's processes. Run the sidecar with {user}."
        )
