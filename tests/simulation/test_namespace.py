"""Tests of a Namespace's annotations. No watch covers them, so they are read before each kill."""

import asyncio

from lease_reaper.kube import ancestors
from lease_reaper.kube.api import NAMESPACES, ApiError
from tests.simulation.platform import PLACE
from tests.simulation.test_operator import Scenario, scenario

PAUSED = {"leasereaper.dev/paused-until": "2999-01-01T00:00:00Z"}


class TestNamespace(Scenario):
    def pause(self):
        metadata = {"namespace": None, "name": PLACE[0], "annotations": PAUSED}
        self.platform.api.create(NAMESPACES, {"metadata": metadata})

    def forbid(self, replica):
        carry = replica.link.carry

        async def refusing(resource, request, writes=False):
            if resource is NAMESPACES:
                raise ApiError(403, "Forbidden.")
            return await carry(resource, request, writes)

        replica.link.carry = refusing

    @scenario()
    async def test_a_pause_holds_the_next_kill_before_any_poll_has_seen_it(self, monkeypatch):
        monkeypatch.setattr(ancestors, "_REREAD_SECONDS", 10_000)
        self.platform.start_replica()
        await asyncio.sleep(30)
        self.pause()
        process = self.ray.orphan(self.node)
        await asyncio.sleep(300)
        assert (process.alive, self.reported) == (True, [("held", "paused", "operator")])

    @scenario()
    async def test_kills_are_held_if_the_permission_to_read_the_namespace_is_taken_away(self):
        replica = self.platform.start_replica()
        await asyncio.sleep(30)
        self.forbid(replica)
        process = self.ray.orphan(self.node)
        await asyncio.sleep(300)
        assert (process.alive, self.reported) == (True, [("held", "policy-unknown", "operator")])

    @scenario()
    async def test_a_new_leader_holds_kills_if_it_may_not_read_an_annotated_namespace(self):
        self.pause()
        first = self.platform.start_replica()
        await asyncio.sleep(30)
        first.crash()
        self.forbid(self.platform.start_replica())
        process = self.ray.orphan(self.node)
        await asyncio.sleep(700)
        assert (process.alive, self.reported) == (True, [("held", "policy-unknown", "operator")])
        assert self.platform.report["annotatedAncestors"] == ["namespace/team"]

    @scenario()
    async def test_a_role_that_may_not_get_namespaces_still_reaps_and_warns_once(self):
        self.forbid(self.platform.start_replica())
        process = self.ray.orphan(self.node)
        await asyncio.sleep(300)
        said = [each.getMessage() for each in self.platform.records]
        assert (process.alive, sum("may not get namespaces" in x for x in said)) == (False, 1)
