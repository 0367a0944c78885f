"""A sidecar beside a Ray that checks its callers with the API server.

Ray takes its tokens from fixed paths, so this runs in a mount namespace of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

from tests.kube.site import Site, control_plane
from tests.support import product
from tests.support.local_ray import QUICK, leak, ray_cluster


def mount_tokens(site):
    """As the kubelet would, for a ServiceAccount with the rights that KubeRay's sample gives."""
    assert Path("/proc/self/ns/mnt").readlink() != Path(f"/proc/{os.getppid()}/ns/mnt").readlink()
    subprocess.run(["mount", "--types", "tmpfs", "secrets", "/var/run/"], check=True)
    rule = {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["ray:write"]}
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "rules": [rule]}
    site.plane.apply(role | {"metadata": {"name": "ray-writer"}})
    site.kubectl("create", "serviceaccount", "ray")
    for name in ("ray-writer", "system:auth-delegator"):
        flags = (f"--clusterrole={name}", f"--serviceaccount={site.namespace}:ray")
        site.kubectl("create", "clusterrolebinding", f"ray-{name}", *flags)
    for issuer in ("kubernetes.io", "ray.io"):
        folder = Path("/var/run/secrets", issuer, "serviceaccount")
        folder.mkdir(parents=True)
        (folder / "token").write_text(site.plane.service_account_token(site.namespace, "ray"))
        (folder / "ca.crt").write_text(site.plane.ca_file.read_text())


def main(folder):
    with control_plane(folder) as plane:
        site = Site(plane, folder)
        mount_tokens(site)
        env = {
            "RAY_AUTH_TOKEN": "",
            "RAY_ENABLE_K8S_TOKEN_AUTH": "true",
            "RAY_CLUSTER_NAME": "ray",
            "RAY_CLUSTER_NAMESPACE": site.namespace,
            "KUBERNETES_SERVICE_HOST": plane.address,
            "KUBERNETES_SERVICE_PORT": plane.url.rpartition(":")[2],
        }
        with ray_cluster(env=env) as ray:
            orphan = leak(ray)
            settings = {"ray_temp_dir": ray.node.folder, "look_interval_seconds": 1, **QUICK}
            with product.Service(folder, "sidecar", "--enforce", **settings) as sidecar:
                assert sidecar.finding(outcome="reaped")["pid"] == orphan
            stranger = {"RAY_AUTH_TOKEN": "another"}
            refused = product.run("scan", "--address", ray.cluster.address, env=stranger)
            assert "refused the token" in refused.stderr
        assert any(
            "tokenreviews" in x["requestURI"] for x in plane.requests_by(site.namespace, "ray")
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
