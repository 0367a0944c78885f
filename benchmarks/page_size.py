"""Measures how fast `ui` serves each view of a large fleet, and how large each view is.

The reports are made up, and stored in a real API server. The run fails if a view misses a limit.
"""

import statistics
import sys
import time

from benchmarks.measures import scratch, show
from tests.kube.site import control_plane
from tests.page import fleets
from tests.page.command import running_ui
from tests.support import product

MOST_SECONDS, MOST_BYTES = 1, 1_000_000
# Long enough that some requests come while `ui` is reading the reports again.
MEASURE_SECONDS = 60
LARGEST = "view=cluster&cluster=team-00/cluster-000"
# Each view's query, and a text that shows that the view is whole.
VIEWS = {
    "Fleet": ("", "31,840 GPUs"),
    "Fleet, searched": ("q=alice", "Matching holders"),
    "Fleet, idle holders": ("state=idle", "Matching holders"),
    "Cluster of 2,000 nodes": (LARGEST, "of 2,000 pods"),
    "Cluster of 2,000 nodes, searched": (f"{LARGEST}&q=alice&sort=use", "Busy, "),
    "Usage, 7 days": ("view=usage", "of 50 rows"),
    "Usage, 30 days, priced": ("view=usage&since=30d&by=cluster&price.H100=3", "Idle cost"),
}


def store(plane, objects):
    names = sorted({each["metadata"]["namespace"] for each in objects})
    plane.apply(
        *({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": x}} for x in names)
    )
    for start in range(0, len(objects), 200):
        plane.apply(*objects[start : start + 200])


def fetch(link, query, expected):
    began = time.perf_counter()
    status, text = product.get(f"{link}?{query}")
    assert status == 200
    assert expected in text, query
    return time.perf_counter() - began, len(text.encode())


def main():
    with scratch() as folder, control_plane(folder, ray_crds=None) as plane:
        store(plane, fleets.large_fleet(time.time()))
        with running_ui("-A", env={"KUBECONFIG": str(plane.kubeconfig)}) as link:
            began = time.perf_counter()
            for name in ("Fleet", "Usage, 7 days"):
                fetch(link, *VIEWS[name])
                show(f"First read for {name}", f"{time.perf_counter() - began:.1f} s")
            results, deadline = {name: [] for name in VIEWS}, time.monotonic() + MEASURE_SECONDS
            while time.monotonic() < deadline:
                for name, view in VIEWS.items():
                    results[name].append(fetch(link, *view))
    missed = []
    for name, fetches in results.items():
        seconds, sizes = zip(*fetches, strict=True)
        times = f"median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s"
        show(name, f"{times} of {len(seconds)}, {max(sizes) / 1000:.0f} kB")
        if max(seconds) >= MOST_SECONDS or max(sizes) >= MOST_BYTES:
            missed.append(name)
    if missed:
        sys.exit(f"Over {MOST_SECONDS} s or {MOST_BYTES:,} bytes: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
