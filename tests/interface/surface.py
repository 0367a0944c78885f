"""Lists what this release offers to programs, a line for each name.

Each `COMMIT.txt` is the same list for a release. To pin another, run this on that commit's code:

    python -m tests.interface.surface > tests/interface/COMMIT.txt
"""

import io
import json
import logging
import tomllib
from dataclasses import replace

import typer
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from lease_reaper import sidecar_contract
from lease_reaper.cli import app
from lease_reaper.kinds.registry import KINDS
from lease_reaper.kube import annotations
from lease_reaper.model.errors import Cause, ReadError
from lease_reaper.model.outcomes import Hold, Outcome
from lease_reaper.model.policy import Mode
from lease_reaper.reports import audit_report, build
from lease_reaper.settings import Settings
from lease_reaper.views import documents, log
from lease_reaper.views.metrics import SidecarMetrics
from tests.interface.event_reasons import posted_for, reasons_in_the_source
from tests.interface.gpus_json import gpus_documents
from tests.simulation.platform import on_virtual_time
from tests.support.chart import CHART
from tests.support.model import World
from tests.support.tiers import ROOT


def surface():
    parts = (_commands(), _settings(), _chart(), _words(), *map(on_virtual_time, (_outputs, _gpus)))
    return sorted({line for part in parts for line in part})


def paths(value, path, leaf=lambda value: type(value).__name__.replace("float", "int")):
    """Each leaf of some JSON, with its type. The items of a list share a path."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from paths(item, f"{path}.{key}", leaf)
    elif isinstance(value, list) and value:
        for item in value:
            yield from paths(item, f"{path}[]", leaf)
    else:
        yield f"{path} {leaf(value)}"


def _commands():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"script {name}" for name in project["scripts"])
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    root = typer.main.get_command(app.app)
    for name, command in {"": root, **root.commands}.items():
        yield f"command {name}".strip()
        for parameter in command.params:
            takes = "nothing" if getattr(parameter, "is_flag", False) else "a value"
            yield from (f"flag {name} {flag} takes {takes}" for flag in parameter.opts)


def _settings():
    for name, field in Settings.model_fields.items():
        yield f"setting {name} = {json.dumps(field.default)}"


def _chart():
    def load(name):
        return YAML(typ="safe").load(CHART / name)

    def contract(lines):
        return (line for line in lines if ".description " not in line)

    yield from paths(load("values.yaml"), "value ", json.dumps)
    yield from contract(paths(load("values.schema.json"), "values-schema ", json.dumps))
    yield from contract(paths(load("crds/leasereports.yaml")["spec"], "crd ", json.dumps))
    for name in ("gpureports", "gpuusages"):
        yield from contract(paths(load(f"crds/{name}.yaml")["spec"], f"crd {name} ", json.dumps))
    for rule in load("files/alerts.yaml")["groups"][0]["rules"]:
        yield f"alert {rule['alert']} {rule['labels']['severity']} {sorted(rule['annotations'])}"


def _words():
    yield from (f"kind {kind.name}" for kind in KINDS)
    for words in (Outcome, Hold, Cause, Mode):
        yield from (f"{words.__name__.lower()} {word}" for word in words)
    yield from (f"annotation {annotations.PREFIX}{name}" for name in annotations._KNOWN)
    yield from (f"event-reason {reason}" for reason in reasons_in_the_source())
    for name, value in vars(sidecar_contract).items():
        if name.isupper():
            yield f"sidecar {name} = {value}"


async def _gpus():
    documents = json.loads(json.dumps(await gpus_documents()))
    lines = [line for document in documents for line in paths(document, "gpus ")]
    # These words are fixed, and programs compare them.
    values = (line for document in documents for line in paths(document, "gpus ", json.dumps))
    return lines + [line for line in values if ".type " in line or ".schema " in line]


async def _outputs():
    """The JSON, the log, the metrics and the reports of a cluster in which everything happens."""
    world, lines = World(), io.StringIO()
    node, leaving, broken = (world.add_node() for _ in range(3))
    broken.fault = ReadError(Cause.UNREACHABLE, "It cannot be reached.")
    world.orphan(node)
    world.zombie(node)
    world.orphan(node).answers = False
    world.orphan(leaving).dies = False
    await world.run(15)
    del world.raylets[leaving.node.id]
    await world.run(100)
    world.restart_gcs(pid="2")
    for _ in range(3):
        world.orphan(node).dies = False
    ends = world.orphan(node, owned=1)
    await world.run(200)
    world.end(ends)
    status = await world.run(30)
    await world.close()
    locked_out = replace(status, error=broken.fault)

    handler, trail = logging.StreamHandler(lines), logging.getLogger("lease_reaper.audit")
    handler.setFormatter(log.JsonFormatter())
    level = trail.level
    trail.addHandler(handler)
    trail.setLevel(logging.INFO)
    for event in world.events:
        log.audit_trail({"namespace": "team", "cluster": "ray"})(event)
    trail.removeHandler(handler)
    trail.setLevel(level)

    found = []
    for line in map(json.loads, lines.getvalue().splitlines()):
        found += paths(line, f"log {line['event']} ")
    for body in await posted_for(world.events):
        found.append(f"event {body['reason']} {body['type']} from {body['source']['component']}")
    for each in (status, locked_out):
        found += paths(documents.status_document(each), "scan ")
        found += paths(documents.findings_document({("team", "ray"): each}), "/findings ")
    metrics = SidecarMetrics(lambda: {("team", "ray"): status}, alone=True)
    for family in text_string_to_metric_families(generate_latest(metrics).decode()):
        for sample in family.samples:
            bucket = sample.labels.get("le", "")
            found.append(f"metric {family.type} {sample.name} {sorted(sample.labels)} {bucket}")
    reports = [audit_report.Report("team", "ray", build.current_status(status, []))]
    found += paths(json.loads(audit_report.as_json(reports)), "report ")
    columns = audit_report.as_csv(reports).splitlines()[0].split(",")
    found += [f"csv column {number:02} {name}" for number, name in enumerate(columns, 1)]
    return [line.strip() for line in found]


if __name__ == "__main__":
    print(*surface(), sep="\n")
