"""The chart, installed on the pod tier's node, and what its pods say."""

import json

from tests.support import product
from tests.support.chart import CHART, NAME, NAMESPACE
from tests.support.waiting import until

IMAGE = "localhost/ray-lease-reaper:test"


def install(kube, *values, major=4, chart=CHART, image=IMAGE):
    repository, _, tag = image.partition(":")
    settings = [
        f"--set={each}" for each in (f"image.repository={repository}", f"image.tag={tag}", *values)
    ]
    flags = ("--install", "--reset-values", "--wait", "--namespace", NAMESPACE)
    kube.helm("upgrade", NAME, chart, *flags, *settings, major=major)


def injected(body):
    return json.loads(product.run("inject", "--image", IMAGE, stdin=json.dumps(body)).stdout)


def operator_pods(kube):
    pods = kube.list("pods", NAMESPACE, f"--selector=app.kubernetes.io/name={NAME}")
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def logged(kube, pod, container, event):
    lines = map(json.loads, kube.logs(pod, container))
    return [line for line in lines if line.get("event") == event]


def metric(kube, pod, name, port=8080, **labels):
    place = f"{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}:{port}"
    found = kube.kubectl("get", f"--raw=/api/v1/namespaces/{place}/proxy/metrics", check=False)
    return product.total(found.stdout, name, **labels)


def leader(kube):
    def found():
        return [pod for pod in operator_pods(kube) if metric(kube, pod, "leader")]

    [pod] = until(found, "a leader", interval=1)
    return pod
