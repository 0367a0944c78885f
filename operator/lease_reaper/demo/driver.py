"""Controls a Ray driver that runs in a separate process.

A separate process lets the driver use another version of Ray, or run in a pod.
"""

import json
import select
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from lease_reaper.demo.cluster import DemoError, LocalCluster, LocalNode, until

PROGRAM = Path(__file__).with_name("job.py")
PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
_REPLY_TIMEOUT_SECONDS = 180


class Driver:
    """A handle that sends Python code to a process that runs `job.py`, and reads the results."""

    def __init__(self, process: Any, log: Path) -> None:
        self._process = process
        self._log = log

    @classmethod
    def on(
        cls, cluster: LocalCluster, node: LocalNode, env: Mapping[str, str] | None = None
    ) -> Self:
        """Start a driver on a node of a local cluster, with any more variables in `env`."""
        # -P keeps this folder off the driver's module path, which Ray's workers would inherit.
        command = [cluster.python, "-P", str(PROGRAM), cluster.address, node.ip]
        process = cluster.spawn(node, command, env=env or {}, **PIPES)
        return cls(process, node.folder / "output.log")

    def run(self, code: str) -> Any:
        """Run Python code in the driver, with the globals of `job.py`.

        If the code ends with an expression, return the value of that expression.
        """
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
        """Run the code again and again until its value is true, and return that value."""
        return until(lambda: self.run(code), what)
