"""A network namespace beside the pod tier's node, from which only the API server can be reached."""

import contextlib
import subprocess
from pathlib import Path

from tests.support import product
from tests.support.waiting import until

RULES = [
    {"apiGroups": ["ray.io"], "resources": ["rayclusters", "rayservices"], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]},
    {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["pods/portforward"], "verbs": ["get", "create"]},
]
# What --enforce needs besides, where the operator is installed.
READ_REPORTS = {"apiGroups": ["leasereaper.dev"], "resources": ["leasereports"], "verbs": ["get"]}
POST_EVENTS = {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}


def log_in(plane, namespace, name, rules=RULES):
    """The kubeconfig of a user who has these rights, by default those that the docs list."""
    rbac, metadata = "rbac.authorization.k8s.io", {"namespace": namespace, "name": name}
    common = {"apiVersion": f"{rbac}/v1", "metadata": metadata}
    subjects = [{"kind": "ServiceAccount", **metadata}]
    role = {"apiGroup": rbac, "kind": "Role", "name": name}
    plane.apply(
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        {**common, "kind": "Role", "rules": rules},
        {**common, "kind": "RoleBinding", "roleRef": role, "subjects": subjects},
    )
    return plane.service_account_kubeconfig(namespace, name)


class Laptop:
    def __init__(self, enter, kubeconfig):
        self.enter = enter
        self.env = {
            "KUBECONFIG": str(kubeconfig),
            "HOME": str(kubeconfig.parent),  # kubectl keeps a cache there.
            "no_proxy": "10.0.0.0/8,localhost",  # A proxy's exceptions often include the pods.
        }

    def run(self, *arguments, **settings):
        command = (*self.enter, *product.COMMAND)
        done = product.run(*arguments, env=self.env, command=command, **settings)
        print(done.stdout, done.stderr)
        return done


@contextlib.contextmanager
def laptop(kube):
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        ours, theirs = Path("/proc/self/ns/net"), Path(f"/proc/{holder.pid}/ns/net")
        until(lambda: theirs.readlink() != ours.readlink(), "the laptop's network")
        port = kube.url.rpartition(":")[2]
        on_the_node = f"""
            ip link add laptop type veth peer name eth0 netns {holder.pid}
            ip address add 10.245.0.1/30 dev laptop && ip link set laptop up
            iptables -I INPUT -i laptop -p tcp ! --dport {port} -j REJECT
            iptables -I FORWARD -i laptop -j REJECT
        """
        kube.run("sh", "-ec", on_the_node)
        on_the_laptop = f"""
            ip link set lo up && ip address add 10.245.0.2/30 dev eth0 && ip link set eth0 up
            ip route add {kube.address}/32 via 10.245.0.1
        """
        enter = ("nsenter", f"--target={holder.pid}", "--net")
        subprocess.run([*enter, "sh", "-ec", on_the_laptop], check=True)
        yield Laptop(enter, log_in(kube, "default", "on-call", [*RULES, READ_REPORTS, POST_EVENTS]))
