"""Grants a live actor's request behind several kinds of cut link, beside an enforcing reaper.

Each cut has its own node, so that they all run at once. This script drops packets, and so it runs
in a network namespace of its own.
"""

import contextlib
import copy
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lease_reaper.demo.scenario import Scenario
from lease_reaper.model.graces import Graces
from tests.support import links
from tests.support.local_ray import ray_cluster, tls_environment
from tests.support.product import Service
from tests.support.recipes import next_lease
from tests.support.waiting import until

# The longest that the reaper waits for a reply, with time for a last check.
PAST_EVERY_WAIT = Graces.undelivered_reply + 8


@dataclass(frozen=True)
class Cut:
    name: str
    make: Callable[[Scenario], contextlib.AbstractContextManager]
    # The link is restored this many seconds after the reaper has first seen the lease.
    seconds: float = PAST_EVERY_WAIT
    # Whether no reply at all reaches the GCS, with TLS or without.
    stops_every_reply: bool = False
    # Another program asks the raylet for its load, as the GCS does.
    is_polled: bool = False


def _payload(ray):
    return links.cut_replies(ray.node, links.ALL_PAYLOAD)


def _grants(ray):
    return links.cut_replies_to_grants(ray.cluster.head, ray.node)


CUTS = (
    Cut("large", lambda ray: links.cut_replies(ray.node, links.LARGE_PACKETS)),
    Cut("full", lambda ray: links.cut_both_ways(ray.node), stops_every_reply=True),
    Cut("payload", _payload, stops_every_reply=True),
    Cut("polled", _payload, stops_every_reply=True, is_polled=True),
    # These two cuts end just as the short grace period ends, and just as the longest wait ends.
    Cut("brief", _payload, seconds=Graces.raylet_confirms),
    Cut("late", _grants, seconds=Graces.undelivered_reply - 1),
)


def asking_for(resource):
    return f"num_gpus=0, num_cpus=0, resources={{{resource!r}: 1}}"


class CutNode:
    """A node with one slot. An actor holds the slot, and an actor named after the cut wants it."""

    def __init__(self, home, cut):
        self.cut, self._link = cut, contextlib.ExitStack()
        # The driver stays on the home node, whose link is never cut.
        self.ray = ray = copy.copy(home)
        kept = f"kept_{cut.name}"
        ray.node = ray.cluster.add_node(cpus=0, gpus=0, **{cut.name: 1, kept: 4})
        self._holder = ray.occupy(f"holds {cut.name}", asking_for(cut.name))
        # Four placement groups make the raylet's replies to the polls larger than 1400 bytes.
        for _ in range(4):
            ray.driver.run(f"assert ray.util.placement_group([{{{kept!r}: 1}}]).wait(60)")
        # This request goes stale and is never granted, which keeps the short grace period in use.
        ray.queue(f"wants {kept}", options=asking_for(kept))
        self._granted = self._seen = None

    def ask(self):
        until(lambda: self.ray.queued() == 2, "the new GCS to repeat its request")
        self.ray.queue(self.cut.name, options=asking_for(self.cut.name))

    def cut_link(self):
        self._link.enter_context(self.cut.make(self.ray))

    def free_the_slot(self):
        os.kill(self._holder, signal.SIGKILL)

    def find_the_grant(self):
        self._granted = next_lease(self.ray, self.cut.name, {self._holder}).pid
        # A task takes the request's place in the queue, so the queue shows no change.
        self.ray.driver.run(f"ray.remote(lambda: 1).options({asking_for(self.cut.name)}).remote()")

    def shown(self, watch):
        findings = (line["finding"] for line in watch.logged("finding"))
        return [x["held_because"] or x["outcome"] for x in findings if x["pid"] == self._granted]

    def mend_when_due(self, watch):
        """Restore the link if its time has come, and return whether the link is back."""
        if self.cut.is_polled:
            self.ray.queued()
        # If the reply gets through despite the cut, the reaper may never see a suspect.
        if not self._seen and (self.shown(watch) or self.ray.driver.run(self._has_started)):
            self._seen = time.monotonic()
        is_due = self._seen and time.monotonic() >= self._seen + self.cut.seconds
        if is_due:
            self.mend()
        return is_due

    def mend(self):
        self._link.close()

    @property
    def _has_started(self):
        return f"pid_of({self.cut.name!r}, 0.01)"


@contextlib.contextmanager
def cut_nodes(cluster, cuts, env=None):
    """Nodes that have outlived a GCS, each with a live actor that waits for its slot."""
    with cluster({"cpus": 0, "gpus": 0}, env=links.PATIENT | (env or {})) as home:
        nodes = [CutNode(home, cut) for cut in cuts]
        links.mark_connections_of_later_heads(home.cluster)
        home.fail_over()
        for node in nodes:
            node.ask()
        try:
            yield home, nodes
        finally:
            for node in nodes:
                node.mend()


def grant_behind_the_cuts(nodes):
    for node in nodes:
        node.cut_link()
    # The GCS polls once a second. A large reply is then stuck in front of the grant's small reply.
    time.sleep(2)
    for node in nodes:
        node.free_the_slot()
    for node in nodes:
        node.find_the_grant()


def no_cut_harms_an_actor(cluster, folder, env=None):
    """Check that every actor starts, and return how many leases were reaped.

    A lease is rightly reaped if its reply was lost and was not sent again.
    """
    with cut_nodes(cluster, CUTS, env) as (home, nodes):
        arguments = ("watch", "--address", home.cluster.address, "--enforce")
        with Service(
            folder, *arguments, env=home.cluster.env, stale_lease_grace_seconds=8
        ) as watch:
            exposed = lambda: watch.metric("nodes", state="exposed") or 0  # noqa: E731
            until(lambda: exposed() >= len(nodes), "the nodes to be exposed")
            grant_behind_the_cuts(nodes)

            def all_are_back():
                mended = [node.mend_when_due(watch) for node in nodes]
                return all(mended)

            until(all_are_back, "the cuts to end", timeout=240, interval=0.2)
            # An actor whose worker was killed would hang or die, because it is not allowed to
            # restart.
            started = {home.until_started(node.cut.name) for node in nodes}
            print({node.cut.name: node.shown(watch) for node in nodes})
            assert started.isdisjoint(watch.killed_pids())
            assert watch.logged("breaker-opened") == []
            for node in nodes:
                assert "grant-in-doubt" in node.shown(watch) or not node.cut.stops_every_reply
        return len(watch.killed_pids())


if __name__ == "__main__":
    scratch, security = Path(sys.argv[1]), sys.argv[2]
    tls = tls_environment(scratch / "tls") if security == "tls" else None
    no_cut_harms_an_actor(ray_cluster, scratch, tls)
