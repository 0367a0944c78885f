"""`lease-reaper demo` causes the leak on a real local Ray cluster, then shows it and reaps it."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys

import typer

from lease_reaper.cli import scan
from lease_reaper.demo.cluster import INTERRUPTED, DemoError, LocalCluster, raise_if_interrupted
from lease_reaper.demo.page import DemoPage, pause
from lease_reaper.demo.scenario import Scenario
from lease_reaper.model.errors import UsageError

_INTERRUPTED_EXIT_CODE = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(*, ui: bool, browser: bool) -> int:
    if sys.platform != "linux":
        raise UsageError("The demo needs Linux, where every 127.x address is loopback.")
    if not importlib.util.find_spec("ray"):
        raise UsageError("The demo needs Ray. Install it with: pip install 'ray[default]>=2.61'")
    # Only set a flag. A KeyboardInterrupt could cut the clean-up short, or be swallowed by one of
    # gRPC's destructors.
    for number in _SIGNALS:
        signal.signal(number, lambda *_: INTERRUPTED.set())
    try:
        with LocalCluster() as cluster, contextlib.closing(DemoPage(cluster, browser)) as page:
            _play(cluster, page if ui else None)
    except (DemoError, OSError):
        # Ctrl-C also reaches the child processes, so the current step is expected to fail.
        if not INTERRUPTED.is_set():
            raise
    if INTERRUPTED.is_set():
        _say("Interrupted. The cluster is gone.")
        return _INTERRUPTED_EXIT_CODE
    _say("Done. The cluster is gone.")
    return 0


def _play(cluster: LocalCluster, page: DemoPage | None) -> None:
    _say("1/8 Starting a real Ray cluster: a head, and a node with one logical GPU.")
    cluster.start_head()
    scenario = Scenario(cluster, cluster.add_node())

    _say("2/8 Actor A takes the GPU. Actor B asks for one, and waits in the raylet's queue.")
    scenario.occupy("A")
    scenario.queue("B")
    if page:
        typer.echo(f"The page is at {page.start()}")
        pause("It shows that A holds the GPU, and why B waits.", "cause the leak")

    _say("3/8 The head dies, and a new one starts on the same GCS store.")
    scenario.fail_over()
    orphan = scenario.release("A")
    typer.echo(f"A ends, and the raylet grants the dead GCS's request to pid {orphan}.")
    typer.echo("That worker now holds the GPU for nobody, and B would wait for ever.")

    _command("4/8", cluster, "gpus", expected=0)
    _command("5/8", cluster, "scan", expected=scan.LEAK)
    if scenario.driver.run("pid_of('B')"):
        raise DemoError("Actor B started before the reap, so there was no leak.")
    if page:
        pause("The page shows the leaked GPU, and its evidence once it has proven it.", "reap it")

    _command("6/8", cluster, "scan", "--enforce", expected=scan.NO_LEAK)

    pid = scenario.until_started("B")
    _say(f"7/8 Actor B has started on the reclaimed GPU, as pid {pid}.")
    _command("8/8", cluster, "gpus", expected=0)
    if page:
        pause("The page shows that B holds the GPU, and that nothing waits.", "end the demo")


def _command(step: str, cluster: LocalCluster, command: str, *flags: str, expected: int) -> None:
    arguments = [command, "--address", cluster.address, *flags]
    raise_if_interrupted()
    _say(f"{step} lease-reaper {' '.join(arguments)}")
    # Use the cluster's token and the default settings, and ignore the caller's variables.
    env = {**cluster.env, "TERM": os.environ.get("TERM", "dumb")}
    code = subprocess.run([sys.executable, "-m", "lease_reaper", *arguments], env=env).returncode
    if code != expected:
        raise DemoError(f"`{command}` exited with {code}, where {expected} was expected.")


def _say(step: str) -> None:
    typer.secho(f"\n{step}", bold=True)
