"""Says which settings keep a node that uses no GPU, by the rules of KubeRay and Ray's autoscaler.

With no autoscaler, KubeRay keeps `replicas` pods. The autoscaler removes a node once it has been
idle for `idleTimeoutSeconds`, unless `minReplicas`, `request_resources` or waiting work needs it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice

from lease_reaper.account.holders import Keeper
from lease_reaper.model.autoscaler import Activity, NodeActivity
from lease_reaper.model.facts import Node
from lease_reaper.model.fit import Part, Request, Strategy, fits_on, obstacle
from lease_reaper.model.kubernetes import FinishedJob, KubernetesView
from lease_reaper.model.resources import Resources, added, beyond, common, describe
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.text import printable
from lease_reaper.model.waiting import WaitCause, Waiting

FINISHED_RAYJOB = "finished-rayjob"
# The autoscaler runs every 5 seconds, and then a pod takes a moment to be deleted.
_AUTOSCALER_DELAY_SECONDS = 30
# Ray's idle time drifts a little from read to read. Rounding keeps a report from changing with it.
_IDLE_SINCE_STEP_SECONDS = 5
# Limits on how much of a request, and of the waiting work, is tried on the nodes.
_MOST_SHAPES, _MOST_BUNDLES = 20, 20_000


class Keepers:
    """Gives the keepers of each unused node of one cluster."""

    def __init__(
        self,
        nodes: Sequence[Node],
        unused: Mapping[str, Sequence[Keeper]],
        activity: Activity | None,
        view: KubernetesView | None,
        waiting: Sequence[Waiting],
        now: float,
    ) -> None:
        """`unused` has the work on each unused worker node. `activity` is None if it is unread."""
        self._work, self._activity, self._view, self._now = unused, activity, view, now
        self._nodes = nodes
        self._states = activity.nodes if activity else {}
        self._groups = {group.name: group for group in view.groups} if view else {}
        self._pods = Counter(pod.group for pod in view.pods) if view else Counter()
        requested = activity.requested if activity else {}
        commonest = Counter(requested).most_common(_MOST_SHAPES)
        self._bundles = Counter({Part.of(dict(bundle)): count for bundle, count in commonest})
        self._requested = added({k: x * n for k, x in each} for each, n in requested.items())
        self._needed_by_the_request = self._nodes_for_the_request(nodes) if requested else set()
        self._waiting: dict[Part, Waiting] = {}
        wanting = (x for x in waiting if x.needs_room or x.cause == WaitCause.TOO_FEW_NODES)
        # The autoscaler does not add or keep a node for work that waits for another one.
        wanting = (x for x in wanting if x.cause != WaitCause.PINNED)
        for each in (x for x in wanting if len(self._waiting) < _MOST_SHAPES):
            self._waiting = dict.fromkeys(each.request.parts, each) | self._waiting

    def of(self, node: Node) -> list[Keeper]:
        work = self._work.get(node.id, ())
        if node.draining:
            return [*work, Keeper("draining", "it is being removed")]
        found = [*work, *self._settings(node)] or [self._with_nothing_to_keep_it(node)]
        job = self._view and self._view.finished_job
        # A node whose idle timer runs is about to go, whatever has become of the RayJob.
        return [_finished(job), *found] if job and found[0].cause != "idle-timer" else found

    def _settings(self, node: Node) -> Iterator[Keeper]:
        group, since = self._groups.get(node.worker_group or ""), self._idle_since(node)
        if node.is_head:
            yield Keeper("head", "it is the head, which stays for as long as the cluster does")
        elif self._view and not self._view.autoscales:
            size = f"worker group {group.name} has replicas: {group.replicas}" if group else ""
            reason = ", and ".join(filter(None, (size, "autoscaling is off")))
            yield Keeper("fixed-replicas", reason, since=since)
        else:
            if group and self._pods[group.name] <= group.min_replicas * group.pods_per_replica:
                reason = f"worker group {group.name} has minReplicas: {group.min_replicas}"
                yield Keeper("min-replicas", reason, since=since)
            if node.id in self._needed_by_the_request:
                yield self._request()

    def _with_nothing_to_keep_it(self, node: Node) -> Keeper:
        state, since = self._states.get(node.id), self._idle_since(node)
        if state is None:
            fault = "Ray does not say" if self._activity else "the GCS did not answer"
            return Keeper("unknown", f"unknown, because {fault} whether the node is idle")
        if state.idle_seconds is None:
            said = printable(" ".join(state.reasons), 150) or "no reason"
            return Keeper("unknown", f"unknown: Ray counts the node as busy, and gives {said!r}")
        if not (group := self._groups.get(node.worker_group or "")):
            return Keeper("unknown", self._why_no_group(), since=since)
        timeout = f"idleTimeoutSeconds: {group.idle_timeout_seconds:.0f}"
        if not self._is_overdue(node):
            reason = f"it is idle, and the autoscaler waits for {timeout} before it removes a node"
            return Keeper("idle-timer", reason, since=since)
        # The autoscaler packs bundles in its own order, so it may keep other nodes than we expect.
        if self._could_serve_the_request(node) and self._request_fills_the_overdue_nodes:
            return self._request()
        room = _empty_room(node)
        if each := next((x for part, x in self._waiting.items() if not obstacle(part, room)), None):
            reason = (
                f"the autoscaler keeps it for {each.type} {printable(each.name, 60)}, which waits"
            )
            whose = each.job_id, each.submission_id, each.user
            return Keeper("waiting-work", reason, each.name, each.id, *whose, each.since)
        reason = f"unknown: it has been idle for longer than {timeout}"
        cure = "Read the log of the head pod's container `autoscaler`"
        return Keeper("unknown", f"{reason}. {cure}", since=since)

    def _why_no_group(self) -> str:
        if self._view:
            return "unknown: it is idle, and in no worker group of the RayCluster"
        return "unknown: it is idle. Only a RayCluster has the scaling limits, and none was read"

    def _request(self) -> Keeper:
        reason = (
            f"request_resources() asks for {describe(self._requested)}. The request outlives its "
            "job, and Ray does not record who made it or when"
        )
        return Keeper("request-resources", reason)

    def _nodes_for_the_request(self, nodes: Sequence[Node]) -> set[str]:
        """The unused nodes that make up what the other nodes lack, the last to be used first.

        The request is a least size for the cluster, so it counts total and not free resources.
        """
        useful = [x for x in nodes if not x.draining and self._could_serve_the_request(x)]
        staying = (x.resources for x in useful if x.id not in self._work)
        lacking: Resources = beyond(self._requested, added(staying))
        needed = set()
        unused = (x for x in useful if x.id in self._work)
        for node in sorted(unused, key=self._idle_seconds):
            if common(lacking, node.resources):
                lacking = beyond(lacking, node.resources)
                needed.add(node.id)
        return needed

    @cached_property
    def _request_fills_the_overdue_nodes(self) -> bool:
        """False if more nodes have outstayed their timeout than the request alone could keep."""
        overdue = [
            x for x in self._nodes if self._is_overdue(x) and self._could_serve_the_request(x)
        ]
        parts = tuple(islice(self._bundles.elements(), _MOST_BUNDLES))
        return not fits_on(Request(parts, Strategy.PACK), Rooms(map(_empty_room, overdue[1:])))

    def _is_overdue(self, node: Node) -> bool:
        group = self._groups.get(node.worker_group or "")
        timeout = group.idle_timeout_seconds if group else math.inf
        return self._idle_seconds(node) > timeout + _AUTOSCALER_DELAY_SECONDS

    def _could_serve_the_request(self, node: Node) -> bool:
        room = _empty_room(node)
        return any(not obstacle(bundle, room) for bundle in self._bundles)

    def _idle_seconds(self, node: Node) -> float:
        return self._states.get(node.id, NodeActivity()).idle_seconds or 0

    def _idle_since(self, node: Node) -> float | None:
        if self._states.get(node.id, NodeActivity()).idle_seconds is None:
            return None
        since = self._now - self._idle_seconds(node)
        return since - since % _IDLE_SINCE_STEP_SECONDS


def _empty_room(node: Node) -> Room:
    return Room(node.id, node.resources, node.resources, node.labels)


def _finished(job: FinishedJob) -> Keeper:
    fate = "it does not set shutdownAfterJobFinishes, so its cluster stays"
    if job.cleanup:
        fate = f"its {job.cleanup} has not removed the pod yet"
    reason = f"rayjob/{job.name} has finished, and {fate}"
    return Keeper(FINISHED_RAYJOB, reason, job.name, since=job.ended)
