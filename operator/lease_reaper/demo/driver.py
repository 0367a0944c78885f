"""A Ray driver in a process of its own, which can be made to die with its node."""

import json
import select
import subprocess
from pathlib import Path
from typing import Any

from lease_reaper.demo.cluster import DemoError, LocalCluster, LocalNode, until

_PROGRAM = Path(__file__).with_name("job.py")
_PATIENCE = 180


class Driver:
    def __init__(self, cluster: LocalCluster, node: LocalNode) -> None:
        # -P keeps this folder off the module path, and so off that of Ray's workers.
        command = [cluster.python, "-P", str(_PROGRAM), cluster.address, node.ip]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = cluster.spawn(node, command, **pipes)
        self._log = node.folder / "output.log"

    def run(self, code: str) -> Any:
        """Run Python beside the names of `job.py`. Returns the value of a last expression."""
        print(json.dumps(code), file=self._process.stdin, flush=True)
        answered, _, _ = select.select([self._process.stdout], [], [], _PATIENCE)
        line = self._process.stdout.readline() if answered else ""
        if not line:
            raise DemoError(f"The Ray driver did not answer: {self._log.read_text()[-700:]}")
        reply = json.loads(line)
        if "error" in reply:
            raise DemoError(f"The Ray driver failed: {reply['error'][-700:]}")
        return reply["value"]

    def until(self, code: str, what: str) -> Any:
        return until(lambda: self.run(code), what)
