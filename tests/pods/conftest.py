import contextlib

import pytest

from tests.pods.node import ADDRESS, KubeNode
from tests.pods.ray_pods import KUBERAY, RayInPods, manifest
from tests.pods.release import operator_pods
from tests.support.chart import NAMESPACE


@pytest.fixture(scope="package")
def kube(tmp_path_factory):
    with KubeNode(tmp_path_factory.mktemp("node")) as node:
        node.kubectl("create", "namespace", NAMESPACE)
        node.kubectl(
            "label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted"
        )
        if KUBERAY:
            node.start_kuberay(KUBERAY)
        yield node


@pytest.fixture(scope="package")
def redis(kube):
    kube.start_redis()
    return f"{ADDRESS}:6379"


@pytest.fixture
def start_ray(kube, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    store.chmod(0o777)
    with contextlib.ExitStack() as stack:

        def start(name, annotations=None, edit=lambda body: body, **options):
            ray = RayInPods(kube, edit(manifest(name, store, annotations)), **options)
            stack.callback(ray.close)
            return ray

        yield start
        for pod in operator_pods(kube):
            print(*kube.logs(pod, "operator"), sep="\n")
