"""Tests of the fit function and its reasons on plain values, for what needs many or rare nodes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lease_reaper.model.fit import Part, Request, Strategy, fits_on
from lease_reaper.model.labels import any_of, parse_selector
from lease_reaper.model.resources import REPLICA_LIMIT, describe
from lease_reaper.model.rooms import Room, Rooms
from lease_reaper.model.waiting import Type, WaitCause, Waiting, WaitingWork
from lease_reaper.model.why.reasons import Explainer

FOUR = {"GPU": 4, "CPU": 4}


def room(name, free=None, total=FOUR, labels=None, **fields):
    return Room(name, total, {**total, **(free or {})}, labels or {}, name=name, **fields)


def part(labels=None, **amounts):
    return Part.of(amounts, any_of(parse_selector(labels or {})))


def group(strategy, *parts, **fields):
    return Request(parts, strategy, indexes=tuple(range(len(parts))), **fields)


def explain(request, *rooms):
    found = Explainer(Rooms(rooms)).explain(request)
    return found and (found.cause, found.reason)


@pytest.mark.parametrize(
    ("rule", "allowed"),
    [
        ("red", ["red"]),
        ("!red", ["blue", None]),
        ("in(red,blue)", ["red", "blue"]),
        ("!in(red,blue)", [None]),
        ("in(red, blue)", ["red"]),
    ],
)
def test_a_selector_chooses_among_nodes_with_and_without_the_label(rule, allowed):
    request = Request((part({"pool": rule}, GPU=1),))
    nodes = {x: room("a", labels=x and {"pool": x}) for x in ("red", "blue", None)}
    assert [pool for pool, each in nodes.items() if fits_on(request, Rooms([each]))] == allowed


@pytest.mark.parametrize(("wanted", "fits"), [(0.5, True), (0.6, False), (1, False)])
def test_a_fraction_needs_one_device_and_a_whole_gpu_an_unused_one(wanted, fits):
    shared = room("a", {"GPU": 1.7}, devices={"GPU": (0.4, 0.4, 0.4, 0.5)})
    assert fits_on(Request((part(GPU=wanted),)), Rooms([shared])) is fits


def test_three_bundles_of_a_large_fraction_do_not_fit_two_gpus():
    cause, reason = explain(group(Strategy.PACK, *[part(GPU=0.6)] * 3), room("a", total={"GPU": 2}))
    assert (cause, "devices cannot hold these fractions" in reason) == ("too-large", True)


def test_a_group_with_a_topology_needs_enough_nodes_in_one_rack():
    racks = [room(name, labels={"rack": name[0]}) for name in ("a1", "b1", "b2")]
    two, three = (group(Strategy.PACK, *[part(GPU=4)] * n, same_label="rack") for n in (2, 3))
    assert explain(two, *racks) is None
    assert explain(three, *racks) == (
        "too-few-nodes",
        "no nodes that share one value of rack can take all of it",
    )


def test_a_strictly_spread_group_that_lost_a_node_cannot_use_those_that_it_still_has():
    request = group(Strategy.STRICT_SPREAD, part(GPU=1), taken_nodes=frozenset("a"))
    assert explain(request, room("a"))[0] == "too-few-nodes"
    assert explain(request, room("a"), room("b")) is None


def test_free_gpus_beside_busy_cpus_are_starved_and_scattered_ones_are_fragmented():
    request = Request((part(GPU=2, CPU=1),))
    assert explain(request, room("a", {"CPU": 0})) == (
        "starved",
        "enough GPU is free, but a has 0 of 4 CPU free",
    )
    assert explain(request, room("a", {"GPU": 1}), room("b", {"GPU": 1}))[0] == "fragmented"
    assert explain(request, room("a", {"GPU": 1}), room("b", {"GPU": 0}))[0] == "full"


def test_amounts_are_described_in_gib_and_an_accelerator_type_in_words():
    wanted = {"GPU": 1, "accelerator_type:H100": 0.001, "memory": 966367641600}
    assert describe(wanted) == "1 GPU (H100), 900 GiB of memory"


def blocked(request, held, on):
    work = WaitingWork([Waiting(Type.ACTOR, "id", "waiter", [{}], asked=request)])
    return bool(work.blocked_by(held, on, {}))


def test_a_holder_blocks_only_work_that_could_use_its_node():
    full = room("a", {"GPU": 0}, labels={"pool": "red"})
    assert blocked(Request((part({"pool": "red"}, GPU=1),)), {"GPU": 4}, full)
    assert not blocked(Request((part({"pool": "blue"}, GPU=1),)), {"GPU": 4}, full)
    assert not blocked(Request((part(GPU=1),), node_id="b"), {"GPU": 4}, full)
    assert not blocked(Request((part(GPU=1),)), {"GPU": 4}, room("a", {"GPU": 0}, draining=True))
    assert not blocked(group(Strategy.STRICT_PACK, *[part(GPU=3)] * 2), {"GPU": 4}, full)


def test_a_holder_of_a_fraction_blocks_only_what_its_device_could_then_take():
    shared = room("a", {"GPU": 1.2}, devices={"GPU": (0.3, 0.3, 0.3, 0.3)})
    assert blocked(Request((part(GPU=0.6),)), {"GPU": 0.6}, shared)
    assert not blocked(Request((part(GPU=0.6),)), {"GPU": 0.1}, shared)


def test_the_work_on_2000_nodes_grows_with_the_sets_of_alike_nodes_and_not_with_the_requests():
    rooms = Rooms(room(f"n{n}", {"GPU": n % 2}) for n in range(2000))
    explainer = Explainer(rooms)
    found = [explainer.explain(Request((part(GPU=2, CPU=n / 100),))) for n in range(1, 300)]
    assert {each.cause for each in found} == {"fragmented"}
    assert [x.count for x in found[0].verdicts] == [1000, 1000]
    assert rooms.effort < 6 * len(rooms)


def test_past_the_limit_on_effort_the_cause_is_unknown_and_never_a_guess():
    total = {"GPU": 1, "memory": 10**6}
    explainer = Explainer(Rooms(room(f"n{n}", {"memory": n}, total) for n in range(2000)))
    found = [explainer.explain(Request((part(GPU=1, memory=5000 + n),))) for n in range(100)]
    assert (found[0].cause, found[-1].cause) == ("starved", "unknown")


AMOUNTS = st.fixed_dictionaries(
    {},
    optional={
        "GPU": st.sampled_from([0.6, 1, 4]),
        "CPU": st.sampled_from([1, 4]),
        "memory": st.just(2**30),
        "node:a": st.just(1),
        "node:b": st.just(1),
        "accelerator_type:T4": st.just(1),
    },
)
POOLS = st.sampled_from([{}, {"pool": "red"}, {"pool": "blue"}])


@st.composite
def any_room(draw):
    total = draw(AMOUNTS) | ({"GPU": 4, "CPU": 4} if draw(st.booleans()) else {})
    free = {name: x * draw(st.sampled_from([0, 0.5, 1, 1])) for name, x in total.items()}
    free |= draw(st.sampled_from([{}, {REPLICA_LIMIT: 0}]))
    devices = {"GPU": (0.5,) * 4} if free.get("GPU") == 2 else {}
    return total, free, draw(POOLS), devices, draw(st.sampled_from([False, False, True]))


@given(
    st.lists(any_room(), max_size=3),
    st.lists(st.tuples(AMOUNTS, POOLS, st.booleans()), min_size=1, max_size=3),
    st.sampled_from([None, *Strategy]),
    st.sampled_from([None, None, "pool"]),
)
def test_any_request_that_does_not_fit_gets_a_cause_and_one_verdict_for_each_node(
    nodes, asked, strategy, same_label
):
    rooms = Rooms(Room(str(n), *each, name=str(n)) for n, each in enumerate(nodes))
    parts = [part(pool, **x, **{REPLICA_LIMIT: float(limited)}) for x, pool, limited in asked]
    request = group(strategy, *parts, same_label=same_label) if strategy else Request((parts[0],))
    found = Explainer(rooms).explain(request)
    assert (found is None) == fits_on(request, rooms)
    if found:
        assert found.cause is not WaitCause.UNKNOWN
        assert sum(each.count for each in found.verdicts) == len(rooms)
