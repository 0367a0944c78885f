"""What the benchmarks share."""

import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.product import Service
from tests.support.waiting import until

MIB = 1 << 20


def show(figure, value):
    print(f"{figure}: {value}", flush=True)


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="rlr") as folder:
        yield Path(folder)


@contextlib.contextmanager
def quietly(service: Service):
    """A Service prints its log at the end, which only a failure needs."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context(service)
        with contextlib.redirect_stdout(io.StringIO()):
            stack.close()


def sweep_seconds(service, sweeps):
    """The median of that many sweeps after the first. The sweep interval must be 2 s or more."""
    seen = {}

    def note():
        text = service.get("/metrics")[1]
        count, total = (
            float(text.rpartition(f"duration_seconds_{part}")[2].split()[1])
            for part in ("count", "sum")
        )
        seen[count] = total
        return count > sweeps

    until(note, "the sweeps", timeout=600, interval=1)
    return statistics.median(seen[n] - seen[n - 1] for n in seen if n > 1 and n - 1 in seen)


def share_of_a_core(pid, seconds):
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


def peak_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
