"""Cgroups of the node's own, below the caller's, so that the caller's limits still apply."""

import contextlib
import os
from pathlib import Path

from tests.support.tiers import unavailable
from tests.support.waiting import until

ROOT = Path("/sys/fs/cgroup")


@contextlib.contextmanager
def own_cgroups(tier):
    made = []
    try:
        for parent in _parents(tier):
            made.append(group := parent / f"lease-reaper-test-{os.getpid()}")
            group.mkdir()
            if parent.is_relative_to(ROOT / "cpuset"):
                for name in ("cpuset.cpus", "cpuset.mems"):
                    (group / name).write_text((parent / name).read_text())
            _weigh(group)
        yield made
    finally:
        until(lambda: all([_remove(group) for group in made]), "the node's cgroups to empty")  # noqa: C419


def _weigh(group):
    """Busy cores are shared out by session or cgroup. A local Ray cluster has a session a node."""
    for name, usual in (("cpu.shares", 1024), ("cpu.weight", 100)):
        if (group / name).exists():
            (group / name).write_text(str(2 * usual))


def _parents(tier):
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    if len(lines) > 1:
        return [ROOT / (name.removeprefix("name=") or "unified") / at[1:] for _, name, at in lines]
    # Under v2 it has to be an ancestor: a group with processes hands no controllers down.
    own = ROOT / lines[0][2][1:]
    for group in (own, *own.parents):
        control = group / "cgroup.subtree_control"
        if control.exists() and {"cpu", "cpuset", "memory"} <= set(control.read_text().split()):
            return [group]
    return unavailable(tier, "no cgroup above this one hands down cpu, cpuset and memory")


def _remove(group):
    for folder, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):
            Path(folder).rmdir()
    return not group.exists()
