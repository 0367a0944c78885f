"""Tests of the operator's cache, Events and sidecar replies, in races and at large sizes.

Only fakes can produce these races and sizes.
"""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from lease_reaper.controller.cache import Cache
from lease_reaper.controller.events import EventRecorder
from lease_reaper.controller.sidecars import Sidecars, ask_sidecar
from lease_reaper.kube import api as kube_api
from lease_reaper.kube.api import EVENTS, PODS, Api, ApiError
from lease_reaper.kube.objects import Cluster
from lease_reaper.model.errors import UsageError
from lease_reaper.reports.history import History
from lease_reaper.reports.models import upgrade
from lease_reaper.runtime import tasks
from lease_reaper.scanner import events
from tests.simulation.api_server import ApiClient, ApiServer
from tests.simulation.network import ApiLink, Weather
from tests.support.kuberay import cached_pod

CLUSTER = Cluster("uid", "team", "ray", {}, None, "6379", False)
GHOST = {
    "kind": "ghost-lease",
    "outcome": "held",
    "held_because": "paused",
    "reason": "A reason.",
    "node_id": "n",
    "node_address": "a",
    "pod": None,
    "subject": "w",
    "worker_id": "w",
    "pid": 1,
    "class_name": "Model",
    "first_seen": "2027-01-01T00:00:00Z",
    "changed": "2027-01-01T00:00:00Z",
    "resources": {"GPU": 1},
    "inherited": {},
    "blocks": [],
    "failover": None,
    "evidence": {},
}


def pod(uid, version):
    metadata = {"uid": uid, "namespace": "team", "name": uid, "resourceVersion": str(version)}
    return {"metadata": metadata, "spec": {"containers": [{"name": "ray"}]}}


class Listing:
    def __init__(self, *items, meanwhile=lambda: None):
        self._items, self._meanwhile = items, meanwhile

    async def list(self, *_):
        self._meanwhile()
        for item in self._items:
            yield item


class TestCache:
    @pytest.fixture
    def pods(self):
        store = Cache().pods
        store.put(pod("head", 1))
        return store

    async def test_a_page_that_was_on_its_way_does_not_bring_a_deleted_head_back(self, pods):
        deleted = lambda: pods.apply(pod("head", 7), deleted=True)  # noqa: E731
        await pods.resync(Listing(pod("head", 1), meanwhile=deleted), [None])
        assert pods.items == {}

    async def test_a_late_or_repeated_event_does_not_bring_a_deleted_head_back(self, pods):
        await pods.resync(Listing(), [None])
        for version, deleted in ((5, False), (7, True), (5, False)):
            pods.apply(pod("head", version), deleted=deleted)
            assert pods.items == {}

    async def test_a_pod_that_is_made_during_a_list_is_kept(self, pods):
        made = lambda: pods.apply(pod("new", 9), deleted=False)  # noqa: E731
        await pods.resync(Listing(pod("head", 1), meanwhile=made), [None])
        assert list(pods.items) == ["head", "new"]

    def test_a_pod_that_gets_its_label_back_returns_and_stays(self, pods):
        for version, deleted in ((5, True), (6, False), (5, True)):
            pods.apply(pod("head", version), deleted=deleted)
        assert list(pods.items) == ["head"]

    async def test_deletions_are_not_remembered_for_ever(self, pods):
        for _ in range(20):
            await pods.resync(Listing(), [None])
        assert pods.versions == {}


@pytest.mark.looptime
class TestEvents:
    @pytest.fixture(autouse=True)
    def _recorder(self):
        self.server, self.link = ApiServer(), ApiLink(Weather(0))
        self.recorder = EventRecorder(ApiClient(self.server, self.link))

    async def post_for(self, seconds):
        running = asyncio.create_task(self.recorder.run())
        await self.recorder.flush(seconds)
        await tasks.cancel(running)
        return self.server.list(EVENTS)

    @pytest.mark.parametrize("message", ["The same.", "Node {} was not inspected."])
    async def test_a_thousand_queued_events_are_merged_and_none_is_lost(self, message, caplog):
        for number in range(1000):
            self.recorder.post(CLUSTER, "NotInspected", message.format(number))
        self.recorder.record(CLUSTER, events.BreakerOpened())
        *repeats, last = await self.post_for(60)
        assert (last["reason"], sum(each["count"] for each in repeats)) == ("BreakerOpened", 1000)
        assert (len(repeats) <= 101, caplog.messages) == (True, [])

    @pytest.mark.parametrize(("seconds", "why"), [(2, "is stopping"), (1000, "cannot be reached")])
    async def test_an_event_that_cannot_be_posted_is_logged(self, seconds, why, caplog):
        self.link.outages = 1
        self.recorder.post(CLUSTER, "LeakReaped", "Pid 7.")
        assert await self.post_for(seconds) == []
        [line] = caplog.messages
        assert line.startswith("The Event LeakReaped of team/ray was dropped.")
        assert (why in line, line.endswith("Pid 7.")) == (True, True)


@pytest.mark.parametrize("reaps", [1000, 1001, 5000])
def test_a_sidecars_reaps_are_counted_once_however_many_it_shows(reaps):
    def reaped(number):
        changed = f"2027-01-01T00:{number // 120:02}:{number // 2 % 60:02}Z"
        return GHOST | {"outcome": "reaped", "pid": number + 1, "changed": changed}

    stored = {}
    for shown in (reaps, reaps, 0, reaps, reaps + 2):
        report = upgrade({"status": stored}).status
        history = History(report)
        history.record_sidecars(map(reaped, range(shown)))
        history.write_to(report, {})
        stored = report.to_json()
        assert stored["totals"]["reaps"] == stored["reclaimedGPUs"] == max(shown, reaps)
    assert len(stored["countedSidecarReaps"]) <= 1001


@pytest.mark.parametrize(
    ("reply", "kept", "said"),
    [
        ({"complete": True, "findings": [GHOST]}, 1, None),
        ({"complete": True, "findings": [GHOST | {"kind": "later"}, GHOST]}, 1, "finding (later)"),
        (
            {"complete": True, "findings": [GHOST | {"evidence": {"x": float("nan")}}]},
            0,
            "(ghost-lease) that cannot be read",
        ),
        (
            {
                "complete": False,
                "findings": [],
                "clusters": [
                    {
                        "mode": "audit",
                        "error": {"message": "No raylet.\n"},
                        "nodes": {"uninspected": []},
                    }
                ],
            },
            0,
            r"cannot inspect its node: No raylet.\n",
        ),
        ({"complete": False, "findings": []}, 0, "has not finished"),
        ({"complete": False, "findings": [], "clusters": [{"mode": "off"}]}, 0, "is off"),
        (["something else"], 0, "an answer that cannot be read"),
        (None, 0, "does not answer: 500"),
    ],
)
async def test_a_sidecars_problem_is_reported_and_its_readable_findings_are_kept(reply, kept, said):
    async def answer(_):
        return web.Response(status=200 if reply else 500, text=json.dumps(reply))

    app = web.Application()
    app.router.add_get("/findings", answer)
    pods = [cached_pod("worker-1", "127.0.0.1", labels={"leasereaper.dev/sidecar": "true"})]
    async with TestServer(app, host="127.0.0.1") as server:
        sidecars = Sidecars(lambda host, key: ask_sidecar(host, key, server.port), 60)
        assert sidecars.problems(pods) == {"worker-1": "has not been asked yet."}
        await sidecars.poll(pods)
    assert len(sidecars.findings) == kept
    [problem] = sidecars.problems(pods).values()
    assert said in problem if said else problem is None


async def test_a_login_that_fails_after_a_401_is_an_error_like_any_other(monkeypatch):
    async def refused(*_):
        return 401, b"{}"

    async def no_login(_):
        raise UsageError("Cannot log in to Kubernetes.")

    api = Api()
    api._client = None
    monkeypatch.setattr(api, "_send", refused)
    monkeypatch.setattr(kube_api.Login, "configuration", no_login)
    with pytest.raises(ApiError, match="Cannot log in"):
        await api.get(PODS, "team", "head")
