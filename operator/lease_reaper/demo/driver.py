"""A Ray driver in a process of its own, so that it can run under another Ray, or in a pod."""

import json
import select
import subprocess
from pathlib import Path
from typing import Any, Self

from lease_reaper.demo.cluster import DemoError, LocalCluster, LocalNode, until

PROGRAM = Path(__file__).with_name("job.py")
PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
_REPLY_TIMEOUT_SECONDS = 180


class Driver:
    def __init__(self, process: Any, log: Path) -> None:
        self._process = process
        self._log = log

    @classmethod
    def on(cls, cluster: LocalCluster, node: LocalNode) -> Self:
        # -P keeps this folder off the module path, and so off that of Ray's workers.
        command = [cluster.python, "-P", str(PROGRAM), cluster.address, node.ip]
        return cls(cluster.spawn(node, command, **PIPES), node.folder / "output.log")

    def run(self, code: str) -> Any:
        """Run Python beside the names of `job.py`. Returns the value of a last expression."""
        print(json.dumps(code), file=self._process.stdin, flush=True)
        answered, _, _ = select.select([self._process.stdout], [], [], _REPLY_TIMEOUT_SECONDS)
        line = self._process.stdout.readline() if answered else ""
        if not line:
            raise DemoError(f"The Ray driver did not answer: {self._log.read_text()[-700:]}")
        reply = json.loads(line)
        if "error" in reply:
            raise DemoError(f"The Ray driver failed: {reply['error'][-700:]}")
        return reply["value"]

    def until(self, code: str, what: str) -> Any:
        return until(lambda: self.run(code), what)
