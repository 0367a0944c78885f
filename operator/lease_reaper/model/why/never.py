"""Says why a request could not start on the present nodes even if they were all empty."""

from collections.abc import Sequence
from dataclasses import replace

from lease_reaper.model.fit import (
    Misfit,
    Obstacle,
    Part,
    Request,
    Strategy,
    candidates,
    fits_on,
    is_tied_to_a_node,
    obstacle,
)
from lease_reaper.model.labels import NODE_ID_LABEL, describe_selectors, matches
from lease_reaper.model.resources import (
    ACCELERATOR_TYPE,
    Resources,
    accelerators,
    describe,
    is_a_node_address,
)
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.text import counted, printable, short
from lease_reaper.model.waiting import WaitCause
from lease_reaper.model.why.verdicts import (
    accelerator_types,
    amount,
    by_importance,
    listed,
    node_named_by,
    too_small,
)

Why = tuple[WaitCause, str]


def why_never(request: Request, misfit: Misfit, empty: Rooms) -> tuple[Part, Why]:
    """The part that decides, and the reason. `misfit` is from an attempt on the `empty` nodes."""
    for part in request.units:
        if not fits_on(Request((part,)), empty):
            return part, _no_node_for(part, request.name_of(part), empty)
    return misfit.part, _too_few_nodes(request, misfit, empty)


def _no_node_for(part: Part, what: str, empty: Rooms) -> Why:
    """Go from the constraints to the amounts, and narrow the nodes down at each step."""
    wanted = part.resources
    sets = candidates(Request((part,)), empty)
    for name in filter(is_a_node_address, wanted):
        if name not in empty.having:
            others = (x for x in empty.having if is_a_node_address(x) and "__" not in x)
            known = listed(sorted(map(node_named_by, others)))
            tied = f"{what} is tied to {node_named_by(name)}, which is no node's address"
            return WaitCause.NO_SUCH_NODE, f"{tied}; the addresses are {known}"
    if len(sets) == 1 and is_tied_to_a_node(part):
        room = sets[0][0]
        if obstacle(part, room) is Obstacle.TOO_SMALL:
            lacks = too_small(part, room)[1]
            return WaitCause.NO_SUCH_NODE, f"{what} is tied to {room.name}, which {lacks}"
    nodes = [alike[0] for alike in sets if matches(part.selectors, alike[0].labels)]
    if not nodes:
        return _no_label(part, what, empty)
    able = [alike for alike in sets if obstacle(part, alike[0]) is Obstacle.DRAINING]
    if names := [room.name for alike in able for room in alike]:
        verb = "is" if len(names) == 1 else "are"
        return WaitCause.DRAINING, f"only {listed(names)} could take {what}, and {verb} draining"

    those = which_nodes(part)
    for_part = "" if what == "it" else f", for {what}"
    for name in (x for x in wanted if x.startswith(ACCELERATOR_TYPE)):
        if not any(room.has(name) for room in nodes):
            everywhere = (x for x in empty.by_id.values() if matches(part.selectors, x.labels))
            models = listed(accelerator_types(everywhere))
            instead = f"they have {models}" if models else "none names its accelerator's type"
            model = printable(name.removeprefix(ACCELERATOR_TYPE), 70)
            those = which_nodes(Part((), part.selectors))
            reason = f"no node{those} has the accelerator {model}{for_part}; {instead}"
            return WaitCause.NO_SUCH_ACCELERATOR, reason
        nodes = [room for room in nodes if room.has(name)]
    for name in by_importance(wanted):
        if not (most := max(room.has(name) for room in nodes)):
            reason = f"no node{those} has any {printable(name, 70)}{for_part}"
            return WaitCause.NO_SUCH_RESOURCE, reason + _similar_to(name, empty)
        if most < wanted[name]:
            reason = f"no node{those} has {amount(name, wanted[name])}{for_part}"
            return WaitCause.TOO_LARGE, f"{reason}; {_largest(name, wanted, nodes)}"
    together = printable(describe(wanted), 100)
    return WaitCause.TOO_LARGE, f"no one node{those} has all of {together}{for_part}"


def _largest(name: str, wanted: Resources, nodes: Sequence[Room]) -> str:
    """A node without the wanted accelerators, such as the head, is of no use however large."""
    devices = accelerators(wanted)
    useful = [room for room in nodes if all(map(room.has, devices))] or nodes
    most = max(room.has(name) for room in useful)
    is_left_out = any(room.has(name) > most for room in nodes)
    those = f", of the nodes that have any {listed(devices)}" if is_left_out else ""
    return f"the largest has {amount(name, most)}{those}"


def which_nodes(part: Part) -> str:
    """The constraints of a part, to follow the word "node". Empty if it has none."""
    names = [name for name, _ in part.amounts]
    types = [x.removeprefix(ACCELERATOR_TYPE) for x in names if x.startswith(ACCELERATOR_TYPE)]
    traits = " and ".join(filter(None, [describe_selectors(part.selectors), *types]))
    addresses = "".join(f" at {node_named_by(x)}" for x in names if is_a_node_address(x))
    return addresses + (f" with {printable(traits, 100)}" if traits else "")


def _similar_to(name: str, rooms: Rooms) -> str:
    """Names are case-sensitive, which is easy to miss."""
    alike = [x for x in rooms.having if x.lower() == name.lower() and x != name]
    return f"; some have {listed(alike)}" if alike else ""


def _no_label(part: Part, what: str, rooms: Rooms) -> Why:
    for_part = "" if what == "it" else f", for {what}"
    everywhere = list(rooms.by_id.values())
    for rule in part.selectors[0] if len(part.selectors) == 1 else ():
        if any(rule.allows(room.labels) for room in everywhere):
            continue
        if rule.key == NODE_ID_LABEL and not rule.negated:
            ids = listed(map(short, rule.values))
            return WaitCause.NO_SUCH_NODE, f"{what} is tied to node {ids}, which is not alive"
        reason = (
            f"no node has {printable(str(rule), 100)}{for_part}; {_values(rule.key, everywhere)}"
        )
        if any(value != value.strip() for value in rule.values):
            reason += ", and Ray takes a space after a comma as part of the value"
        return WaitCause.NO_SUCH_LABEL, reason
    wanted = printable(describe_selectors(part.selectors), 100) + which_nodes(Part(part.amounts))
    keys = sorted({rule.key for each in part.selectors for rule in each})
    instead = "; ".join(_values(key, everywhere) for key in keys[:3])
    return WaitCause.NO_SUCH_LABEL, f"no one node has {wanted}{for_part}; {instead}"


def _values(key: str, rooms: Sequence[Room]) -> str:
    values = sorted({room.labels[key] for room in rooms if key in room.labels})
    if not values:
        return f"none has the label {printable(key, 70)}"
    are = "value of {} is" if len(values) == 1 else "values of {} are"
    return f"the {are.format(printable(key, 70))} {listed(values, 5)}"


def _too_few_nodes(request: Request, misfit: Misfit, empty: Rooms) -> Why:
    """Explain a placement group each of whose bundles would fit by itself."""
    rooms, bundles = list(empty.by_id.values()), len(request.parts)
    draining = [room.name for room in rooms if room.draining]
    if draining and fits_on(request, Rooms(replace(room, draining=False) for room in rooms)):
        return WaitCause.DRAINING, f"it needs a node that is draining: {listed(draining)}"
    if key := request.same_label:
        if not any(key in room.labels for room in rooms):
            reason = f"its nodes must share a value of {printable(key, 70)}"
            return WaitCause.NO_SUCH_LABEL, f"{reason}, and no node has that label"
        if fits_on(replace(request, same_label=None), empty):
            reason = f"no nodes that share one value of {printable(key, 70)} can take all of it"
            return WaitCause.TOO_FEW_NODES, reason
    if misfit.refused_by:
        reason = f"Ray chooses {misfit.refused_by.name}, whose devices cannot hold these fractions"
        return WaitCause.TOO_LARGE, reason
    sets = usable(request, empty)
    if request.strategy is Strategy.STRICT_SPREAD and (nodes := sum(map(len, sets))) < bundles:
        needs = counted(bundles, "more node" if request.taken_nodes else "node")
        reason = f"it needs {needs}, one for each bundle (STRICT_SPREAD)"
        return WaitCause.TOO_FEW_NODES, f"{reason}, and only {nodes} could take a bundle"
    wanted = request.whole.resources
    for name in by_importance(wanted):
        if (have := sum(len(alike) * alike[0].has(name) for alike in sets)) < wanted[name]:
            reason = f"it needs {amount(name, wanted[name])} in all"
            those = "the nodes that could take a bundle"
            return WaitCause.TOO_FEW_NODES, f"{reason}, and {those} have {amount(name, have)}"
    return WaitCause.TOO_FEW_NODES, f"even on empty nodes, {how_far(request, misfit)}"


def how_far(request: Request, misfit: Misfit) -> str:
    """How much of a placement group Ray could place. It stops at the first bundle without room."""
    if len(set(request.parts)) == 1:
        return f"there is room for only {misfit.placed} of its {len(request.parts)} bundles"
    size = printable(describe(misfit.part.resources), 70)
    after = f", once Ray has placed {counted(misfit.placed, 'bundle')}" if misfit.placed else ""
    return f"no node{which_nodes(misfit.part)} has room for a bundle of {size}{after}"


def usable(request: Request, rooms: Rooms) -> list[list[Room]]:
    """The sets of alike nodes that could take some part of the request if they were empty."""
    units = request.units

    def could_take_one(room: Room) -> bool:
        return any(
            obstacle(part, room) in (None, Obstacle.FULL, Obstacle.DEVICES) for part in units
        )

    return [alike for alike in candidates(request, rooms) if could_take_one(alike[0])]
