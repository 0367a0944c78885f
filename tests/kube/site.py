"""One namespace of a real API server, with an operator that has only the chart's rights."""

import contextlib
import secrets

from tests.support import chart, kuberay, product
from tests.support.control_plane import ControlPlane
from tests.support.local_ray import QUICK
from tests.support.waiting import until

ENFORCE = {"leasereaper.dev/mode": "enforce"}
REPORTS_API = "/apis/leasereaper.dev/v1alpha1"
CONTAINER = {"name": "ray", "image": "ray"}


@contextlib.contextmanager
def control_plane(folder, **options):
    with ControlPlane(folder, **options) as plane:
        plane.install_crds(chart.CHART / "crds")
        yield plane


def cluster_spec(port=6379, **more):
    template = {"spec": {"containers": [CONTAINER]}}
    return {"headGroupSpec": {"rayStartParams": {"port": str(port)}, "template": template}, **more}


def _auth(ray, secret):
    return kuberay.token_from(secret) if ray.cluster.env["RAY_AUTH_MODE"] == "token" else []


class Site:
    def __init__(self, plane, folder):
        self.plane, self.folder = plane, folder
        self.namespace = f"site-{secrets.token_hex(3)}"
        plane.kubectl("create", "namespace", self.namespace)

    def kubectl(self, *arguments, **options):
        return self.plane.kubectl("--namespace", self.namespace, *arguments, **options)

    # What KubeRay would make

    def create(self, kind, name, spec, annotations=None, owner=None):
        body = kuberay.ray_object(kind, name, spec, self.namespace, annotations, owner)
        return self.plane.apply(body, manager="kuberay-operator" if owner else "kubectl")[0]

    def secret(self, name, **data):
        self.plane.apply(kuberay.secret(name, self.namespace, **data))

    def pod(self, cluster, node_type, ip, env=(), **spec):
        template = {"spec": {"containers": [{**CONTAINER, "env": list(env)}], **spec}}
        [pod] = self.plane.apply(kuberay.pod_of(cluster, node_type, template))
        status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}]}
        self.plane.set_status("pod", pod["metadata"]["name"], status, self.namespace)
        return pod

    def stand_for(self, ray, name="ray", annotations=None, owner=None, head_env=(), **spec):
        """A RayCluster, a Secret and pods for a real local cluster."""
        local = ray.cluster
        cluster = self.create("RayCluster", name, cluster_spec(local.port), annotations, owner)
        self.secret(name, auth_token=local.env["RAY_AUTH_TOKEN"])
        self.pod(cluster, "worker", ray.node.ip, **spec)
        self.pod(cluster, "head", local.head.ip, [*_auth(ray, name), *head_env], **spec)
        return cluster

    def replace_head(self, ray, cluster):
        name = cluster["metadata"]["name"]
        self.kubectl("delete", "pods", f"--selector=ray.io/cluster={name},ray.io/node-type=head")
        ray.fail_over()
        self.pod(cluster, "head", ray.cluster.head.ip, _auth(ray, name))

    def annotate(self, target="raycluster/ray", **values):
        names = {f"leasereaper.dev/{key.replace('_', '-')}": v for key, v in values.items()}
        changes = [f"{key}-" if v is None else f"{key}={v}" for key, v in names.items()]
        self.kubectl("annotate", "--overwrite", target, *changes)

    # The product

    def operator(self, values=None, env=None, **settings):
        usual = {"singleNamespaceInstall": True, "leaderElectionEnabled": False}
        objects = chart.render(usual | (values or {}), namespace=self.namespace)
        roles = ("Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding")
        self.plane.apply(*chart.of_kind(objects, "ServiceAccount", *roles))
        kubeconfig = self.plane.service_account_kubeconfig(self.namespace, chart.NAME)
        env = chart.operator_environment(objects) | {"KUBECONFIG": str(kubeconfig)} | (env or {})
        return product.Service(self.folder, "operator", env=env, **QUICK | settings)

    def requests(self):
        return self.plane.requests_by(self.namespace, chart.NAME)

    def report(self, name="ray"):
        return self.plane.read(f"{REPORTS_API}/namespaces/{self.namespace}/leasereports/{name}")

    def until_status(self, name="ray", **wanted):
        def found():
            status = (self.report(name) or {}).get("status", {})
            return status if wanted.items() <= status.items() else None

        return until(found, f"the report of {name} to have {wanted}")

    def until_condition(self, kind, reason, name="ray"):
        def found():
            condition = kuberay.condition(self.report(name), kind)
            return condition if condition.get("reason") == reason else None

        return until(found, f"the condition {kind} of {name} to be {reason}")

    def event_reasons(self, name="ray"):
        return kuberay.event_reasons(self.plane, name, self.namespace)

    def until_event(self, reason, name="ray"):
        until(lambda: reason in self.event_reasons(name), f"the Event {reason}", interval=0.5)
