"""The chart under real Helm, and the files that are made from it."""

import json
import re
import shutil
import subprocess

import pytest
from pydantic.alias_generators import to_snake

from lease_reaper.model.policy import Mode
from lease_reaper.settings import Settings
from tests.kube.site import control_plane
from tests.support.chart import CHART, NAME, of_kind, operator_environment, render, template
from tests.support.product import environment
from tests.support.tiers import ROOT, program, released_files

ON = {"enabled": True}
EVERYTHING = {
    "webhook": ON,
    "replicas": 2,
    "networkPolicy": ON,
    "metrics": {"serviceMonitor": ON, "podMonitor": ON, "prometheusRule": ON},
}


def rights(values):
    rules = [
        rule for role in of_kind(render(values), "Role", "ClusterRole") for rule in role["rules"]
    ]
    return {(kind, verb) for rule in rules for kind in rule["resources"] for verb in rule["verbs"]}


def settings_from(values, monkeypatch):
    for name, value in operator_environment(render(values)).items():
        monkeypatch.setenv(name, value)
    return Settings.load()


def test_helm_3_and_4_make_the_same_objects():
    objects = render(EVERYTHING)
    assert render(EVERYTHING, major=3) == objects
    extras = {"ServiceMonitor", "PodMonitor", "PrometheusRule", "NetworkPolicy"}
    assert extras | {"PodDisruptionBudget"} <= {each["kind"] for each in objects}


def test_the_dashboard_is_shipped_as_it_is():
    [config] = of_kind(render(), "ConfigMap")
    assert config["metadata"]["labels"]["grafana_dashboard"] == "1"
    [shipped] = config["data"].values()
    assert json.loads(shipped) == json.loads((CHART / "files/dashboard.json").read_text())


@pytest.mark.parametrize("major", [3, 4])
@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"dryrun": True}, "dryrun"),
        ({"mode": "enforced"}, "mode"),
        ({"teamLabel": "our team"}, "teamLabel"),
        ({"usageRetentionDays": 0}, "usageRetentionDays"),
        ({"dryRun": "yes"}, "dryRun"),
        ({"settings": {"reapPerMinute": 1}}, "reapPerMinute"),
        ({"settings": {"exposedGraceSeconds": 0}}, "exposedGraceSeconds"),
        ({"metrics": {"serviceMonitor": {"enable": True}}}, "enable"),
        ({"webhook": {"sidecar": {"memory": "192m"}}}, "memory"),
        ({"webhook": {"sidecar": {"settings": {"processSeconds": 1}}}}, "processSeconds"),
        ({"webhook": {"port": 8080}}, "port"),
        ({"image": {"digest": "abc"}}, "digest"),
        ({"image": {"repository": "example.com:5000/reaper:1.0"}}, "image.tag"),
        ({"replicas": 2, "leaderElectionEnabled": False}, "leaderElectionEnabled"),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, named, major):
    done = template(values, major)
    assert done.returncode
    assert named in done.stderr


@pytest.mark.parametrize(
    ("values", "mode"),
    [
        ("", Mode.AUDIT),
        ("mode: enforce", Mode.ENFORCE),
        ("mode: dry-run", Mode.AUDIT),
        # Helm's YAML parser reads this as `false`.
        ("mode: off", Mode.OFF),
        ("{mode: enforce, dryRun: true}", Mode.AUDIT),
    ],
)
def test_the_mode_reaches_the_operator(values, mode, monkeypatch):
    assert settings_from(values, monkeypatch).policy().mode is mode


def test_every_setting_of_the_schema_reaches_the_operator(monkeypatch):
    schema = json.loads((CHART / "values.schema.json").read_text())
    names = schema["properties"]["settings"]["properties"]
    # Helm would print so large a number with an exponent.
    given = {name: each.get("maximum", 1_000_000) for name, each in names.items()}
    settings = settings_from({"settings": given, "watchNamespace": ["a", "b"]}, monkeypatch)
    assert {name: getattr(settings, to_snake(name)) for name in names} == given
    assert settings.watch_namespaces == ("a", "b")


def test_the_names_and_the_retention_reach_the_operator(monkeypatch):
    values = {"teamLabel": "example.com/group", "userKey": "owner", "usageRetentionDays": 400}
    settings = settings_from(values, monkeypatch)
    assert {name: getattr(settings, to_snake(name)) for name in values} == values


def test_the_operator_may_write_only_events_reports_and_its_lease():
    granted = rights({})
    written = {kind for kind, verb in granted if verb not in ("get", "list", "watch")}
    assert written == {"events", "leasereports", "gpureports", "gpuusages", "leases"}
    assert {kind for kind, _ in granted} - written == {
        *("pods", "secrets", "namespaces", "rayclusters", "rayservices", "rayjobs", "raycronjobs")
    }
    assert granted - rights({"rbac": {"secrets": {"enabled": False}}}) == {("secrets", "get")}
    assert [verb for kind, verb in granted if kind == "secrets"] == ["get"]


def test_the_webhook_may_write_its_own_two_objects_and_under_cert_manager_nothing():
    def added(webhook):
        return rights({"webhook": webhook}) - rights({})

    reads = {("resourcequotas", "list"), ("limitranges", "list")}
    assert added({**ON, "certManager": ON}) == reads
    own = {("mutatingwebhookconfigurations", verb) for verb in ("get", "update")}
    assert added(ON) == {*reads, *own, ("secrets", "update")}
    roles = of_kind(render({"webhook": ON}), "Role", "ClusterRole")
    rules = [x for role in roles if "webhook" in role["metadata"]["name"] for x in role["rules"]]
    assert sorted(rule["resourceNames"] for rule in rules) == [[NAME], [f"{NAME}-webhook"]]


def test_under_cert_manager_the_certificate_is_the_one_that_is_mounted_and_trusted():
    objects = render({"webhook": {**ON, "certManager": ON}})
    [_, issuer], [authority, certificate] = (of_kind(objects, x) for x in ("Issuer", "Certificate"))
    assert issuer["spec"]["ca"]["secretName"] == authority["spec"]["secretName"]
    [configuration] = of_kind(objects, "MutatingWebhookConfiguration")
    [volume] = of_kind(objects, "Deployment")[0]["spec"]["template"]["spec"]["volumes"]
    assert certificate["spec"] == {
        "secretName": volume["secret"]["secretName"],
        "dnsNames": [f"{NAME}.ray-system.svc"],
        "issuerRef": {"name": issuer["metadata"]["name"]},
    }
    source = configuration["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
    assert source == f"ray-system/{certificate['metadata']['name']}"


def test_the_webhook_is_refused_where_a_sidecar_would_be_a_plain_init_container():
    assert "Kubernetes 1.29" in template({"webhook": ON}, kubernetes="1.28.9").stderr


def test_the_webhooks_values_reach_the_operator(monkeypatch):
    webhook = {**ON, "sidecar": {"cpu": 0.5}, "rayUid": 1000680000, "workerCap": 0}
    values = {"webhook": webhook, "imagePullSecrets": [{"name": "a"}, {"name": "b"}]}
    settings = settings_from(values, monkeypatch)
    assert (settings.sidecar_cpu, settings.webhook_ray_uid) == ("0.5", 1000680000)
    assert (settings.webhook_worker_cap, settings.webhook_pull_secrets) == (0, ("a", "b"))


@pytest.mark.parametrize(("values", "port"), [({}, 10250), ({"port": 9443}, 9443)])
def test_the_webhooks_port_is_one_that_private_gke_reaches_unless_another_is_set(values, port):
    excluded = "traffic.sidecar.istio.io/excludeInboundPorts"
    objects = render(EVERYTHING | {"webhook": ON | values, "annotations": {excluded: "9443"}})
    [deployment], [service] = of_kind(objects, "Deployment"), of_kind(objects, "Service")
    pod = deployment["spec"]["template"]
    ports = {x["name"]: x["containerPort"] for x in pod["spec"]["containers"][0]["ports"]}
    [target] = [each["targetPort"] for each in service["spec"]["ports"] if each["port"] == 443]
    assert ports[target] == port
    assert operator_environment(objects)["LEASE_REAPER_WEBHOOK_LISTEN"] == f":{port}"
    assert {"ports": [{"port": target}]} in of_kind(objects, "NetworkPolicy")[0]["spec"]["ingress"]
    assert set(pod["metadata"]["annotations"][excluded].split(",")) == {"9443", str(port)}
    # The kubelet listens on 10250 of the node's own address.
    assert "hostNetwork" not in pod["spec"]


def test_labels_volumes_digests_and_other_platform_values_reach_their_objects():
    digest, volume, mount = "sha256:" + "a" * 64, {"name": "ca"}, {"name": "ca", "mountPath": "/ca"}
    metrics = EVERYTHING["metrics"] | {"labels": {"release": "stack"}}
    metrics["prometheusRule"] = {**ON, "runbookUrl": "https://wiki.example/runbook"}
    values = {"metrics": metrics, "image": {"digest": digest}, "commonLabels": {"team": "true"}}
    values |= {"serviceAccount": {"annotations": {"role": "x"}}, "extraVolumes": [volume]}
    values |= {"extraVolumeMounts": [mount], "topologySpreadConstraints": [{"maxSkew": 1}]}
    objects = render(EVERYTHING | values)
    [deployment] = of_kind(objects, "Deployment")
    pod = deployment["spec"]["template"]
    [container] = pod["spec"]["containers"]
    assert {each["metadata"]["labels"]["team"] for each in [*objects, pod]} == {"true"}
    assert "team" not in deployment["spec"]["selector"]["matchLabels"]
    assert container["image"] == operator_environment(objects)["LEASE_REAPER_IMAGE"]
    assert container["image"].endswith(f"@{digest}")
    assert (pod["spec"]["volumes"][-1], container["volumeMounts"][-1]) == (volume, mount)
    spread = {"maxSkew": 1, "labelSelector": deployment["spec"]["selector"]}
    assert pod["spec"]["topologySpreadConstraints"] == [spread]
    assert of_kind(objects, "ServiceAccount")[0]["metadata"]["annotations"] == {"role": "x"}
    monitors = of_kind(objects, "ServiceMonitor", "PodMonitor", "PrometheusRule")
    assert [each["metadata"]["labels"]["release"] for each in monitors] == ["stack"] * 3
    runbook = (ROOT / "docs/runbook.md").read_text()
    for rule in of_kind(objects, "PrometheusRule")[0]["spec"]["groups"][0]["rules"]:
        url = f"https://wiki.example/runbook#{rule['alert'].lower()}"
        assert rule["annotations"]["runbook_url"] == url
        assert f"## {rule['alert']}\n" in runbook


def test_a_namespaced_install_has_no_clusterrole():
    objects = render({"singleNamespaceInstall": True, "watchNamespace": ["a", "b"]})
    assert of_kind(objects, "ClusterRole", "ClusterRoleBinding") == []
    roles = [each["metadata"] for each in of_kind(objects, "Role")]
    assert [role["namespace"] for role in roles if role["name"] == NAME] == ["a", "b"]


def test_the_generated_files_have_not_drifted(tmp_path):
    program("Helm", "helm", "kube")
    subprocess.run([ROOT / "scripts/generate", tmp_path], env=environment(), check=True)
    made = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    assert len(made) == 5
    drifted = [name for name in made if (tmp_path / name).read_text() != (ROOT / name).read_text()]
    assert drifted == [], "Run `make generate`."


def test_a_real_api_server_takes_the_manifests_at_the_restricted_level(tmp_path):
    with control_plane(tmp_path) as plane:
        plane.kubectl("create", "namespace", "ray-system")
        plane.kubectl(
            "label", "namespace", "ray-system", "pod-security.kubernetes.io/warn=restricted"
        )
        flags = ("--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors")
        for file in (ROOT / "manifests").rglob("*.yaml"):
            assert "(server dry run)" in plane.kubectl("apply", *flags, "--filename", file).stdout


def test_the_workflows_and_scripts_pass_their_linters():
    scripts = [ROOT / ".ci/run", ROOT / "tests/pods/sandbox.sh", *(ROOT / "scripts").iterdir()]
    subprocess.run([program("Helm", "shellcheck"), *scripts], check=True)
    workflows = (ROOT / ".github/workflows").iterdir()
    subprocess.run([program("Helm", "actionlint", "kube"), *workflows], check=True)


def test_every_setting_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    documented = re.findall(r"^\| `([A-Z_]+)` ", page, re.MULTILINE)
    assert sorted(documented) == sorted(name.upper() for name in Settings.model_fields)


def test_an_upgrade_that_reuses_the_last_releases_values_makes_the_same_objects(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(released_files(tmp_path, "charts") / NAME / "values.yaml", chart)
    assert render(chart=chart) == render()
    assert render(EVERYTHING, chart=chart) == render(EVERYTHING)
