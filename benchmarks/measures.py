"""Measurements and other helpers that the benchmarks share."""

import contextlib
import io
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.product import Service, total
from tests.support.waiting import until

MIB = 1 << 20
SCRAPES = 30


def show(figure, value):
    print(f"{figure}: {value}", flush=True)


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="rlr") as folder:
        yield Path(folder)


@contextlib.contextmanager
def quietly(service: Service):
    """Run a Service, and print its log at the end only after a failure."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context(service)
        with contextlib.redirect_stdout(io.StringIO()):
            stack.close()


def sweep_seconds(service, sweeps):
    """Return the mean duration of at least that many scans, leaving out the first scan.

    A scrape sums up every node, which takes time from a scan. So the scrapes are as rare as a
    Prometheus would make them.
    """

    def after(least):
        text = service.get("/metrics")[1]
        count, seconds = (total(text, f"scan_duration_seconds_{x}") for x in ("count", "sum"))
        return (count or 0) >= least and (count, seconds)

    first, before = until(lambda: after(1), "the first sweep", interval=1)
    last, then = until(lambda: after(first + sweeps), "the sweeps", timeout=600, interval=SCRAPES)
    return (then - before) / (last - first)


def share_of_a_core(pid, seconds):
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


def peak_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def command_seconds(command, env, rounds):
    """Return the median time from the command's start to its exit."""

    def once():
        began = time.perf_counter()
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(rounds))
