"""`lease-reaper demo`."""

import importlib.util
import os
import signal
import subprocess
import sys

import typer

from lease_reaper.cli import scan
from lease_reaper.core.errors import UsageError
from lease_reaper.demo.cluster import DemoError, LocalCluster
from lease_reaper.demo.scenario import Scenario

_INTERRUPTED = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run() -> int:
    if sys.platform != "linux":
        raise UsageError("The demo needs Linux, where every 127.x address is loopback.")
    if not importlib.util.find_spec("ray"):
        raise UsageError("The demo needs Ray. Install it with: pip install 'ray[default]>=2.61'")
    try:
        with LocalCluster() as cluster:
            _interrupt_on_signals()
            _play(cluster)
    except KeyboardInterrupt:
        _say("Interrupted. The cluster is gone.")
        return _INTERRUPTED
    _say("Done. The cluster is gone.")
    return 0


def _play(cluster: LocalCluster) -> None:
    _say("1/6 Starting a real Ray cluster: a head, and a node with one logical GPU.")
    cluster.start_head()
    scenario = Scenario(cluster, cluster.add_node())

    _say("2/6 Actor A takes the GPU. Actor B asks for one, and waits in the raylet's queue.")
    scenario.occupy("A")
    scenario.queue("B")

    _say("3/6 The head dies, and a new one starts on the same GCS store.")
    scenario.fail_over()
    orphan = scenario.release("A")
    typer.echo(f"A ends, and the raylet grants the dead GCS's request to pid {orphan}.")
    typer.echo("That worker now holds the GPU for nobody, and B would wait for ever.")

    _scan("4/6", cluster, expected=scan.LEAK)
    if scenario.driver.run("pid_of('B')"):
        raise DemoError("Actor B started before the reap, so there was no leak.")

    _scan("5/6", cluster, "--enforce", expected=scan.NO_LEAK)

    pid = scenario.until_started("B")
    _say(f"6/6 Actor B has started on the reclaimed GPU, as pid {pid}.")


def _scan(step: str, cluster: LocalCluster, *flags: str, expected: int) -> None:
    arguments = ["scan", "--address", cluster.address, *flags]
    _say(f"{step} lease-reaper {' '.join(arguments)}")
    # With the cluster's token and the default settings, whatever variables the caller has set.
    env = {**cluster.env, "TERM": os.environ.get("TERM", "dumb")}
    code = subprocess.run([sys.executable, "-m", "lease_reaper", *arguments], env=env).returncode
    if code != expected:
        raise DemoError(f"The scan exited with {code}, where {expected} was expected.")


def _interrupt_on_signals() -> None:
    """Only at the first, so that another cannot cut the clean-up short."""

    def interrupt(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in _SIGNALS:
        signal.signal(number, interrupt)


def _say(step: str) -> None:
    typer.secho(f"\n{step}", bold=True)
