"""Follows waiting work into Kubernetes: says why no new node has come for it.

The reasons so far are about the nodes that Ray has. This step tries each request on the nodes that
are on their way, then on those that `maxReplicas` allows, and then on any number of new nodes.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from lease_reaper.account.kubernetes_notices import JOINING_SECONDS, stuck_upgrade, trouble_of
from lease_reaper.model.autoscaler import Autoscaler
from lease_reaper.model.facts import Node
from lease_reaper.model.fit import Request, fits_on, is_tied_to_a_node, misfit, obstacle
from lease_reaper.model.kubernetes import KubernetesView, PodState, WorkerGroup
from lease_reaper.model.labels import NODE_ID_LABEL
from lease_reaper.model.resources import Resources, describe, plain, shape
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.text import counted, printable
from lease_reaper.model.waiting import WaitCause, Waiting

# The causes that a new node could cure. With the first, the work also starts if other work ends.
_NO_ROOM = {
    WaitCause.FULL,
    WaitCause.FRAGMENTED,
    WaitCause.DEVICES_SHARED,
    WaitCause.STARVED,
    WaitCause.REPLICA_LIMIT,
    WaitCause.DEADLOCK,
}
_NO_NODE = {
    WaitCause.TOO_LARGE,
    WaitCause.TOO_FEW_NODES,
    WaitCause.NO_SUCH_RESOURCE,
    WaitCause.NO_SUCH_ACCELERATOR,
    WaitCause.NO_SUCH_LABEL,
    WaitCause.DRAINING,
}
# Only this many different requests are followed, those that have waited longest first.
_MOST_REQUESTS = 200
_MOST_GROUPS_NAMED = 3
# Where a pod has no limit, Ray takes the CPUs and the memory of a machine that nobody knows yet.
_PLENTY = {"CPU": 1e6, "memory": 1e18}
# The autoscaler works this resource out from a pod's node selectors, which are not read here.
_TPU_HEAD = re.compile(r"TPU-.+-head")


class _Answer(NamedTuple):
    # None leaves the cause as it is.
    cause: WaitCause | None
    clause: str


def could_use_a_new_node(waiting: Waiting) -> bool:
    return waiting.cause in _NO_ROOM or waiting.cause in _NO_NODE


@dataclass(frozen=True)
class _Growth:
    """A worker group, with its pods that Ray does not have as nodes yet."""

    group: WorkerGroup
    pod_count: int
    unjoined: Sequence[PodState]
    # What a pod will offer, which can be more than the spec declares, such as the GPU's model.
    expected: Room

    @property
    def declared(self) -> Room:
        """A pod as the autoscaler sees it."""
        return _room(self.group.resources, self.group.labels)

    @property
    def uncreated(self) -> int:
        return max(0, self.group.replicas * self.group.pods_per_replica - self.pod_count)

    @property
    def coming(self) -> int:
        return len(self.unjoined) + self.uncreated

    def allowed(self, most: int) -> int:
        """How many pods the autoscaler may add to those that there are or that are coming."""
        if self.group.max_replicas is None:
            return most
        limit = self.group.max_replicas * self.group.pods_per_replica
        return max(0, min(most, limit - self.pod_count - self.uncreated))


@dataclass
class Scaling:
    """The state of one cluster's growth. `view` is None if Kubernetes was not read."""

    nodes: Sequence[Node]
    rooms: Sequence[Room]
    view: KubernetesView | None
    autoscaler: Autoscaler
    now: float
    _tried: list[Rooms] = field(default_factory=list, init=False)

    def follow(self, waiting: Sequence[Waiting]) -> list[Waiting]:
        """Add to the reason of each request that a new node could start, and set its cause."""
        self._most = max((len(each.parts) for each in waiting), default=1)
        answers: dict[tuple[Request, str], _Answer | None] = {}

        def followed(each: Waiting) -> Waiting:
            if not could_use_a_new_node(each):
                return each
            key = each.request, each.cause
            if key not in answers and len(answers) < _MOST_REQUESTS and not self._is_out_of_effort:
                answers[key] = self._answer(each)
            if not (answer := answers.get(key)):
                return each
            reason = f"{each.reason}; {answer.clause}"
            return replace(each, cause=answer.cause or each.cause, reason=reason)

        return list(map(followed, waiting))

    @property
    def _is_out_of_effort(self) -> bool:
        return any(rooms.is_out_of_effort for rooms in self._tried)

    def _answer(self, waiting: Waiting) -> _Answer | None:
        request, view = waiting.request, self.view
        if request.node_id or all(map(is_tied_to_a_node, request.parts)):
            return None
        if view is None:
            return self._from_ray_alone(request)
        coming = [x for x in self._growths if x.coming and _helps(request, x.expected)]
        if coming and fits_on(request, self._with_coming):
            return self._about_pods(view, coming)
        if not view.autoscales:
            return _Answer(None, "autoscaling is off, so no node will be added")
        useful = [x for x in self._growths if _helps(request, x.declared)]
        if fits_on(request, self._with_allowed) and useful:
            return self._about_pods(view, coming) if coming else self._about_room_to_grow(useful)
        if (stuck := misfit(request, self._with_any_number)) is None:
            limits = _named(
                (_limit(x) for x in useful if x.group.max_replicas is not None), " and "
            )
            # At the limit, other work starts when room comes free. A deadlock never does.
            cause = None if waiting.cause == WaitCause.DEADLOCK else WaitCause.MAX_REPLICAS
            return _Answer(cause, limits) if limits else None
        if is_tied_to_a_node(stuck.part) or any(map(_TPU_HEAD.fullmatch, stuck.part.resources)):
            return None
        for group in (x for x in view.groups if x.suspended):
            if not obstacle(stuck.part, _room(group.resources, group.labels)):
                return _Answer(None, f"worker group {group.name} would fit, but is suspended")
        offers = _named((_offer(each.group) for each in self._growths), ", ")
        clause = f"no worker group declares what it needs, so no node will be added ({offers})"
        cause = WaitCause.NO_GROUP_FITS if waiting.cause in _NO_NODE else None
        return _Answer(cause, clause if offers else "the cluster has no worker group to add to")

    def _from_ray_alone(self, request: Request) -> _Answer | None:
        """Ray names the groups that grow, but not the request that a new node is for."""
        if any(shape(part.resources) in self.autoscaler.infeasible for part in request.parts):
            return None
        alike = self._node_of_each_group
        groups = self.autoscaler.launching
        fitting = [x for x in groups if x in alike and _helps(request, _like(alike[x], {}, {}))]
        if answer := self._launching(fitting):
            return answer
        # A group that has no node yet does not show what its nodes will have.
        answer = self._launching(x for x in groups if x not in alike)
        unknown = "it is unknown whether the next node will fit it"
        return answer and _Answer(answer.cause, f"{unknown}; {answer.clause}")

    def _launching(self, groups: Iterable[str]) -> _Answer | None:
        counts = ((name, self.autoscaler.launching.get(name)) for name in groups)
        adding = (f"{counted(n, 'node')} to worker group {printable(x)}" for x, n in counts if n)
        named = _named(adding, " and ")
        return _Answer(WaitCause.LAUNCHING, f"the autoscaler is adding {named}") if named else None

    def _about_room_to_grow(self, useful: Sequence[_Growth]) -> _Answer:
        name = next((x for x in useful if x.allowed(1)), useful[0]).group.name
        clause = f"worker group {name} may grow, and the autoscaler has not asked for a pod yet"
        return self._launching(x.group.name for x in useful) or _Answer(None, clause)

    def _about_pods(self, view: KubernetesView, coming: Sequence[_Growth]) -> _Answer:
        """Name the pod that is in the most trouble, or else say that the pods are starting."""
        pods = [pod for each in coming for pod in each.unjoined]
        if view.upgrade and self._blocked.intersection(pod.name for pod in pods):
            return _Answer(WaitCause.UPGRADE_STUCK, f"the {stuck_upgrade(view.upgrade)}")
        late = (pod for pod in pods if self.now - pod.since > JOINING_SECONDS)
        if pod := next((pod for pod in pods if pod.problem), next(late, None)):
            cause = WaitCause.POD_PENDING if pod.is_pending else WaitCause.POD_NOT_JOINED
            return _Answer(cause, f"pod {trouble_of(pod)}")
        if view.pod_failure and any(each.uncreated for each in coming):
            clause = f"KubeRay cannot create a pod: {view.pod_failure}"
            return _Answer(WaitCause.POD_NOT_CREATED, clause)
        adding = (f"{counted(x.coming, 'pod')} to worker group {x.group.name}" for x in coming)
        if view.autoscales:
            clause = f"the autoscaler is adding {_named(adding, ' and ')}"
            return _Answer(WaitCause.LAUNCHING, clause)
        return _Answer(WaitCause.POD_STARTING, f"KubeRay is adding {_named(adding, ' and ')}")

    @cached_property
    def _blocked(self) -> set[str]:
        upgrade = self.view and self.view.upgrade
        return {pod.name for pod in upgrade.blocked_pods} if upgrade else set()

    @cached_property
    def _node_of_each_group(self) -> Mapping[str | None, Node]:
        return {node.worker_group: node for node in self.nodes}

    @cached_property
    def _growths(self) -> list[_Growth]:
        assert self.view
        joined = {node.pod for node in self.nodes}
        # A node whose pod is not known may be in any running pod.
        unjoined = [
            x
            for x in self.view.pods
            if x.name not in joined and (x.is_pending or None not in joined)
        ]
        counts = Counter(pod.group for pod in self.view.pods)

        def growth(group: WorkerGroup) -> _Growth:
            expected = _room({**_PLENTY, **group.resources}, group.labels)
            if node := self._node_of_each_group.get(group.name):
                expected = _like(node, group.resources, group.labels)
            pods = [pod for pod in unjoined if pod.group == group.name]
            return _Growth(group, counts[group.name], pods, expected)

        return [growth(group) for group in self.view.groups if not group.suspended]

    @cached_property
    def _with_coming(self) -> Rooms:
        return self._with(())

    @cached_property
    def _with_allowed(self) -> Rooms:
        return self._with((x.declared, x.allowed(self._most)) for x in self._growths)

    @cached_property
    def _with_any_number(self) -> Rooms:
        return self._with((each.declared, self._most) for each in self._growths)

    def _with(self, more: Iterable[tuple[Room, int]]) -> Rooms:
        """The present nodes, those that are coming, and so many more of each sort."""
        coming = ((each.expected, min(each.coming, self._most)) for each in self._growths)
        new = (room for room, count in (*coming, *more) for _ in range(count))
        rooms = Rooms([*self.rooms, *(replace(x, id=f"new {n}") for n, x in enumerate(new))])
        self._tried.append(rooms)
        return rooms


def _room(resources: Resources, labels: Mapping[str, str]) -> Room:
    return Room("new", resources, resources, labels)


def _like(node: Node, resources: Resources, labels: Mapping[str, str]) -> Room:
    """An empty node like this one, without its address and its id."""
    shared = {key: value for key, value in node.labels.items() if key != NODE_ID_LABEL}
    return _room({**resources, **plain(node.resources)}, {**labels, **shared})


def _helps(request: Request, room: Room) -> bool:
    return any(obstacle(part, room) is None for part in set(request.parts))


def _limit(growth: _Growth) -> str:
    group = growth.group
    verb = "may only grow to" if growth.allowed(1) else "is at"
    return f"worker group {group.name} {verb} maxReplicas: {group.max_replicas}"


def _offer(group: WorkerGroup) -> str:
    labels = "".join(f", {key}={value}" for key, value in group.labels.items())
    return printable(f"a pod of {group.name} has {describe(group.resources)}{labels}", 150)


def _named(phrases: Iterable[str], joint: str) -> str:
    listed = list(phrases)
    rest = len(listed[_MOST_GROUPS_NAMED:])
    more = f" and {counted(rest, 'more group')}" if rest else ""
    return joint.join(listed[:_MOST_GROUPS_NAMED]) + more
