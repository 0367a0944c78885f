"""Tests the command `lease-reaper inject`, run as a user would run it."""

import json
from functools import reduce
from operator import getitem

import pytest
from ruamel.yaml import YAML

from tests.cli.test_bad_input import refusal
from tests.support import product
from tests.support.tiers import ROOT

CLUSTER = (ROOT / "manifests/examples/raycluster.yaml").read_text()
SERVICE = (ROOT / "manifests/examples/rayservice.yaml").read_text()
OTHER = "# Not Ray's.\nkind:   ConfigMap\ndata: {on: 010,   text: 'x'}  # as it is\n"
LATE_MERGE = """apiVersion: ray.io/v1
kind: RayCluster
spec:
  headGroupSpec:
    template:
      spec: &pod
        containers: [{name: ray}]
  workerGroupSpecs:
    - template:
        spec:
          initContainers: [{name: mine}]
          <<: *pod
"""


def inject(text, *flags):
    done = product.run("inject", *flags, stdin=text, image="reaper:1")
    assert done.returncode == 0, done.stderr
    return done.stdout


def load(text):
    return YAML(typ="safe").load(text)


def templates(cluster):
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def head_after(*flags, auth=None, ray=None, **pod):
    """Inject the example cluster with the given changes, and return the head's pod spec."""
    body = load(CLUSTER)
    body["spec"]["authOptions"] |= auth or {}
    head = body["spec"]["headGroupSpec"]["template"]["spec"]
    head |= pod
    head["containers"][0] |= ray or {}
    return templates(json.loads(inject(json.dumps(body), *flags))["spec"])[0]["spec"]


def variables(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("RayCluster", "spec"),
        ("RayService", "spec.rayClusterConfig"),
        ("RayJob", "spec.rayClusterSpec"),
        ("RayCronJob", "spec.jobTemplate.rayClusterSpec"),
        ("RayCronJob", "spec.jobTemplate.spec.rayClusterSpec"),
    ],
)
def test_each_pod_template_gets_a_native_sidecar(kind, path):
    spec, keys = load(CLUSTER)["spec"], path.split(".")
    body = reduce(lambda inner, key: {key: inner}, reversed(keys), spec)
    body |= {"apiVersion": "ray.io/v1", "kind": kind}
    after = reduce(getitem, keys, load(inject(json.dumps(body), "--image", "mine:1")))
    for old, new in zip(templates(spec), templates(after), strict=True):
        [ray], [sidecar] = new["spec"]["containers"], new["spec"]["initContainers"]
        assert ray == old["spec"]["containers"][0]
        assert (sidecar["image"], sidecar["restartPolicy"]) == ("mine:1", "Always")
        assert sidecar["securityContext"]["runAsUser"] == 1000
        assert sidecar["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert not [field for field in sidecar if field.endswith("Probe")]
        assert sidecar["resources"]["requests"].items() >= sidecar["resources"]["limits"].items()
        assert new["spec"].get("volumes") == old["spec"].get("volumes")
        assert new["spec"]["shareProcessNamespace"] is True


def test_inject_keeps_every_line_and_a_second_run_changes_nothing():
    stream = f"---\n{OTHER}--- # next\n{CLUSTER}---\n{SERVICE}...\n"
    once = inject(stream)
    lines = iter(once.splitlines())
    assert [line for line in stream.splitlines() if line not in lines] == []
    assert once.count("restartPolicy: Always") == 4
    assert inject(once) == once


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows_gives_the_same_output_as_a_clean_file(tmp_path, encoding):
    (file := tmp_path / "ray.yaml").write_text(CLUSTER, encoding, newline="\r\n")
    assert inject("", file) == inject(CLUSTER)


def test_a_file_in_a_legacy_encoding_is_refused_with_the_line_and_the_fix(tmp_path):
    (file := tmp_path / "ray.yaml").write_text(f"# Ray\n# Größe\n{CLUSTER}", "cp1252")
    said = refusal("inject", file, image="reaper:1")
    assert "line 2" in said
    assert "Save it as UTF-8" in said


def test_the_sidecar_gets_rays_user_token_and_tls_files_and_nothing_else():
    token = {"secretKeyRef": {"name": "token", "key": "auth_token"}}
    env = [{"name": "RAY_AUTH_TOKEN", "valueFrom": token}, {"name": "PASSWORD", "value": "x"}]
    env += [{"name": "RAY_TLS_CA_CERT", "value": "/tls/ca.crt"}]
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("tmp", "tls", "data")]
    ray = {"env": env, "volumeMounts": mounts, "securityContext": {"runAsUser": 7}}
    pod = head_after(ray=ray, securityContext={"runAsUser": 5, "runAsGroup": 6})
    [sidecar] = pod["initContainers"]
    copied = {key: value for key, value in variables(sidecar).items() if "REAPER" not in key}
    assert copied == {"RAY_AUTH_TOKEN": token, "RAY_TLS_CA_CERT": "/tls/ca.crt"}
    assert [mount["name"] for mount in sidecar["volumeMounts"]] == ["tls"]
    assert [sidecar["securityContext"][key] for key in ("runAsUser", "runAsGroup")] == [7, 6]
    assert "volumes" not in pod


def test_the_sidecar_gets_no_mount_that_would_hide_its_own_program():
    env = [{"name": "RAY_TLS_CA_CERT", "value": "/opt/tls/ca.crt"}]
    pod = head_after(ray={"env": env, "volumeMounts": [{"name": "all", "mountPath": "/opt"}]})
    [sidecar] = pod["initContainers"]
    assert "volumeMounts" not in sidecar
    assert "RAY_TLS_CA_CERT" not in variables(sidecar)


def test_flags_set_the_sidecars_cpu_and_memory():
    [sidecar] = head_after("--sidecar-cpu=0.5", "--sidecar-memory=1Gi")["initContainers"]
    amounts = {"cpu": "0.5", "memory": "1Gi"}
    requests = amounts | {"ephemeral-storage": "0"}
    assert sidecar["resources"] == {"requests": requests, "limits": amounts}


def test_storage_is_limited_only_in_a_pod_that_has_a_limit_already():
    """Otherwise the kubelet would apply the sidecar's limit to the whole pod, and evict Ray."""

    def storage(**resources):
        [sidecar] = head_after(ray={"resources": resources})["initContainers"]
        return [sidecar["resources"][x].get("ephemeral-storage") for x in ("requests", "limits")]

    assert storage(requests={"ephemeral-storage": "50Gi"}) == ["512Mi", None]
    assert storage(limits={"ephemeral-storage": "50Gi"}) == ["512Mi", "512Mi"]


def notices(text, *flags):
    done = product.run("inject", *flags, stdin=text, image="reaper:1")
    assert done.returncode == 0
    return done.stderr.splitlines()


def test_a_ray_resource_inside_another_kind_is_left_alone_with_a_notice():
    wrapper = {"apiVersion": "workload.codeflare.dev/v1beta2", "kind": "AppWrapper"}
    wrapper |= {
        "metadata": {"name": "batch"},
        "spec": {"components": [{"template": load(CLUSTER)}]},
    }
    owners = [{"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": "owner"}]
    config = {"kind": "ConfigMap", "metadata": {"name": "files", "ownerReferences": owners}}
    config["data"] = {"service.yaml": SERVICE}
    others = f"---\n{json.dumps(wrapper)}\n---\n{json.dumps({'kind': 'List', 'items': [config]})}\n"
    assert [line.partition(" got no sidecar")[0] for line in notices(CLUSTER + others)] == [
        "lease-reaper: RayCluster/example inside AppWrapper/batch",
        "lease-reaper: a RayService inside ConfigMap/files",
    ]
    assert inject(CLUSTER + others) == inject(CLUSTER) + others


@pytest.mark.parametrize(
    ("image", "flags", "is_guessed"),
    [
        ("rayproject/ray:", [], False),
        ("mirror.example:5000/rayproject/ray-ml:", [], False),
        ("team/ray:", [], True),
        ("team/ray:", ["--uid=0"], False),
        ("team/ray:", ["--assigned-uid"], False),
        ("team/ray:", ["--gid=5"], True),
    ],
)
def test_a_guessed_uid_gets_a_notice_for_each_image(image, flags, is_guessed):
    said = notices(CLUSTER.replace("rayproject/ray:", image), *flags)
    assert len(said) == (2 if is_guessed else 0)
    assert all(image in line and "assumes uid 1000" in line for line in said)


def test_a_pod_that_names_its_uid_gets_no_notice_of_a_guessed_uid():
    named = "team/ray:1\n            securityContext: {runAsUser: 7}\n"
    [said] = notices(CLUSTER.replace("rayproject/ray:2.61.0\n", named).replace("rayproject", "x"))
    assert "x/ray:2.61.0-gpu" in said


def test_injecting_again_confines_the_sidecar_of_a_ray_that_is_no_longer_privileged():
    line = "            securityContext: {privileged: true}\n"
    once = inject(CLUSTER.replace("ray:2.61.0\n", f"ray:2.61.0\n{line}"))
    assert "lease-reaper: unconfined" in once
    assert "unconfined" not in inject(once.replace(line, ""))


@pytest.mark.parametrize(
    ("flags", "rays", "user", "capabilities"),
    [
        ([], {"runAsUser": 0}, (0, 0), None),
        (["--uid=0"], {}, (0, 0), None),
        (["--uid=0"], {"runAsNonRoot": True}, (1000, 100), {"drop": ["ALL"]}),
        (["--uid=0"], {"capabilities": {"add": ["IPC_LOCK"]}}, (0, 0), {"add": ["IPC_LOCK"]}),
        (["--uid=0"], {"privileged": True}, (0, 0), {"drop": ["ALL"], "add": ["SYS_PTRACE"]}),
        ([], {"runAsUser": 1000680000}, (1000680000, 0), {"drop": ["ALL"]}),
        (["--assigned-uid"], {}, (None, None), {"drop": ["ALL"]}),
    ],
)
def test_the_sidecar_has_rays_user_and_capabilities(flags, rays, user, capabilities):
    [sidecar] = head_after(*flags, ray={"securityContext": rays})["initContainers"]
    context = sidecar["securityContext"]
    assert (context.get("runAsUser"), context.get("runAsGroup")) == user
    assert (context.get("capabilities"), context["runAsNonRoot"]) == (capabilities, user[0] != 0)


def test_a_cluster_with_the_recreate_strategy_needs_allow_recreate():
    text = CLUSTER.replace("\nspec:\n", "\nspec:\n  upgradeStrategy: {type: Recreate}\n")
    said = refusal("inject", stdin=text, image="reaper:1")
    assert "line 10: With upgradeStrategy Recreate, KubeRay deletes every pod" in said
    once = inject(text, "--allow-recreate")
    assert inject(once) == once != text


def test_with_kubernetes_token_auth_the_sidecar_gets_the_pods_own_token():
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
        (LATE_MERGE, "line 12: kubectl would let this << override"),
        ("password: one\npassword: two\n", 'line 2: found duplicate key "password".'),
        (CLUSTER.replace("headGroupSpec", "headGroup"), "line 9: headGroupSpec is missing"),
        (CLUSTER.replace("  containers:", "  hostPID: true\n        containers:", 1), "hostPID"),
    ],
)
def test_a_broken_manifest_is_refused_with_its_line_number(text, named):
    assert named in refusal("inject", stdin=text, image="reaper:1")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("shareProcessNamespace: false", "The pod sets shareProcessNamespace to false"),
        ("os: {name: windows}", "The sidecar needs Linux"),
        ("initContainers: [{name: a, ports: [{containerPort: 8091}]}]", "The pod uses the sidecar"),
    ],
)
def test_a_pod_that_cannot_take_the_sidecar_is_refused(line, named):
    text = CLUSTER.replace("  containers:", f"  {line}\n        containers:", 1)
    assert f"line 20: {named}" in refusal("inject", stdin=text, image="reaper:1")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "Give --image"),
        (["--image", "/ray-lease-reaper:1"], "Give --image"),
        (["--image", "reaper:1", "--operator-url", "foo"], "--operator-url='foo'"),
        (["--image", "reaper:1", "--sidecar-cpu", "0m"], "--sidecar-cpu='0m'"),
        (["--image", "reaper:1", "--sidecar-memory", "192m"], "at least 96Mi"),
        (["--image", "reaper:1", "--assigned-uid", "--uid", "1"], "contradict"),
    ],
)
def test_a_flag_that_would_make_a_broken_pod_is_refused(flags, named):
    assert named in refusal("inject", *flags, stdin=CLUSTER)
