"""Names who holds a node's resources, for the reason of a wait. It makes no read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from lease_reaper.model.dump import Dump
from lease_reaper.model.facts import Actor, LiveActors
from lease_reaper.model.resources import Name
from lease_reaper.model.rooms import Room
from lease_reaper.model.text import printable, short
from lease_reaper.model.why.verdicts import Held


def call_actor(actor: Actor, class_name: str | None = None) -> str:
    if actor.deployment:
        return f"Serve's {printable(actor.deployment, 40)}"
    return f"actor {printable(actor.name or actor.class_name or class_name or short(actor.id), 40)}"


class HoldersOfRooms:
    """Gives a node's holders, from the GCS's actors and the node's dump."""

    def __init__(
        self, actors: LiveActors, dumps: Mapping[str, Dump], group_names: Mapping[str, str]
    ) -> None:
        self._bound, self._dumps, self._group_names = actors.bound, dumps, group_names

    @cached_property
    def _actors_by_node(self) -> Mapping[str | None, Sequence[Actor]]:
        by_node = defaultdict(list)
        # A scan reads the actors without their resources. The dump then has those.
        for actor in (each for each in self._bound.values() if each.resources):
            by_node[actor.node_id].append(actor)
        return by_node

    def __call__(self, room: Room) -> list[Held]:
        held = [Held(call_actor(x), x.resources) for x in self._actors_by_node.get(room.id, ())]
        dump = self._dumps.get(room.id)
        for lease in dump.leases if dump else ():
            actor = self._bound.get(lease.subject)
            if actor and not actor.resources:
                held.append(Held(call_actor(actor, lease.class_name), lease.resources))
            elif not actor and not lease.class_name:
                held.append(Held(f"task {printable(lease.function, 40)}", lease.resources))
        for key, amount in room.total.items():
            name = Name.parse(key)
            if name.group_id and name.bundle_index is None:
                called = printable(self._group_names.get(name.group_id) or short(name.group_id), 40)
                held.append(Held(f"placement group {called}", {name.plain: amount}))
        return held
