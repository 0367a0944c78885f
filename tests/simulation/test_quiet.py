"""Tests that a cluster's ordinary life causes no Warning Events, and that lasting failures do."""

import asyncio

from lease_reaper.controller.outages import TRANSIENT_WARNING_SECONDS
from lease_reaper.kube.api import CLUSTERS, EVENTS
from lease_reaper.model.errors import Cause, ReadError
from tests.simulation.platform import PLACE
from tests.simulation.test_operator import Scenario, scenario


class TestWarnings(Scenario):
    @property
    def warnings(self):
        events = self.platform.api.list(EVENTS)
        return [each["reason"] for each in events if each["type"] == "Warning"]

    def gcs(self, *, is_up):
        self.ray.gcs_is_up = is_up
        self.ray.break_connection()

    @scenario()
    async def test_no_warning_for_a_creation_a_failover_a_scale_down_or_a_deletion(self):
        platform, ray = self.platform, self.ray
        self.gcs(is_up=False)
        platform.start_replica()
        await asyncio.sleep(60)
        self.gcs(is_up=True)
        await self.until(lambda: self.inspected == "AllNodesInspected")

        # The new head waits ten minutes in a scheduler's queue. Its GCS still lists the old one.
        old = ray.head
        platform.delete_pod(old)
        self.gcs(is_up=False)
        await asyncio.sleep(600)
        ray.fail_over()
        ray.raylets[old.node.id] = old
        platform.add_pod(ray.head)
        self.gcs(is_up=True)
        await self.until(lambda: self.inspected == "NotOwned")
        await asyncio.sleep(45)
        del ray.raylets[old.node.id]
        await self.until(lambda: self.inspected == "AllNodesInspected")

        platform.delete_pod(self.node)
        await asyncio.sleep(30)
        del ray.raylets[self.node.node.id]
        await asyncio.sleep(2 * TRANSIENT_WARNING_SECONDS)
        self.gcs(is_up=False)
        await asyncio.sleep(20)
        platform.api.delete(CLUSTERS, platform.api.get(CLUSTERS, *PLACE))
        await asyncio.sleep(2 * TRANSIENT_WARNING_SECONDS)
        assert self.warnings == []

    @scenario()
    async def test_a_lasting_failure_gets_one_warning_and_sooner_if_a_person_must_act(self):
        self.node.fault = ReadError(Cause.UNREACHABLE, "It cannot be reached.")
        self.platform.start_replica()
        await asyncio.sleep(TRANSIENT_WARNING_SECONDS - 10)
        assert self.warnings == []
        await asyncio.sleep(10 * TRANSIENT_WARNING_SECONDS)
        assert self.warnings == ["NotInspected"]
        self.platform.add_node().fault = ReadError(Cause.UNAUTHENTICATED, "It wants a token.")
        await asyncio.sleep(30)
        assert self.warnings == ["NotInspected"] * 2
