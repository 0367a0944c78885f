"""Starts and stops real Ray nodes on the local machine, without root.

Each node has its own loopback address and its own temporary folder.
"""

import atexit
import contextlib
import functools
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from lease_reaper.model.errors import ReaperError, UsageError

try:
    import psutil
except ModuleNotFoundError:
    raise UsageError(
        "The demo needs Ray and psutil, which come with the extra `demo`. "
        "Install them with: pip install 'ray[default]>=2.61' psutil"
    ) from None

T = TypeVar("T")

# This environment variable marks every process of one node, even after its parent has exited.
_NODE_MARK_VARIABLE = "RAY_LEASE_REAPER_LOCAL_NODE"
_TIMEOUT_SECONDS = 180
# These ports are below the kernel's ephemeral range, so no outgoing connection can take a port
# before Ray binds it.
_PORTS = range(20000, 32000)
_PORTS_PER_PROCESS = 300
_RAM_DISK = "/dev/shm"
_MIN_FREE_BYTES = 1 << 30


class DemoError(ReaperError):
    pass


# The demo sets this event on Ctrl-C. Each wait then raises DemoError, unless it is cleaning up.
INTERRUPTED = threading.Event()


def raise_if_interrupted() -> None:
    if INTERRUPTED.is_set():
        raise DemoError("Interrupted.")


def until(condition: Callable[[], T | None], what: str, *, cleaning_up: bool = False) -> T:
    """Poll until `condition` returns a true value, and return that value.

    `what` names the thing that is awaited, for the error after a timeout.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (value := condition()):
        if not cleaning_up:
            raise_if_interrupted()
        if time.monotonic() > deadline:
            raise DemoError(f"Gave up waiting for {what}.")
        time.sleep(0.2)
    return value


@functools.cache
def _reserved_ports() -> Iterator[int]:
    """Reserve a range of ports for this process, and return an endless cycle over the range.

    The process keeps the range's first port open. Other demos and tests that run at the same time
    see that, and skip the whole range.
    """
    for first in _PORTS[::_PORTS_PER_PROCESS]:
        with contextlib.suppress(OSError):
            claim = socket.create_server(("127.0.0.1", first))
            atexit.register(claim.close)
            return itertools.cycle(range(first + 1, first + _PORTS_PER_PROCESS))
    raise DemoError(f"No ports are free from {_PORTS.start} to {_PORTS.stop}.")


def free_port() -> int:
    while True:
        port = next(_reserved_ports())
        with contextlib.suppress(OSError), socket.create_server(("", port)):
            return port


def _scratch_space() -> str:
    """Return the folder for the cluster's files: the RAM disk if it has room, or else /tmp.

    A raylet empties its dump file before it writes the next dump. On a busy disk the file can stay
    empty for longer than a scan waits, and the node is then not inspected.
    """
    with contextlib.suppress(OSError):
        if os.access(_RAM_DISK, os.W_OK) and shutil.disk_usage(_RAM_DISK).free > _MIN_FREE_BYTES:
            return _RAM_DISK
    return "/tmp"


@dataclass
class LocalNode:
    """One Ray node of a LocalCluster, with the processes that were launched for it."""

    ip: str
    folder: Path
    flags: Sequence[str]
    env: Mapping[str, str]
    mark: str = field(default_factory=lambda: secrets.token_hex(8))
    launched: list[subprocess.Popen[Any]] = field(default_factory=list)

    def processes(self) -> list[psutil.Process]:
        """Return the live processes that were started for this node, and no others."""
        found: dict[int, psutil.Process] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                # A worker loses the mark when Ray's process title overwrites its environment. The
                # worker still has the session id of the process that launched the node.
                ours = os.getsid(process.pid) in (each.pid for each in self.launched)
                if ours or process.environ().get(_NODE_MARK_VARIABLE) == self.mark:
                    found |= {each.pid: each for each in (process, *process.children(True))}
        return [process for process in found.values() if is_running(process)]

    def kill(self) -> None:
        def all_gone() -> bool:
            left = self.processes()
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not left

        until(all_gone, f"the processes of {self.ip} to end", cleaning_up=True)
        while self.launched:
            self.launched.pop().wait()


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class LocalCluster:
    """A local Ray cluster, with a head that has no CPUs and any number of worker nodes.

    The GCS's store survives the head, so `fail_over` can replace the head. Use the cluster as a
    context manager, which kills every node at the end.
    """

    def __init__(
        self,
        *,
        python: str = sys.executable,
        env: Mapping[str, str] | None = None,
        system_config: Mapping[str, object] | None = None,
        dashboard: bool = False,
    ) -> None:
        self.python = python
        self.port = free_port()
        self.address = f"127.0.0.2:{self.port}"
        self.nodes: list[LocalNode] = []
        self._extra_env = dict(env or {})
        self.system_config = dict(system_config or {})
        self._dashboard = dashboard

    def __enter__(self) -> Self:
        # The name is short because the paths of Ray's Unix sockets must fit in 107 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="rlr", dir=_scratch_space()))
        inherited = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
        self.env = {
            **inherited,
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self.folder)),
            # Ray listens on every network interface, so require a token.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_gcs_rpc_server_reconnect_timeout_s": "600",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_enable_metrics_collection": "false",
            **self._extra_env,
        }
        return self

    def __exit__(self, *_: object) -> None:
        # A second Ctrl-C must not leave half of the cluster running.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            for node in reversed(self.nodes):
                node.kill()
            shutil.rmtree(self.folder, ignore_errors=True)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def start_head(self) -> LocalNode:
        store = {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(self.folder / "store")}
        flags = [
            "--head",
            f"--port={self.port}",
            "--num-cpus=0",
            "--num-gpus=0",
            f"--system-config={json.dumps(self.system_config)}",
            f"--include-dashboard={self._dashboard}",
        ]
        if self._dashboard:
            flags += ["--dashboard-host=127.0.0.2", f"--dashboard-port={free_port()}"]
        uses_redis = "RAY_REDIS_ADDRESS" in self.env
        self.head = self._start("127.0.0.2", flags, {} if uses_redis else store)
        return self.head

    def add_node(
        self, cpus: int = 2, gpus: int = 1, env: Mapping[str, str] | None = None, **resources: float
    ) -> LocalNode:
        # Join through another loopback address than the head's own. Otherwise the next head would
        # think that Ray is already running at its address.
        flags = [
            f"--address=127.0.1.1:{self.port}",
            f"--num-cpus={cpus}",
            f"--num-gpus={gpus}",
            f"--resources={json.dumps(resources)}",
        ]
        return self._start(f"127.0.0.{len(self.nodes) + 2}", flags, env or {})

    def fail_over(self) -> None:
        self.head.kill()
        self.start_head()

    def spawn(self, node: LocalNode, command: Sequence[str], **options: Any) -> Any:
        """Start a process that belongs to a node, and is killed together with that node."""
        env = {**self.env, **options.pop("env", {}), _NODE_MARK_VARIABLE: node.mark}
        with (node.folder / "output.log").open("a") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **options}
            process = subprocess.Popen(
                command, env=env, cwd=node.folder, start_new_session=True, **options
            )
        node.launched.append(process)
        return process

    def _start(self, ip: str, flags: Sequence[str], env: Mapping[str, str]) -> LocalNode:
        node = LocalNode(ip, self.folder / str(len(self.nodes)), flags, env)
        node.folder.mkdir()
        self.nodes.append(node)
        self.restart(node)
        return node

    def restart(self, node: LocalNode) -> None:
        """Start Ray on a node where Ray is not running."""
        (node.folder / "output.log").write_text("")
        launcher = self.spawn(node, self._command(node), env={**node.env, "PYTHONUNBUFFERED": "1"})

        def started() -> bool:
            output = (node.folder / "output.log").read_text(errors="replace")
            if launcher.poll() is not None:
                raise DemoError(f"Ray did not start: {output[-700:]}")
            return "Ray runtime started" in output

        until(started, f"Ray to start on {node.ip}")

    def _command(self, node: LocalNode) -> list[str]:
        return [
            *(self.python, "-m", "ray.scripts.scripts", "start", "--block", *node.flags),
            "--disable-usage-stats",
            "--object-store-memory=100000000",
            f"--node-ip-address={node.ip}",
            f"--temp-dir={node.folder}",
            f"--dashboard-agent-listen-port={free_port()}",
            # Let workers take any free port, so that nodes and clusters on one machine do not
            # collide.
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
