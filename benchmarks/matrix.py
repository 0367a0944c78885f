"""The leaks and the look-alikes on each version of Ray, with this one install of the product."""

import contextlib
import os
import signal
import sys
import traceback

from benchmarks.measures import scratch
from lease_reaper.demo.cluster import LocalCluster
from tests.real_ray.test_lookalikes import lookalikes_survive
from tests.support.links import require_own_network
from tests.support.local_ray import QUICK, alive, leak, old_ray_cluster
from tests.support.product import scan
from tests.support.tiers import TOOLS

SHORT_GRACES = {
    "zombie_actor_grace_seconds": 3,
    "unresponsive_worker_grace_seconds": 2,
    "graceful_shutdown_seconds": 1,
}


class MountedCluster(LocalCluster):
    """An old Ray gives every node the head's temp dir. Here each node sees its own at that path."""

    def spawn(self, node, command, **options):
        shared = self.folder / "ray"
        shared.mkdir(exist_ok=True)
        script = f'mount --bind {node.folder} {shared} && exec "$@"'
        command = [f"--temp-dir={shared}" if "--temp-dir=" in word else word for word in command]
        return super().spawn(
            node, ["unshare", "--mount", "sh", "-c", script, "-", *command], **options
        )


def verdict(ray, *flags, **settings):
    """What a scan says, in a few words."""
    code, result = scan(ray.cluster, *flags, **QUICK | settings)
    if code == 2:
        error = result["error"] or result["nodes"]["uninspected"][0]
        return f"not inspected: {error['reason']}"
    words = [each["held_because"] or each["outcome"] for each in result["findings"]]
    return ", ".join(words) or "no leak"


def stale_lease(cluster):
    with cluster() as ray:
        orphan = leak(ray)
        audit = verdict(ray)
        assert alive(orphan)
        assert (audit, verdict(ray, "--enforce")) == ("would-reap", "reaped")
        assert ray.driver.until("pid_of('B')", "the waiting actor") != orphan
        return "reaped"


def frozen_orphan(cluster):
    with cluster() as ray:
        orphan = leak(ray)
        os.kill(orphan, signal.SIGSTOP)
        said = verdict(ray, "--enforce", reap_unresponsive_workers=True, **SHORT_GRACES)
        assert alive(orphan) == (said != "reaped")
        return said


def zombie_actor(cluster):
    with cluster() as ray:
        ray.occupy("A", "lifetime='detached'")
        ray.fail_over()
        ray.driver.run("ray.kill(actors['A'])")
        said = verdict(ray, "--enforce", **SHORT_GRACES)
        ray.occupy("B")
        return said


def lookalikes(cluster):
    with scratch() as folder:
        return f"{lookalikes_survive(cluster, folder)} survive"


CHECKS = stale_lease, lookalikes, zombie_actor, frozen_orphan


def row(version):
    def cluster(*arguments):
        return old_ray_cluster(version, *arguments, kind=MountedCluster)

    for check in CHECKS:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                cell = check(cluster)
        except Exception:
            traceback.print_exc()
            cell = "FAILED"
        yield cell


def installed(version):
    return next(TOOLS.glob(f"ray-{version}/lib/*/*/ray-*.dist-info")).stem.removeprefix("ray-")


def main(versions):
    require_own_network()
    table = [["Ray", *(check.__name__.replace("_", " ") for check in CHECKS)]]
    print("|", " | ".join(table[0]), "|\n|" + " --- |" * len(table[0]), flush=True)
    for version in versions:
        table.append([installed(version), *row(version)])
        print("|", " | ".join(table[-1]), "|", flush=True)
    return any("FAILED" in cells for cells in table)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
