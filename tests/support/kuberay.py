"""The objects that KubeRay makes for a RayCluster, with its labels and owners."""

import base64
import copy
import secrets

from lease_reaper.kube.objects import Pod


def controlled_by(owner):
    names = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True, **names}]


def ray_object(kind, name, spec, namespace="default", annotations=None, owner=None):
    metadata = {"name": name, "namespace": namespace, "annotations": annotations or {}}
    metadata |= {"ownerReferences": controlled_by(owner)} if owner else {}
    return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def secret(name, namespace="default", **data):
    encoded = {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": encoded}


def token_from(secret_name):
    reference = {"secretKeyRef": {"name": secret_name, "key": "auth_token"}}
    return [
        {"name": "RAY_AUTH_MODE", "value": "token"},
        {"name": "RAY_AUTH_TOKEN", "valueFrom": reference},
    ]


def pod_of(cluster, node_type, template):
    name = cluster["metadata"]["name"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {}, **copy.deepcopy(template)}
    labels = {"ray.io/cluster": name, "ray.io/node-type": node_type, "ray.io/is-ray-node": "yes"}
    pod["metadata"] |= {
        "name": f"{name}-{node_type}-{secrets.token_hex(3)}",
        "namespace": cluster["metadata"]["namespace"],
        "labels": pod["metadata"].get("labels", {}) | labels,
        "ownerReferences": controlled_by(cluster),
    }
    return pod


def head_service(cluster):
    name = cluster["metadata"]["name"]
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {
            "name": f"{name}-head-svc",
            "namespace": cluster["metadata"]["namespace"],
            "ownerReferences": controlled_by(cluster),
        },
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {"ray.io/cluster": name, "ray.io/node-type": "head"},
            "ports": [{"name": "gcs-server", "port": 6379}],
        },
    }


def condition(report, name):
    listed = (report or {}).get("status", {}).get("conditions", [])
    return next((each for each in listed if each["type"] == name), {})


def event_reasons(plane, cluster_name, namespace="default"):
    events = plane.list("events", namespace, f"--field-selector=involvedObject.name={cluster_name}")
    return [each["reason"] for each in events if each["involvedObject"]["kind"] == "RayCluster"]


def cached_pod(name, *ips, labels=None):
    """A running pod of the namespace `team`, as the operator's cache has it."""
    metadata = {"uid": name, "name": name, "namespace": "team", "labels": labels}
    status = {"phase": "Running", "podIPs": [{"ip": ip} for ip in ips]}
    spec = {"containers": [{"name": "ray"}]}
    return Pod.read({"metadata": metadata, "spec": spec, "status": status})
