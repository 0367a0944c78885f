"""The chart under real Helm, and the files that are made from it."""

import json
import re
import subprocess

import pytest

from lease_reaper.core.policy import Mode
from lease_reaper.settings import Settings
from tests.kube.site import control_plane
from tests.support.chart import CHART, NAME, of_kind, operator_environment, render, template
from tests.support.product import environment
from tests.support.tiers import ROOT, program

ON = {"enabled": True}
EVERYTHING = {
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
        ({"dryRun": "yes"}, "dryRun"),
        ({"settings": {"reapPerMinute": 1}}, "reapPerMinute"),
        ({"settings": {"exposedGraceSeconds": 0}}, "exposedGraceSeconds"),
        ({"metrics": {"serviceMonitor": {"enable": True}}}, "enable"),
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
        # To Helm's YAML this is `false`.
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
    values = {"settings": dict.fromkeys(names, 1_000_000), "watchNamespace": ["a", "b"]}
    settings = settings_from(values, monkeypatch)
    assert list(settings.model_dump().values()).count(1_000_000) == len(names)
    assert settings.watch_namespaces == ("a", "b")


def test_it_may_write_only_events_and_what_is_its_own():
    granted = rights({})
    written = {kind for kind, verb in granted if verb not in ("get", "list", "watch")}
    assert written == {"events", "leasereports", "leases"}
    assert {kind for kind, _ in granted} - written == {
        *("pods", "secrets", "rayclusters", "rayservices", "rayjobs")
    }
    assert granted - rights({"rbac": {"secrets": {"enabled": False}}}) == {("secrets", "get")}
    assert [verb for kind, verb in granted if kind == "secrets"] == ["get"]


def test_a_namespaced_install_has_no_clusterrole():
    objects = render({"singleNamespaceInstall": True, "watchNamespace": ["a", "b"]})
    assert of_kind(objects, "ClusterRole", "ClusterRoleBinding") == []
    roles = [each["metadata"] for each in of_kind(objects, "Role")]
    assert [role["namespace"] for role in roles if role["name"] == NAME] == ["a", "b"]


def test_the_generated_files_have_not_drifted(tmp_path):
    program("Helm", "helm", "kube")
    subprocess.run([ROOT / "scripts/generate", tmp_path], env=environment(), check=True)
    made = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    assert len(made) == 3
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
