"""Starts and ends real Ray nodes, without root. Each has its own loopback address and temp dir."""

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

# Marks every process of one node, however it has been reparented.
_NODE_MARK_VARIABLE = "RAY_LEASE_REAPER_LOCAL_NODE"
_TIMEOUT_SECONDS = 180
# Below the range that the kernel hands out, so no outgoing connection takes one before Ray does.
_PORTS = range(20000, 32000)
_PORTS_PER_PROCESS = 300
_RAM_DISK = "/dev/shm"
_MIN_FREE_BYTES = 1 << 30


class DemoError(ReaperError):
    pass


INTERRUPTED = threading.Event()


def raise_if_interrupted() -> None:
    if INTERRUPTED.is_set():
        raise DemoError("Interrupted.")


def until(condition: Callable[[], T | None], what: str, *, cleaning_up: bool = False) -> T:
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
    """Ports that no process running side by side will pick. Holding the first reserves the rest."""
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
    """Memory, if there is room.

    A raylet empties its dump before it writes the next. On a busy disk the file can stay empty for
    longer than a scan waits, and the node is then not inspected.
    """
    with contextlib.suppress(OSError):
        if os.access(_RAM_DISK, os.W_OK) and shutil.disk_usage(_RAM_DISK).free > _MIN_FREE_BYTES:
            return _RAM_DISK
    return "/tmp"


@dataclass
class LocalNode:
    ip: str
    folder: Path
    flags: Sequence[str]
    env: Mapping[str, str]
    mark: str = field(default_factory=lambda: secrets.token_hex(8))
    launched: list[subprocess.Popen[Any]] = field(default_factory=list)

    def processes(self) -> list[psutil.Process]:
        """The live processes that were started for this node, and no others."""
        found: dict[int, psutil.Process] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                # Ray's process titles overwrite the environment, but a worker keeps its session.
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
    """A head with no CPUs, whose GCS store outlives it, and any number of worker nodes."""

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
        # Short, since the paths of Ray's sockets must fit in 107 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="rlr", dir=_scratch_space()))
        inherited = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
        self.env = {
            **inherited,
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self.folder)),
            # Ray listens on every interface.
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

    def add_node(self, cpus: int = 2, gpus: int = 1, **resources: float) -> LocalNode:
        # Through an address other than the head's own, or the next head thinks that Ray is running.
        flags = [
            f"--address=127.0.1.1:{self.port}",
            f"--num-cpus={cpus}",
            f"--num-gpus={gpus}",
            f"--resources={json.dumps(resources)}",
        ]
        return self._start(f"127.0.0.{len(self.nodes) + 2}", flags, {})

    def fail_over(self) -> None:
        self.head.kill()
        self.start_head()

    def spawn(self, node: LocalNode, command: Sequence[str], **options: Any) -> Any:
        """Start a process that belongs to a node, and ends with it."""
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
        """Start Ray on a node that is not running it."""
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
            # Any free port, so that nodes and clusters on one machine do not collide.
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
