"""Lists the reasons of the operator's Kubernetes Events, which people's alerts select on."""

import ast
import asyncio
import re

from lease_reaper.controller.events import EventRecorder
from lease_reaper.kinds.registry import KINDS
from lease_reaper.kube.objects import Cluster
from lease_reaper.runtime import tasks
from tests.support.kuberay import ray_object
from tests.support.tiers import ROOT

CAMEL_CASE = re.compile("([A-Z][a-z]+){2,}")


def reasons_in_the_source():
    """Yield the kinds' reasons, and the CamelCase strings of each module that posts Events."""
    yield from (kind.event_reason for kind in KINDS if kind.event_reason)
    for path in (ROOT / "operator/lease_reaper/controller").rglob("*.py"):
        source = path.read_text()
        if "class EventRecorder" in source or "recorder.post(" in source:
            nodes = ast.walk(ast.parse(source))
            words = {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
            yield from filter(CAMEL_CASE.fullmatch, words - {"RayCluster"})


async def posted_for(scanner_events):
    """The body of each Event that the operator posts for these events of a scanner."""
    bodies = []

    class Api:
        async def create(self, _, body):
            bodies.append(body)

    body = ray_object("RayCluster", "ray", {})
    body["metadata"]["uid"] = "1"
    recorder = EventRecorder(Api())
    for event in scanner_events:
        recorder.record(Cluster.read(body), event)
    posting = asyncio.create_task(recorder.run())
    await recorder.flush(60)
    await tasks.cancel(posting)
    return bodies
