"""Renders the Helm chart for tests."""

import json
import subprocess

from ruamel.yaml import YAML

from tests.support.control_plane import HELM_FOLDERS
from tests.support.product import environment
from tests.support.tiers import ROOT, program

NAME = "ray-lease-reaper"
NAMESPACE = "ray-system"
CHART = ROOT / "charts" / NAME


def template(values=None, major=4, namespace=NAMESPACE, kubernetes="1.34.0", chart=CHART):
    helm = program("Helm", "helm", HELM_FOLDERS[major])
    flags = ("--namespace", namespace, f"--kube-version={kubernetes}", "--values=-")
    return subprocess.run(
        [helm, "template", NAME, chart, *flags],
        input=values if isinstance(values, str) else json.dumps(values or {}),
        env=environment(),
        capture_output=True,
        text=True,
    )


def render(*arguments, **options):
    done = template(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return [each for each in YAML(typ="safe").load_all(done.stdout) if each]


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def operator_environment(objects):
    [deployment] = of_kind(objects, "Deployment")
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    return {each["name"]: each["value"] for each in container["env"]}
