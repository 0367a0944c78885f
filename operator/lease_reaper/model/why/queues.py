"""Adds what the raylets' queues tell about a wait: a node affinity, or a worker that is starting.

Ray publishes no request's node affinity. But a raylet leaves such a request out of its load, so an
actor that waits on a node, and is missing from that node's load, has an affinity for it. A request
whose worker is starting is in the load too, with a count of 0.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import Actor, Demand, Load, Loads, PlacementGroup, Shape
from lease_reaper.model.fit import Obstacle, Part, Request, Strategy, fits_on, obstacle
from lease_reaper.model.resources import added, fits, is_one_cpu, shape, without_memory
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.waiting import WaitCause
from lease_reaper.model.why.reasons import Explainer, Explanation
from lease_reaper.model.why.verdicts import Holders

# A raylet reports only this many different requests, unless the cluster has changed that.
_MOST_DEMANDS = 100
# Ray's default `worker_register_timeout_seconds`.
_REGISTER_SECONDS = 60


class Queues:
    """The queues of all raylets, with each node's last dump where there is one."""

    def __init__(
        self,
        rooms: Rooms,
        loads: Loads,
        dumps: Mapping[str, Dump],
        holders: Holders | None = None,
        unconfirmed: Collection[str] = (),
    ) -> None:
        """`unconfirmed` has the nodes whose loads may be older than the actors that wait there."""
        self._unconfirmed = unconfirmed
        self.rooms, self.loads = rooms, loads
        self._dumps, self._holders = dumps, holders
        self._explainer = Explainer(rooms, holders)
        # Where each different actor or task is queued.
        self.demands: dict[Part, list[tuple[Room, Demand]]] = defaultdict(list)
        for node_id, load in loads.items():
            for demand in load.demands if node_id in rooms.by_id else ():
                part = Part.of(dict(demand.shape), demand.selectors)
                self.demands[part].append((rooms.by_id[node_id], demand))

    def explain_all(self) -> Iterator[Explanation]:
        """Explain each different request that the loads show, without knowing whose it is."""
        yield from map(self.of_group, self.loads.waiting_groups)
        yield from map(self.of_task, list(self.demands))

    def of_group(self, group: PlacementGroup) -> Explanation:
        bundles = [bundle for bundle in group.bundles if not bundle.node_id]
        strategy = Strategy(group.strategy)
        request = Request(
            tuple(Part.of(x.resources, x.selectors) for x in bundles),
            strategy,
            taken_nodes=frozenset(group.reserved if strategy is Strategy.STRICT_SPREAD else ()),
            same_label=group.same_label,
            indexes=tuple(bundle.index for bundle in bundles),
        )
        return self._explainer.explain(request) or self._unknown(
            request, "its bundles fit now, and Ray does not say why it has not placed them"
        )

    def of_task(self, part: Part, waited: float | None = None) -> Explanation:
        """Explain a request that some raylets report. A task's node is not on record."""
        places = self.demands.get(part, ())
        queued = [(room, x) for room, x in places if x.ready or x.infeasible]
        if places and not queued:
            room, demand = min(places, key=lambda place: place[1].backlog)
            if not demand.backlog or (len(places) == 1 and not obstacle(part, room.emptied())):
                return self._starting(part, room, waited)
        # A full node soon passes a task on, so only shared devices count as keeping it there.
        stuck = (x for x in queued if x[1].infeasible or obstacle(part, x[0]) is Obstacle.DEVICES)
        return self._queued(part, *next(stuck, (None, None)))

    def of_unreported_task(self, part: Part, node_ids: Sequence[str]) -> Explanation:
        """Explain a task that no load shows. `node_ids` queue more than they report."""
        if len(node_ids) == 1 and not _is_cut(self.loads.get(node_ids[0], Load())):
            room = self.rooms.by_id[node_ids[0]]
            if obstacle(part, room) in (Obstacle.FULL, Obstacle.DEVICES):
                return self._explainer.on_one_node(part, room, WaitCause.PINNED)
        reason = "no raylet reports it, as happens with a node affinity, and Ray names no node"
        return self._unknown(Request((part,)), reason)

    def of_actors(
        self, actors: Sequence[Actor], waited: Sequence[float | None]
    ) -> list[Explanation]:
        """Explain actors that ask for the same on one node. The longest wait comes first."""
        first = actors[0]
        room, load = self.rooms.by_id.get(first.node_id or ""), self.loads.get(first.node_id or "")
        demands = demands_for(first, load or Load())
        # An actor that asks for no CPUs of its own may still need one to be placed.
        wanted = dict(demands[0].shape) if demands else first.resources
        part = Part.of(wanted, first.selectors)
        if room is None or load is None:
            return [self._queued(part, None, None)] * len(actors)

        unreported = len(actors) - sum(x.ready + x.infeasible for x in demands)
        if demands and not (self.hidden_on(room.id) or room.id in self._unconfirmed):
            starting = max(unreported, 0)
        else:
            starting = max(min(unreported, self._grants(first, room)), 0)
            if demands and not any(x.ready or x.infeasible for x in demands):
                starting = max(starting, 1)
        found = [self._starting(part, room, each) for each in waited[:starting]]
        if starting < len(actors):
            queued = next((x for x in demands if x.ready or x.infeasible), None)
            if queued or _is_cut(load):
                rest = self._queued(part, room, queued)
            else:
                rest = self._unreported(part, room)
            found += [rest] * (len(actors) - starting)
        return found

    def hidden_on(self, node_id: str) -> int:
        """How many more requests waited for resources in the node's dump than its load reports."""
        dump, load = self._dumps.get(node_id), self.loads.get(node_id, Load())
        return max(dump.queued - dump.starting - sum(load.queued.values()), 0) if dump else 0

    def is_unchanged(self, node_id: str) -> bool:
        """Whether the node has as much free as in its dump, and so probably the same queue."""
        then, now = self._dumps[node_id].free, self.rooms.by_id[node_id].free
        return shape(without_memory(then)) == shape(without_memory(now))

    def _grants(self, actor: Actor, room: Room) -> int:
        """How many such actors had their resources and no worker yet, by the node's dump."""
        if not (dump := self._dumps.get(room.id)):
            return 0
        wanted = shape(without_memory(actor.resources))
        grants = (x for x in dump.grants or () if x.is_constructor)
        return min(sum(shape(x.resources) == wanted for x in grants), dump.starting)

    def _queued(self, part: Part, room: Room | None, demand: Demand | None) -> Explanation:
        request = Request((part,))
        if demand and demand.infeasible and fits_on(request, self.rooms.emptied):
            reason = (
                "some nodes have these resources, but Ray counts none of them as possible. "
                "Check its scheduling_strategy, which Ray does not publish"
            )
            return self._unknown(request, reason)
        if found := self._explainer.explain(request):
            return found
        if room and demand and obstacle(part, room) in (Obstacle.FULL, Obstacle.DEVICES):
            return self._explainer.on_one_node(part, room, WaitCause.NOT_MOVED)
        return self._has_room(part, room if room and not obstacle(part, room) else None)

    def _unreported(self, part: Part, room: Room) -> Explanation:
        found = obstacle(part, room)
        if found is None:
            return self._has_room(part, room)
        if found in (Obstacle.LABELS, Obstacle.TOO_SMALL):
            # It is only passing through this node.
            return self._queued(part, None, None)
        if room.id in self._unconfirmed and not self.hidden_on(room.id):
            reason = f"it was sent to {room.name}, whose raylet has not confirmed that it is queued"
            return self._unknown(Request((part,), node_id=room.id), reason)
        dump, held = self._dumps.get(room.id), self._holders(room) if self._holders else ()
        unexplained = added(
            [room.total, *(_negated(x) for x in (room.free, *(y.resources for y in held)))]
        )
        if fits(part.resources, unexplained) and (not dump or fits(part.resources, dump.free)):
            # What is in use may be its own grant.
            reason = f"the work on {room.name} has just changed. Ask again in ten seconds"
            return self._unknown(Request((part,), node_id=room.id), reason)
        return self._explainer.on_one_node(part, room, WaitCause.PINNED)

    def _has_room(self, part: Part, room: Room | None) -> Explanation:
        request, room = Request((part,)), room or self._explainer.room_for(part)
        dump = self._dumps.get(room.id) if room else None
        if room and dump and dump.waiting_for_memory:
            reason = f"{room.name} has the resources, but no object store memory for its arguments"
            why = WaitCause.ARGUMENTS, reason
            return self._explainer.with_verdicts(request, why, needs_room=False)
        where = room.name if room else "a node"
        reason = f"{where} has room for it now, and Ray does not say why it has not started"
        # The room may have come free only a moment ago.
        return self._unknown(request, reason)._replace(needs_room=True)

    def _starting(self, part: Part, room: Room, waited: float | None) -> Explanation:
        dump, request = self._dumps.get(room.id), Request((part,), node_id=room.id)
        has = f"it has its resources on {room.name}"
        # Ray does not say when the resources were granted, so a long wait alone proves nothing.
        if not (dump and dump.failed_registrations):
            why = WaitCause.STARTING, f"{has}, and its worker is starting"
        elif waited is not None and waited > _REGISTER_SECONDS:
            late = "it has waited for over a minute, and workers there have failed to register"
            why = WaitCause.WORKER_NOT_REGISTERED, f"{has}, but {late}"
        else:
            late = "other workers there have failed to register in time"
            why = WaitCause.STARTING, f"{has}, and its worker is starting; {late}"
        return Explanation(request, *why, needs_room=False)

    def _unknown(self, request: Request, reason: str) -> Explanation:
        why = WaitCause.UNKNOWN, f"the cause is unknown: {reason}"
        return self._explainer.with_verdicts(request, why, needs_room=False)


def demands_for(actor: Actor, load: Load) -> list[Demand]:
    """The entries of a raylet's load that could be this actor's."""
    wanted: Shape = shape(actor.resources)
    alike = [x for x in load.demands if x.selectors == actor.selectors and wanted <= x.shape]
    # An owner reports its backlog of tasks to its own raylet, which may have none of them queued.
    alike = [x for x in alike if x.ready or x.infeasible or not x.backlog]
    exact = [x for x in alike if x.shape == wanted]
    return exact or [x for x in alike if is_one_cpu(x.shape - wanted)]


def is_underreported(actors: Sequence[Actor], load: Load) -> bool:
    """Whether a node's load lacks some of these alike actors, which are queued there."""
    demands = demands_for(actors[0], load)
    return not demands or 0 < sum(x.ready + x.infeasible for x in demands) < len(actors)


def _is_cut(load: Load) -> bool:
    return len(load.demands) >= _MOST_DEMANDS


def _negated(resources: Mapping[str, float]) -> dict[str, float]:
    return {name: -amount for name, amount in resources.items()}
