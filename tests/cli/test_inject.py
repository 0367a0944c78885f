"""`lease-reaper inject`."""

import json

import pytest
from ruamel.yaml import YAML

from tests.cli.test_bad_input import refusal
from tests.support import product
from tests.support.tiers import ROOT

CLUSTER = (ROOT / "manifests/examples/raycluster.yaml").read_text()
SERVICE = (ROOT / "manifests/examples/rayservice.yaml").read_text()
OTHER = "# Not Ray's.\nkind:   ConfigMap\ndata: {on: 010,   text: 'x'}  # as it is\n"


def inject(text, *flags):
    done = product.run("inject", *flags, stdin=text, image="reaper:1")
    assert done.returncode == 0, done.stderr
    return done.stdout


def load(text):
    return YAML(typ="safe").load(text)


def templates(cluster):
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def head_after(*flags, auth=None, ray=None, **pod):
    body = load(CLUSTER)
    body["spec"]["authOptions"] |= auth or {}
    head = body["spec"]["headGroupSpec"]["template"]["spec"]
    head |= pod
    head["containers"][0] |= ray or {}
    return templates(json.loads(inject(json.dumps(body), *flags))["spec"])[0]["spec"]


def variables(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


@pytest.mark.parametrize(
    ("kind", "key"),
    [("RayCluster", None), ("RayService", "rayClusterConfig"), ("RayJob", "rayClusterSpec")],
)
def test_each_pod_template_gets_a_native_sidecar(kind, key):
    spec = load(CLUSTER)["spec"]
    body = {"apiVersion": "ray.io/v1", "kind": kind, "spec": {key: spec} if key else spec}
    after = load(inject(json.dumps(body), "--image", "mine:1"))["spec"]
    for old, new in zip(templates(spec), templates(after[key] if key else after), strict=True):
        [ray], [sidecar] = new["spec"]["containers"], new["spec"]["initContainers"]
        assert old["spec"]["containers"][0].items() <= ray.items()
        assert (sidecar["image"], sidecar["restartPolicy"]) == ("mine:1", "Always")
        assert sidecar["securityContext"]["runAsUser"] == 1000
        assert sidecar["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert not [field for field in sidecar if field.endswith("Probe")]
        assert sidecar["volumeMounts"] == [{**ray["volumeMounts"][0], "readOnly": True}]
        assert new["spec"]["shareProcessNamespace"] is True


def test_every_line_and_other_document_passes_through_and_twice_changes_nothing():
    stream = f"---\n{OTHER}--- # next\n{CLUSTER}---\n{SERVICE}...\n"
    once = inject(stream)
    lines = iter(once.splitlines())
    assert [line for line in stream.splitlines() if line not in lines] == []
    assert once.count("restartPolicy: Always") == 4
    assert inject(once) == once


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (file := tmp_path / "ray.yaml").write_text(CLUSTER, encoding, newline="\r\n")
    assert inject("", file) == inject(CLUSTER)


def test_it_takes_rays_user_token_and_tls_files_and_nothing_else():
    token = {"secretKeyRef": {"name": "token", "key": "auth_token"}}
    env = [{"name": "RAY_AUTH_TOKEN", "valueFrom": token}, {"name": "PASSWORD", "value": "x"}]
    env += [{"name": "RAY_TLS_CA_CERT", "value": "/tls/ca.crt"}]
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("tmp", "tls", "data")]
    ray = {"env": env, "volumeMounts": mounts, "securityContext": {"runAsUser": 7}}
    pod = head_after(ray=ray, securityContext={"runAsUser": 5, "runAsGroup": 6})
    [sidecar] = pod["initContainers"]
    copied = {key: value for key, value in variables(sidecar).items() if "REAPER" not in key}
    assert copied == {"RAY_AUTH_TOKEN": token, "RAY_TLS_CA_CERT": "/tls/ca.crt"}
    assert [mount["name"] for mount in sidecar["volumeMounts"]] == ["tmp", "tls"]
    assert [sidecar["securityContext"][key] for key in ("runAsUser", "runAsGroup")] == [7, 6]
    assert "volumes" not in pod


def test_in_kubernetes_token_mode_it_gets_the_pods_own_token():
    pod = head_after("--standalone", "--enforce", auth={"enableK8sTokenAuth": True})
    [sidecar] = pod["initContainers"]
    assert variables(sidecar)["RAY_ENABLE_K8S_TOKEN_AUTH"] == "true"
    assert variables(sidecar)["LEASE_REAPER_MODE"] == "enforce"
    assert sidecar["volumeMounts"][-1]["mountPath"] == "/var/run/secrets/ray.io/serviceaccount"
    assert pod["volumes"][-1]["projected"]["sources"] == [
        {"serviceAccountToken": {"path": "token"}}
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (f"{OTHER}---\na: 1\n b: 2\n", "line 6: mapping values are not allowed"),
        ("a:\n\tb: 1\n", "line 2"),
        ("password: one\npassword: two\n", 'line 2: found duplicate key "password".'),
        (CLUSTER.replace("headGroupSpec", "headGroup"), "line 10: headGroupSpec is missing"),
        (CLUSTER.replace("  containers:", "  hostPID: true\n        containers:", 1), "hostPID"),
    ],
)
def test_a_broken_manifest_gets_its_line(text, named):
    assert named in refusal("inject", stdin=text, image="reaper:1")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "Give --image"),
        (["--image", "/ray-lease-reaper:1"], "Give --image"),
        (["--image", "reaper:1", "--operator-url", "foo"], "--operator-url='foo'"),
    ],
)
def test_a_flag_that_would_make_a_broken_pod(flags, named):
    assert named in refusal("inject", *flags, stdin=CLUSTER)
