"""Runs `lease-reaper ui` beside the demo's cluster, and gives the user time to look at it."""

import os
import select
import subprocess
import sys
import time

from lease_reaper.demo.cluster import DemoError, LocalCluster, raise_if_interrupted

# With no terminal, nobody can press Enter, and the demo goes on after this long.
_PAUSE_SECONDS = 20
_POLL_SECONDS = 0.2


class DemoPage:
    """The process that serves the page. `close` ends it, if it was started."""

    def __init__(self, cluster: LocalCluster, browser: bool) -> None:
        self._cluster = cluster
        self._flags = [] if browser else ["--no-browser"]
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> str:
        """Start the page, and return its link."""
        # The browser needs the user's own variables, but Ray's and ours are those of the demo.
        ours = ("RAY_", "LEASE_REAPER_")
        env = {name: x for name, x in os.environ.items() if not name.upper().startswith(ours)}
        env |= {name: x for name, x in self._cluster.env.items() if name.startswith("RAY_AUTH_")}
        command = [sys.executable, "-m", "lease_reaper", "ui", "--address", self._cluster.address]
        self._process = subprocess.Popen(
            [*command, *self._flags], env=env, stdout=subprocess.PIPE, text=True
        )
        assert self._process.stdout
        if link := self._process.stdout.readline().strip():
            return link
        raise DemoError("The page did not start. The lines above say why.")

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def pause(what_is_shown: str, next_step: str) -> None:
    """Wait for Enter on a terminal, and otherwise for a fixed time."""
    terminal = [sys.stdin] if sys.stdin and sys.stdin.isatty() else []
    how = "Press Enter to" if terminal else f"In {_PAUSE_SECONDS} s the demo goes on to"
    print(f"\n{what_is_shown} {how} {next_step}.", flush=True)
    deadline = time.monotonic() + _PAUSE_SECONDS
    while terminal or time.monotonic() < deadline:
        raise_if_interrupted()
        if select.select(terminal, [], [], _POLL_SECONDS)[0]:
            sys.stdin.readline()
            return
